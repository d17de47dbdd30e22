"""Turns files into token shards, and shards into a deterministic stream. It knows nothing of diffusion or models."""
