# 64 GPUs on the cluster's default partition, for the 1.1B recipes.
nodes: 8
gpus: 8
time: 24:00:00
sbatch:
  mem: 0  # all of each node's
  exclusive: true
