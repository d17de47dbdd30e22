# The paper's study at fixed length, at a size for a CPU. docs/study-results.md has its data and its results.
study:
  recipe: tiny-fast
  seeds: 2
  draws: 1
  samples: 48
  sample_steps: [8, 32]
  judge: openai-community/gpt2
data:
  mode: fixed
  seq_len: 128
model:
  width: 96
train:
  steps: 1200
  batch_size: 16
eval:
  every: 400
  sequences: 256
  samples: 0
runs:
  masked: {objective.name: masked}
  did-s:
  did-t: {train.steps: 1800}  # on one core, these take no longer than the masked run's steps
