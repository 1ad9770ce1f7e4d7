"""Matrix completion with intervals."""

from .estimator import MatrixCompletion
from .validation import Validation

__all__ = ["MatrixCompletion", "Validation"]
