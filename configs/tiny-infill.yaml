# `tiny-fast` for word pieces, which also learns prompts, blanks and lengths. docs/steering.md has its results.
extends: tiny-fast
data:
  seq_len: 128
  long_documents: truncate
  assumed_vocab_size: 2048
model:
  width: 96
  base_width: 96
objective:
  pinned_fraction: 0.5
  spans: mixed
  length_fraction: 0.5
train:
  steps: 3000
  batch_size: 32
optimizer:
  lr: 6e-3
checkpoint:
  every: 1000
eval:
  every: 1000
  sequences: 512
log:
  every: 100
