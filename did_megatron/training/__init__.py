"""How a run starts, the training loop, the batch planner and callbacks."""
