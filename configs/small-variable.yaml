# The paper's variable-length model for the Stories set with BERT's uncased tokenizer.
data:
  mode: variable
  seq_len: 1024
  assumed_vocab_size: 30522
model:
  layers: 12
  width: 768
  heads: 12
  time_width: 128
  dropout: 0.1
train:
  steps: 60000
  batch_size: 512
  ema_decay: 0.9999
optimizer:
  lr: 1e-4
  warmup_steps: 1000
  weight_decay: 0.01
