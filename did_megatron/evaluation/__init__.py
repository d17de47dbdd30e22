"""Measuring a model."""

DEFAULT_JUDGE = "openai-community/gpt2-large"
DEFAULT_JUDGE_SIZE = "3 GB"
CORPUS_DRAWS = 8
ANSWER_DRAWS = 128  # more, since an answer has few tokens to average over
