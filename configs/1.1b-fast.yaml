# `1.1b` with what won the speedrun of docs/speedrun.md. That was tested up to 5M parameters, not at this size.
extends: 1.1b
model:
  short_conv: true
objective:
  weighting: soft
optimizer:
  name: muon
