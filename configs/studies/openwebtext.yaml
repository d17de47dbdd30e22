# The paper's study at fixed length. Its other sizes are study.recipe=medium-fixed and large-fixed.
study:
  recipe: small-fixed
  samples: 1024
  sample_steps: [16, 32, 64, 128, 256, 512, 1024]
  tasks: paper-perplexity
eval:
  sample_grid: uniform  # the paper's
runs:
  radd: {objective.name: masked}
  did-s:
  did-f: {equal_flops: radd}
