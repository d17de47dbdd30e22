# `small-variable` with the changes of `tiny-infill`. They were measured at 1M parameters, not at this size.
extends: small-variable
model:
  base_width: 768
  short_conv: true
objective:
  weighting: soft
  pinned_fraction: 0.5
  spans: mixed
  length_fraction: 0.5
train:
  micro_batch_tokens: 49152  # given tokens are never deleted, so a step reads more
optimizer:
  name: muon
  schedule: wsd
  decay_fraction: 0.5
  final_lr_ratio: 0
