extends: small-fixed
model:
  layers: 36
  width: 1280
  heads: 20
train:
  micro_batch_tokens: 17408
