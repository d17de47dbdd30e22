# Turns a causal model into one that inserts in blocks. It is sized for a CPU; docs/blocks.md has the rest.
extends: convert
run:
  init_from: HuggingFaceTB/SmolLM2-135M
data:
  seq_len: 512
objective:
  block: 4
  lean: 0.8
  block_draws: 2
  pinned_fraction: 0.5
train:
  steps: 220
  batch_tokens: 512
  precision: bf16
  ema_decay: null
optimizer:
  lr: 3e-4
  decay_fraction: 0.75
  final_lr_ratio: 0.03
checkpoint:
  every: 110
eval:
  every: 1000
  sequences: 64
  samples: 0
