# All three objectives in minutes, with nothing to download. To judge the samples, add study.judge=openai-community/gpt2.
study:
  recipe: tiny
  seeds: 2
  samples: 128
  sample_steps: [8, 32, 128]
  judge: none
train:
  steps: 600
  batch_size: 32
eval:
  every: 100
  sequences: 512
  samples: 0
runs:
  did:
  masked: {objective.name: masked}
  ilm: {objective.name: ilm}
