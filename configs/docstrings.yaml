# What `make demo` trains: sentences of Python's manual and docstrings, in minutes on two cores.
extends: words
objective:
  neighbour_gates: true
optimizer:
  lr: 6e-3
  decay_fraction: 0.8
  final_lr_ratio: 0.02
