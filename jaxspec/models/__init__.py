"""The networks: one file for each family of models, and the draft networks. Only this package knows a family."""
