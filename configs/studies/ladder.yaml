# Fits the bound against size and tokens, and tests the fit on a run with ten times the FLOPs. See docs/scaling.md.
study:
  recipe: tiny-ladder
  sizes: [32x3, 48x3, 64x3, 96x3]
  check: 160x3
optimizer:
  schedule: wsd
  decay_fraction: 0.25
  final_lr_ratio: 0
eval:
  every: 1000000  # only the last step's validation is fitted
  samples: 0
runs:
  did:
  masked: {objective.name: masked}
