"""The R-learner's parameters and columns, checked before any row is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import InputError

from ..data.learners import is_learner
from ..data.rows import Level, as_names
from ..data.study import Study, StudySettings
from ..splines.bases import Knots, checked_knots
from .laws import FITTED_LAWS

MOST_COEFFICIENTS = 2600


@dataclass(frozen=True)
class RLearnerSettings(StudySettings):
    """The parameters of `RLearner`, which describes them."""

    reference: Level
    method: str
    sieve: str
    n_intervals: int | tuple[int, int] | None
    knots: Knots
    undersmooth: bool
    rho: float | None
    outcome_model: Any
    treatment_model: Any
    treatment_law: Any
    nuisance_intervals: int | None
    nuisance_interactions: bool
    nuisance_features: bool
    average: str
    stratify: bool

    @property
    def learns_features(self) -> bool:
        return self.nuisance_features and self.nuisance_interactions and self.method != "thesis"

    @property
    def chooses_folds(self) -> bool:
        return self.n_folds is None and self.method != "thesis"

    @property
    def averages_population(self) -> bool:
        return self.average == "population" and self.method != "thesis"

    @property
    def learns_gains(self) -> bool:
        """They are for the population's curve, and change the outcome that its model predicts."""
        supplied = (self.outcome_model, self.treatment_model, self.treatment_law)
        is_built_in = all(model is None for model in supplied)
        return self.averages_population and self.learns_features and is_built_in

    @property
    def fixed_knots(self) -> list[str]:
        """The columns whose knots are given."""
        return [] if isinstance(self.knots, str) else list(self.knots)

    @property
    def learns(self) -> bool:
        return is_learner(self.outcome_model) or is_learner(self.treatment_model)

    @property
    def precomputed(self) -> dict[str, list[str]]:
        """The columns of precomputed predictions, by the parameter that names them."""
        given = {"outcome_model": self.outcome_model, "treatment_model": self.treatment_model}
        return {
            role: as_names(source)
            for role, source in given.items()
            if source is not None and not is_learner(source)
        }

    @property
    def beyond_least_squares(self) -> str | None:
        """The first parameter, if any, that a regression within fixed effects cannot follow."""
        given = {"method='thesis'": self.method == "thesis", "rho": bool(self.rho)}
        for name in "outcome_model", "treatment_model", "treatment_law":
            given[name] = getattr(self, name) is not None
        return next((name for name in given if given[name]), None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.reference, str | Real | np.bool_):
            raise InputError(f"reference is {self.reference!r}; give the dose to compare with.")
        engine.require_choice("method", self.method, ("limit", "thesis"))
        engine.require_choice("sieve", self.sieve, ("auto", "tensor", "additive", "pairwise"))
        engine.require_choice("average", self.average, ("population", "weighted"))
        if self.nuisance_intervals is not None:
            engine.require_count("nuisance_intervals", self.nuisance_intervals, 1)
        if self.n_intervals is not None:
            if np.shape(self.n_intervals) not in ((), (2,)):
                raise InputError(
                    "n_intervals is one integer, or two: for the modifiers and the dose."
                )
            for count in np.ravel(self.n_intervals).tolist():
                engine.require_count("n_intervals", count, 1)
                if count > MOST_COEFFICIENTS:
                    raise InputError(f"n_intervals is {count:,}; the basis would be too large.")
        if isinstance(self.knots, Mapping):
            for name, knots in self.knots.items():
                checked_knots(knots, repr(name))
        elif not isinstance(self.knots, str) or self.knots not in ("auto", "uniform"):
            raise InputError(
                "knots must be 'auto', 'uniform', or a dict from a column to its knots."
            )
        allowed = isinstance(self.rho, Real) and 0 <= float(self.rho) < np.inf
        if self.rho is not None and not (allowed and (self.rho or self.method != "thesis")):
            raise InputError(f"rho is {self.rho!r}; it must be positive, or None.")
        self._check_models()

    def _check_models(self) -> None:
        outcome, treatment, law = self.outcome_model, self.treatment_model, self.treatment_law
        if not (outcome is None or is_learner(outcome) or isinstance(outcome, str)):
            raise InputError(f"outcome_model is {outcome!r}; give an estimator or a column's name.")
        if not (
            treatment is None or is_learner(treatment) or isinstance(treatment, str | list | tuple)
        ):
            raise InputError(
                f"treatment_model is {treatment!r}; give an estimator or column names."
            )
        if law is not None and treatment is not None:
            raise InputError("Give treatment_law or treatment_model, not both.")
        if isinstance(law, str):
            engine.require_choice("treatment_law", law, FITTED_LAWS)
        elif not (law is None or callable(law) or hasattr(law, "ppf")):
            raise InputError(
                f"treatment_law is {law!r}; give a frozen scipy.stats distribution, a function "
                "that returns one, 'beta' or 'normal'."
            )


@dataclass(frozen=True)
class Roles:
    """Which columns play which part. `modifiers` does not repeat `strata`."""

    outcome: str
    treatment: str
    modifiers: list[str]
    strata: list[str]
    confounders: list[str]
    fold: str | None

    @classmethod
    def of(
        cls, given: Mapping[str, list[str]], study: Study, settings: RLearnerSettings
    ) -> "Roles":
        """From the columns given to `fit`, by the name of each argument."""
        (outcome,), (treatment,), effect = given["outcome"], given["treatment"], given["modifiers"]
        for name in settings.fixed_knots:
            if name not in (treatment, *effect) or name in study.categories:
                raise InputError(
                    f"knots names {name!r}, which is not a numeric treatment or modifier."
                )
        strata = [name for name in effect if settings.stratify and name in study.categories]
        smooth = [name for name in effect if name not in strata]
        fold = given["fold"][0] if given["fold"] else None
        return cls(outcome, treatment, smooth, strata, given["confounders"], fold)
