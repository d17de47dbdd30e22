# The paper's fixed-length model for OpenWebText with GPT-2's tokenizer (DID-S; DID-F is 800,000 steps).
data:
  mode: fixed
  seq_len: 1024
model:
  layers: 12
  width: 768
  heads: 12
  dropout: 0.02
train:
  steps: 400000
  batch_size: 512
  ema_decay: 0.9999
optimizer:
  lr: 3e-4
  warmup_steps: 2500
  weight_decay: 0.03
