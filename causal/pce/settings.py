"""Loc.PCE's parameters, checked before any row is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import InputError

from ..data.learners import is_learner
from ..data.study import StudySettings
from .copulas import Copula


@dataclass(frozen=True)
class PCESettings(StudySettings):
    """The parameters of `LocalPCE`, which describes them."""

    copula: Copula | Sequence[Copula]
    bandwidth: float | str
    nuisances: str
    propensity_model: Any
    outcome_model: Any
    n_bootstrap: int
    level: float

    @property
    def copulas(self) -> list[Copula]:
        return list(self.copula) if isinstance(self.copula, Sequence) else [self.copula]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.copulas or not all(isinstance(copula, Copula) for copula in self.copulas):
            raise InputError(
                f"copula is {self.copula!r}; give one such as GaussianCopula(0.5), or a list."
            )
        width = self.bandwidth
        positive = isinstance(width, Real) and 0 < float(width) < np.inf
        if not (positive or width in ("localized", "pointwise")):
            raise InputError(
                f"bandwidth is {width!r}; give a positive number, 'localized' or 'pointwise'."
            )
        engine.require_choice("nuisances", self.nuisances, ("flexible", "by_arm", "pooled"))
        engine.require_count("n_bootstrap", self.n_bootstrap, 2 if self.n_bootstrap else 0)
        engine.require_level(self.level)
        given = self.propensity_model
        known = isinstance(given, str) or (isinstance(given, float) and 0 < given < 1)
        if not (given is None or known or is_learner(given)):
            raise InputError(
                f"propensity_model is {given!r}; give a column's name or a probability strictly "
                "between 0 and 1. In Python, a scikit-learn estimator serves too."
            )
        if not (self.outcome_model is None or is_learner(self.outcome_model)):
            raise InputError(
                f"outcome_model is {self.outcome_model!r}; give a scikit-learn estimator. A column "
                "cannot serve, as the outcome is predicted at other values of the intermediate."
            )
