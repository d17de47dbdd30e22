"""Checks of kernels and layouts against plain torch: for `did doctor`, and before a run's first step."""
