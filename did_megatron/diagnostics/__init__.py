"""Checks of a machine's kernels against plain torch."""
