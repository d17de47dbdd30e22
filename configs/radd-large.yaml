# The masked baseline of large-fixed. For the Stories set, use large-variable with objective.name=masked.
extends: large-fixed
objective:
  name: masked
