# Eight GPUs on the cluster's default partition. Copy it to describe your own cluster.
nodes: 1
gpus: 8
time: 24:00:00
sbatch:
  mem: 0  # all of the node's
