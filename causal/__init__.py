"""Localized principal causal effects and the continuous-treatment R-learner."""

from .copulas import ClaytonCopula, Copula, FGMCopula, FrankCopula, GaussianCopula
from .local_pce import LocalPCE
from .r_learner import RLearner
from .reporting import BiasWarning, OverlapWarning
from .sieves import dose_basis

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
