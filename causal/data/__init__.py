"""A table's rows as the causal estimators see them."""
