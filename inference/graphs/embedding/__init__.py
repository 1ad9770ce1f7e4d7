"""Positions of nodes, with their covariances."""
