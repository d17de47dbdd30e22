# The paper's study at variable length, at a size for a CPU. docs/study-results.md has its data and its results.
study:
  recipe: tiny
  seeds: 3
  draws: 1
  samples: 64
  sample_steps: [16, 64, 256]
  judge: openai-community/gpt2
data:
  seq_len: 256
  long_documents: truncate
model:
  width: 96
train:
  steps: 5600
  batch_size: 16
eval:
  every: 500
  sequences: 256
  samples: 0
  sample_grid: uniform  # the paper's
runs:
  masked: {objective.name: masked}
  did:
  ilm: {objective.name: ilm}
