# The 1.1B recipe grown to 7B, with grouped-query attention, for 64 or more GPUs of 80 GB. It has not been trained.
extends: 1.1b
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  mlp_width: 13312
train:
  flops: 1e22
  batch_tokens: 4194304
  batch_ramp: 5000
  micro_batch_tokens: 4352
optimizer:
  lr: 1.5e-4
checkpoint:
  every: 500
  keep_every: 10000
eval:
  every: 1000
