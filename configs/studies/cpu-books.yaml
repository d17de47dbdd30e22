# The paper's study at fixed length, at a size for a CPU. docs/study-results.md has its data and its results.
study:
  recipe: tiny
  seeds: 3
  draws: 1
  samples: 64
  sample_steps: [8, 32, 128]
  judge: openai-community/gpt2
data:
  mode: fixed
  seq_len: 128
model:
  width: 96
train:
  steps: 7200
  batch_size: 16
eval:
  every: 800
  sequences: 256
  samples: 0
  sample_grid: uniform  # the paper's
runs:
  masked: {objective.name: masked}
  did-s:
  did-f: {equal_flops: masked}
