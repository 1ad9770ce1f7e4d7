"""Principal components, with or without missing entries."""

from .estimator import PCA
from .truncated import TruncatedSVD

__all__ = ["PCA", "TruncatedSVD"]
