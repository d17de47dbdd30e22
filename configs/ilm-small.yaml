# The insertion language model, as a baseline of small-variable.
extends: small-variable
objective:
  name: ilm
