# Trains in minutes on a laptop CPU, through the same model, engine and loop as the large recipes.
data:
  mode: variable
  seq_len: 64
  assumed_vocab_size: 257
model:
  layers: 4
  width: 64
  heads: 4
  time_width: 32
train:
  steps: 1200
  batch_size: 64
  micro_batch_tokens: 8192
  precision: fp32
  ema_decay: 0.99
optimizer:
  lr: 2e-3
  warmup_steps: 50
  beta2: 0.99
checkpoint:
  every: 400
eval:
  every: 400
  sequences: 2048
  sample_steps: 64
log:
  every: 20
