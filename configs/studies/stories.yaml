# The paper's study at variable length.
study:
  recipe: small-variable
  samples: 1024
  sample_steps: [64, 128, 256, 512]
runs:
  did:
  radd: {objective.name: masked}
  ilm: {objective.name: ilm}
