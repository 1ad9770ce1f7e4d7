"""The R-learner for a continuous treatment."""
