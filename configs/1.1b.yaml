# The paper's 1.1B model for SlimPajama with Llama 2's tokenizer, at 1e21 FLOPs.
data:
  mode: variable
  seq_len: 2048
  long_documents: truncate
  assumed_vocab_size: 32000
model:
  layers: 20
  width: 1792
  heads: 14
  style: llama
  mlp_width: 6656
  time_width: 256
train:
  flops: 1e21
  batch_tokens: 524288
  micro_batch_tokens: 17408
  ema_decay: null
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup_fraction: 0.01
  final_lr_ratio: 0.1
  beta2: 0.95
  weight_decay: 0.1
parallel:
  reduce_precision: bf16
checkpoint:
  every: 2000
  keep_every: 50000
eval:
  every: 5000
