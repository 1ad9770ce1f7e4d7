"""Localized principal causal effects and the continuous-treatment R-learner."""

from .pce.copulas import ClaytonCopula, Copula, FGMCopula, FrankCopula, GaussianCopula
from .pce.estimator import LocalPCE
from .reporting import BiasWarning, OverlapWarning
from .rlearner.estimator import RLearner
from .splines.bases import dose_basis

__all__ = [
    "BiasWarning",
    "ClaytonCopula",
    "Copula",
    "FGMCopula",
    "FrankCopula",
    "GaussianCopula",
    "LocalPCE",
    "OverlapWarning",
    "RLearner",
    "dose_basis",
]
