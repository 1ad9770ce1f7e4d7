"""Localized principal causal effects and the continuous-treatment R-learner."""
