"""Principal components, with or without missing entries."""

from .estimator import PCA

__all__ = ["PCA"]
