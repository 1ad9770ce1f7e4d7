"""Localized principal causal effects and the continuous-treatment R-learner."""

from typing import TYPE_CHECKING

from streamsvd.exports import lazy_exports

if TYPE_CHECKING:
    from .pce.copulas import ClaytonCopula as ClaytonCopula
    from .pce.copulas import Copula as Copula
    from .pce.copulas import FGMCopula as FGMCopula
    from .pce.copulas import FrankCopula as FrankCopula
    from .pce.copulas import GaussianCopula as GaussianCopula
    from .pce.estimator import LocalPCE as LocalPCE
    from .reporting import BiasWarning as BiasWarning
    from .reporting import OverlapWarning as OverlapWarning
    from .rlearner.estimator import RLearner as RLearner
    from .splines.bases import dose_basis as dose_basis

# The estimators import scikit-learn, which a command's help does without.
__getattr__, __dir__ = lazy_exports(__name__)
__all__ = __dir__()
