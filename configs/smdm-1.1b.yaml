# The masked baseline of 1.1b, on full windows. Its wider MLP has the weights that DID spends on adaLN.
extends: 1.1b
data:
  mode: fixed
model:
  mlp_width: 7168
objective:
  name: masked
train:
  flops: 1.6e21
