"""Files to token shards to a deterministic stream. Knows nothing of diffusion or models."""
