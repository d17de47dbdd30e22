# Molecules as SMILES, with a token for each atom. docs/molecules.md works through it.
extends: tiny-infill
data:
  seq_len: 96
  assumed_vocab_size: 64
model:
  width: 128
objective:
  prior_length: 38
  right_token: true
train:
  steps: 6000
  batch_size: 64
  ema_decay: 0.995
