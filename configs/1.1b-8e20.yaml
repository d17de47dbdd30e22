# One of the paper's three budgets for the 1.1B model.
extends: 1.1b
train:
  flops: 8e20
