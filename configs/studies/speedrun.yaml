# What `tiny-fast` needs to reach the best bound of the paper's recipe. Both have one schedule and three learning rates.
study:
  recipe: tiny
  seeds: 3
  draws: 1
  samples: 0
  judge: none
  target: paper-*
data:
  mode: fixed
  seq_len: 128
  long_documents: truncate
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
  every: 1000
  sequences: 1024
  samples: 0
runs:
  paper-7.5e-4: {optimizer.lr: 7.5e-4}
  paper-1.5e-3: {optimizer.lr: 1.5e-3}
  paper-3e-3: {optimizer.lr: 3e-3}
  fast-6e-3: {optimizer.lr: 6e-3, recipe: tiny-fast, train.steps: 1000, eval.every: 125}
  fast-1.2e-2: {optimizer.lr: 1.2e-2, recipe: tiny-fast, train.steps: 1000, eval.every: 125}
  fast-2.4e-2: {optimizer.lr: 2.4e-2, recipe: tiny-fast, train.steps: 1000, eval.every: 125}
  no-conv: {model.short_conv: false, recipe: tiny-fast, train.steps: 1000, eval.every: 125}
  no-soft: {objective.weighting: bound, recipe: tiny-fast, train.steps: 1000, eval.every: 125}
