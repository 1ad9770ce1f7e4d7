"""Checks of the R-learner's parameters and columns, made before any row is read."""

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from streamsvd.checks import require_choice, require_count
from streamsvd.errors import InputError
from streamsvd.operators.table.table import Table

from ..data.learners import is_learner
from ..data.rows import Columns, Names, as_names
from ..splines.bases import checked_knots
from .laws import FITTED_LAWS
from .setup import Roles, column_names

if TYPE_CHECKING:
    from .estimator import RLearner


def check_parameters(model: "RLearner") -> None:
    if not isinstance(model.reference, str | Real | np.bool_):
        raise InputError(f"reference is {model.reference!r}; give the dose to compare with.")
    require_choice("method", model.method, ("limit", "thesis"))
    require_choice("sieve", model.sieve, ("auto", "tensor", "additive", "pairwise"))
    require_count("n_folds", model.n_folds, 2)
    require_count("sample_size", model.sample_size, 1)
    if model.nuisance_intervals is not None:
        require_count("nuisance_intervals", model.nuisance_intervals, 1)
    if model.n_intervals is not None:
        if np.shape(model.n_intervals) not in ((), (2,)):
            raise InputError("n_intervals is one integer, or two: for the modifiers and the dose.")
        for count in np.ravel(model.n_intervals).tolist():
            require_count("n_intervals", count, 1)
            if count > 2600:
                raise InputError(f"n_intervals is {count:,}; the basis would be too large.")
    if isinstance(model.knots, Mapping):
        for name, knots in model.knots.items():
            checked_knots(knots, repr(name))
    elif not isinstance(model.knots, str) or model.knots not in ("auto", "uniform"):
        raise InputError("knots must be 'auto', 'uniform', or a dict from a column to its knots.")
    if model.rho is not None and not (
        isinstance(model.rho, Real)
        and 0 <= model.rho < np.inf
        and (model.rho or model.method != "thesis")
    ):
        raise InputError(f"rho is {model.rho!r}; it must be positive, or None.")
    _check_models(model)


def assign_roles(
    model: "RLearner",
    table: Table,
    outcome: str,
    treatment: str,
    modifiers: Names,
    confounders: Names,
    categorical: Names,
    fold: str | None,
) -> tuple[Roles, Columns]:
    effect = as_names(modifiers)
    others = [name for name in as_names(confounders) if name not in effect]
    supplied, folds = column_names(model), as_names(fold)
    given = {"outcome": [outcome], "treatment": [treatment], "modifiers": effect}
    columns = Columns.of(
        table,
        given | {"confounders": others, "fold": folds} | supplied,
        numeric=("outcome", *supplied),
        categorical=as_names(categorical) + folds,
        missing=model.missing,
    )
    for name in () if isinstance(model.knots, str) else model.knots:
        if name not in (treatment, *effect) or name in columns.categories:
            raise InputError(f"knots names {name!r}, which is not a numeric treatment or modifier.")
    strata = [name for name in effect if model.stratify and name in columns.categories]
    smooth = [name for name in effect if name not in strata]
    return Roles(outcome, treatment, smooth, strata, others), columns


def _check_models(model: "RLearner") -> None:
    outcome, treatment, law = model.outcome_model, model.treatment_model, model.treatment_law
    if not (outcome is None or is_learner(outcome) or isinstance(outcome, str)):
        raise InputError(f"outcome_model is {outcome!r}; give an estimator or a column's name.")
    if not (
        treatment is None or is_learner(treatment) or isinstance(treatment, str | list | tuple)
    ):
        raise InputError(f"treatment_model is {treatment!r}; give an estimator or column names.")
    if law is not None and treatment is not None:
        raise InputError("Give treatment_law or treatment_model, not both.")
    if isinstance(law, str):
        require_choice("treatment_law", law, FITTED_LAWS)
    elif not (law is None or callable(law) or hasattr(law, "ppf")):
        raise InputError(
            f"treatment_law is {law!r}; give a frozen scipy.stats distribution, a function that "
            "returns one, 'beta' or 'normal'."
        )
