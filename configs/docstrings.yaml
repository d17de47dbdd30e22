# What `make demo` trains: sentences of Python's manual and docstrings, in minutes on two cores.
extends: words
objective:
  neighbour_gates: true
