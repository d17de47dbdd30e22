# The masked baseline of medium-fixed. For the Stories set, use medium-variable with objective.name=masked.
extends: medium-fixed
objective:
  name: masked
