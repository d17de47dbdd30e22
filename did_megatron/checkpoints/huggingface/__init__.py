"""Reads transformers' causal language models: their configs, their tensors and their tokenizers."""
