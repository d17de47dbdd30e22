"""`did doctor --full`: the acceptance test of a machine, in parts that each have a process and a time limit."""
