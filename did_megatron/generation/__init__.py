"""Samplers, and the model that `did_megatron.load` returns."""
