# The paper's study at variable length.
study:
  recipe: small-variable
  samples: 1024
  sample_steps: [64, 128, 256, 512]
eval:
  sample_grid: uniform  # the paper's
runs:
  did:
  radd: {objective.name: masked}
  ilm: {objective.name: ilm}
