# `small-fixed` with what won the speedrun of docs/speedrun.md. That was tested up to 5M parameters, not at this size.
extends: small-fixed
model:
  short_conv: true
objective:
  weighting: soft
optimizer:
  name: muon
  schedule: wsd
  decay_fraction: 0.5
  final_lr_ratio: 0
