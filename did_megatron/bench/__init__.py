"""`did bench`: our code and the paper's algorithm, timed in turn."""
