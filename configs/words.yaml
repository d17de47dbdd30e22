# Short texts in a small vocabulary of words, in minutes on two cores.
extends: tiny
data:
  seq_len: 32
  long_documents: truncate
  assumed_vocab_size: 4096
model:
  layers: 3
  width: 128
objective:
  pinned_fraction: 0.25
  prior_length: 20
  right_token: true
train:
  steps: 2000
optimizer:
  name: muon
  lr: 8e-3
  schedule: wsd
  decay_fraction: 0.5
checkpoint:
  every: 500
eval:
  every: 500
  sequences: 512
log:
  every: 100
