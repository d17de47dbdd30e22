# `speedrun` for word pieces at variable length. Here `tiny-fast` needs more steps and lower learning rates.
extends: speedrun
data:
  mode: variable
runs:
  paper-7.5e-4: {optimizer.lr: 7.5e-4}
  paper-1.5e-3: {optimizer.lr: 1.5e-3}
  paper-3e-3: {optimizer.lr: 3e-3}
  fast-3e-3: {optimizer.lr: 3e-3, recipe: tiny-fast, train.steps: 1500, eval.every: 125}
  fast-6e-3: {optimizer.lr: 6e-3, recipe: tiny-fast, train.steps: 1500, eval.every: 125}
  fast-1.2e-2: {optimizer.lr: 1.2e-2, recipe: tiny-fast, train.steps: 1500, eval.every: 125}
  no-conv: {optimizer.lr: 6e-3, model.short_conv: false, recipe: tiny-fast, train.steps: 1500, eval.every: 125}
  no-soft: {optimizer.lr: 6e-3, objective.weighting: bound, recipe: tiny-fast, train.steps: 1500, eval.every: 125}
