extends: small-variable
model:
  layers: 24
  width: 1024
  heads: 16
train:
  micro_batch_tokens: 17408
