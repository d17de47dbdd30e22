# What `did study ladder` trains at each size: `tiny-fast` on windows of bytes, with a rate that holds at any width.
extends: tiny-fast
data:
  mode: fixed
  seq_len: 128
model:
  layers: 3
  base_width: 64
optimizer:
  decay_fraction: 0.25  # as in the ladder
train:
  tokens: 3e6
  batch_size: 16
  ema_decay: null
checkpoint:
  every: 1000
eval:
  sequences: 4096
log:
  every: 100
