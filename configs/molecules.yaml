# Molecules as SMILES, with about a token for each atom: 25 minutes on one core. docs/molecules.md works through it.
extends: tiny-infill
data:
  seq_len: 48
  assumed_vocab_size: 344
objective:
  pinned_fraction: 0.3
  length_fraction: 0.7
train:
  steps: 5200
  batch_size: 128
  ema_decay: 0.995
optimizer:
  lr: 8e-3
  weight_decay: 0.05
