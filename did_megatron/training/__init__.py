"""The training loop, how a run starts, the batch planner and callbacks."""
