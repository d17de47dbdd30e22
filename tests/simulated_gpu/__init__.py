"""A GPU that is simulated on the CPU, so that the code for `run.device=cuda` runs with no driver.

It counts the host's waits, checks the order of streams, and lists collectives and allocations. It changes torch for
good, so it belongs in a forked process.
"""
