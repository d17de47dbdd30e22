# The paper's study at variable length, at a size for a CPU. docs/study-results.md has its data and its results.
extends: cpu-books
study:
  draws: 4
  samples: 128
  sample_steps: [4, 16, 64]
data:
  mode: variable
  long_documents: truncate
train:
  steps: 800
  batch_size: 32
eval:
  sequences: 512
runs:
  did-t: {train.steps: 2200}  # on one core, these take less time than the masked run's steps
  masked: {objective.name: masked}
  did-s:
  ilm: {objective.name: ilm, train.steps: 2200}
