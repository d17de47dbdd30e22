# `speedrun` with ten times the parameters and half the steps.
extends: speedrun
study:
  seeds: 1
model:
  layers: 6
  width: 256
train:
  steps: 1500
checkpoint:
  every: 500
eval:
  every: 500
  sequences: 512
runs:
  paper-3.75e-4: {optimizer.lr: 3.75e-4}
  paper-7.5e-4: {optimizer.lr: 7.5e-4}
  paper-1.5e-3: {optimizer.lr: 1.5e-3}
  fast-3e-3: {optimizer.lr: 3e-3, recipe: tiny-fast, train.steps: 500, eval.every: 50}
  fast-6e-3: {optimizer.lr: 6e-3, recipe: tiny-fast, train.steps: 500, eval.every: 50}
  fast-1.2e-2: {optimizer.lr: 1.2e-2, recipe: tiny-fast, train.steps: 500, eval.every: 50}
  no-conv: {optimizer.lr: 6e-3, model.short_conv: false, recipe: tiny-fast, train.steps: 500, eval.every: 50}
  no-soft: {optimizer.lr: 6e-3, objective.weighting: bound, recipe: tiny-fast, train.steps: 500, eval.every: 50}
