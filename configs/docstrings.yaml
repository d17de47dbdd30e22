# What `make demo` trains: sentences of Python's manual and docstrings, in minutes on two cores.
extends: words
model:
  base_width: 128
objective:
  neighbour_gates: true
optimizer:
  lr: 6e-3
  decay_fraction: 0.8
  final_lr_ratio: 0.02
