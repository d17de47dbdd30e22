"""Applies Megatron's model parallelism and DeepSpeed's ZeRO to the model, for training."""
