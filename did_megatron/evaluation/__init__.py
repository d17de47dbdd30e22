"""Measuring a model."""

DEFAULT_JUDGE = "openai-community/gpt2-large"
