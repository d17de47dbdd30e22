# distilgpt2 converted, against its own network from scratch, at a size for a CPU. docs/converting.md has the results.
study:
  recipe: convert
  draws: 1
  samples: 8
  sample_steps: [64]
  judge: openai-community/gpt2
train:
  steps: 600
eval:
  every: 50
  sequences: 96
  samples: 0
runs:
  did:
  masked: {objective.name: masked, equal_flops: did}
  scratch:
    run.init_from: null
    model:
      layers: 6
      learned_positions: 1024
      attention_bias: all
      tanh_gelu: true
      tied_embeddings: true
    objective: {prior_length: 128, right_token: true}
