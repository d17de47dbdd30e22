"""Measuring a model."""

DEFAULT_JUDGE = "openai-community/gpt2-large"
DEFAULT_JUDGE_SIZE = "3 GB"
# A corpus has many tokens to average over, and an answer has few.
CORPUS_DRAWS, ANSWER_DRAWS = 8, 128
