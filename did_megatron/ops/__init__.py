"""The fast kernels. Each replaces a plain function of the core, and is tested against it."""

FP8_MULTIPLE = 16  # it must divide each side of a matrix that a GPU multiplies in FP8
FLEX_TILE = 128  # rows. FlexAttention would compile another kernel for a pack of fewer
