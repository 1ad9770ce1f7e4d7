"""Coverage of the causal estimators' defaults on designs that resemble real data."""
