"""Top-N lists from clicks, counts or ratings."""

from .estimator import Recommender
from .holdout import Recall

__all__ = ["Recall", "Recommender"]
