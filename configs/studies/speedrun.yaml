# What Muon needs to reach the best bound of the paper's optimizer, each with the same schedule and learning rates.
study:
  recipe: tiny
  seeds: 3
  draws: 1
  samples: 0
  judge: none
  target: adamw-*
data:
  mode: fixed
  seq_len: 128
model:
  width: 96
train:
  steps: 3000
  batch_size: 16
optimizer:
  schedule: wsd
  decay_fraction: 0.5
  final_lr_ratio: 0
checkpoint:
  every: 1000
eval:
  every: 250
  sequences: 512
  samples: 0
runs:
  adamw-2e-3: {optimizer.lr: 2e-3}
  adamw-4e-3: {optimizer.lr: 4e-3}
  adamw-8e-3: {optimizer.lr: 8e-3}
  muon-2e-3: {optimizer.lr: 2e-3, optimizer.name: muon, train.steps: 1000}
  muon-4e-3: {optimizer.lr: 4e-3, optimizer.name: muon, train.steps: 1000}
  muon-8e-3: {optimizer.lr: 8e-3, optimizer.name: muon, train.steps: 1000}
