"""Process groups, the DeepSpeed engine, and every workaround for Megatron or DeepSpeed."""
