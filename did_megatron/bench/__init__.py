"""`did bench`: our code and the paper's algorithm, timed in turn."""

# The variants that can be timed.
OURS, BASELINE, MASKED, BARE = "ours", "baseline", "masked", "bare"
