# The masked baseline of small-fixed. For the Stories set, use small-variable with objective.name=masked.
extends: small-fixed
objective:
  name: masked
