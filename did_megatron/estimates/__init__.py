"""What a run will cost, worked out without building it. docs/cluster.md says how well the estimates hold."""
