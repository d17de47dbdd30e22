# The paper's fine-tuning of the 1.1B model, on GSM8K's questions and answers as prompts and responses.
extends: 1.1b
run:
  init_from: runs/1.1b
data:
  long_documents: split
train:
  epochs: 40
  batch_size: 512
checkpoint:
  keep_every: null
eval:
  every: 2000
