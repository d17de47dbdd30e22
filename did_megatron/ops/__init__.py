"""Kernels: the N-ratio, packed attention and the output head."""
