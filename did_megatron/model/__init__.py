"""The transformer and its heads, on megatron-core layers."""
