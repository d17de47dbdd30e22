"""Reads transformers' causal language models, without transformers. Each family has an adapter."""
