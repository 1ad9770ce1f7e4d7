"""Spline bases, and regressions on them."""
