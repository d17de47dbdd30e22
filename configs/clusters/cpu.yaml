# One node and no GPU, to try a cluster out with the tiny recipe.
nodes: 1
gpus: 0
cpus: 2
time: 1:00:00
