# Fits the bound against size and tokens, and tests the fit on a run with ten times the FLOPs. See docs/scaling.md.
study:
  recipe: tiny-ladder
  sizes: [48x3, 64x3, 96x3, 112x3]
  check: 160x3
optimizer:
  schedule: wsd
  decay_fraction: 0.25
  final_lr_ratio: 0
eval:
  every: 1000000  # only the last step's validation is fitted
  samples: 0
runs:  # every size gets the same FLOPs, so that the small ones see as many tokens as a larger budget would
  did: {train.flops: 2.98e12}
  masked: {objective.name: masked, train.flops: 5.96e12}  # the same steps, since it reads twice the tokens
