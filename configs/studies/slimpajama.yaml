# The paper's study of 1.1B models: DID at three budgets, against SMDM at the largest.
study:
  samples: 0
  tasks: paper-downstream
runs:
  smdm: {recipe: smdm-1.1b}
  did-8e20: {recipe: 1.1b-8e20}
  did-1.2e21: {recipe: 1.1b-1.2e21}
  did-1.6e21: {recipe: 1.1b-1.6e21}
