# Turns a causal model of transformers into one of ours. The source brings the shape; docs/converting.md has the rest.
run:
  init_from: distilbert/distilgpt2
data:
  mode: variable
  seq_len: 256
objective:
  pinned_fraction: 0.25
train:
  steps: 1000
  batch_size: 8
  micro_batch_tokens: 8192
  precision: fp32
  ema_decay: 0.99
optimizer:
  lr: 3e-4
  schedule: wsd
  decay_fraction: 0.4
  warmup_steps: 10
  beta2: 0.99
checkpoint:
  every: 200
eval:
  every: 100
  sequences: 256
