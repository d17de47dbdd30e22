"""A copy of a run's checkpoints at any fsspec URL. docs/mirror.md describes it."""
