# `tiny` with what won the speedrun of docs/speedrun.md.
extends: tiny
model:
  short_conv: true
objective:
  weighting: soft
optimizer:
  name: muon
  lr: 1.2e-2
  schedule: wsd
  decay_fraction: 0.5
  final_lr_ratio: 0
