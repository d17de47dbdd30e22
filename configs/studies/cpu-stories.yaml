# The paper's study at variable length, at a size for a CPU. docs/study-results.md has its data and its results.
study:
  recipe: tiny-fast
  seeds: 2
  draws: 4
  samples: 128
  sample_steps: [4, 16, 64]
  judge: openai-community/gpt2
data:
  seq_len: 128
  long_documents: truncate
model:
  width: 96
train:
  steps: 800
  batch_size: 32
eval:
  every: 400
  sequences: 512
  samples: 0
runs:
  did-t: {train.steps: 2200}  # which take less time than masked's on one core
  masked: {objective.name: masked}
  did-s:
  ilm: {objective.name: ilm, train.steps: 2200}
