"""The R-learner's nuisances within one stratum, and the residuals that they leave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array

from ..data.features import Feature, encode
from ..data.learners import cross_fit
from ..data.rows import Folds, Rows
from ..splines.bases import Axis, Sieve
from ..splines.sparse_rows import SparseRows
from .laws import Predictor


@dataclass(frozen=True)
class Nuisances:
    """m(x) and E[psi(T) | x], without psi's first function, which follows by subtraction.

    What `outcome_model` or `treatment_model` does not supply comes from the built-in regression on
    `sieve`, whose `coefficients` have shape (folds, size, dose.size): the outcome less `centre`,
    then psi. `coarsening` maps a `treatment_model`'s predictions to the basis of `dose`.
    """

    outcome: str
    centre: float
    dose: Axis
    outcome_model: Predictor | None
    treatment_model: Predictor | None
    sieve: Sieve | None
    coefficients: Any = None
    coarsening: Any = None

    def targets(self, rows: Rows) -> SparseRows:
        """What the built-in regression predicts; the outcome takes the first function's place."""
        basis = self.dose(rows)
        index = np.vstack([np.zeros(len(rows), np.uint32), basis.index])
        value = np.vstack([rows[self.outcome] - self.centre, basis.value * (basis.index > 0)])
        return SparseRows(index, value, basis.size)

    def residuals(self, rows: Rows, folds: Array, design: SparseRows | None) -> Array:
        """Y - m, then psi - g: shape (rows, dose.size). `design` is `sieve` at the rows."""
        if design is None:
            out = np.empty((len(rows), self.dose.size))
        else:
            out = design.times(-self.coefficients, folds)
        if self.outcome_model is not None:
            out[:, 0] = self.centre - self.outcome_model(rows, folds)[:, 0]
        if self.treatment_model is not None:
            means = self.treatment_model(rows, folds)
            out[:, 1:] = -(means if self.coarsening is None else means @ self.coarsening)
        self.targets(rows).add_to(out)
        return out

    def on(self, dose: Axis) -> "Nuisances":
        """The same nuisances for a coarser basis of the dose."""
        matrix = self.dose.refinement(dose)
        matrix[0], matrix[:, 0], matrix[0, 0] = 0, 0, 1
        coefficients = None if self.sieve is None else self.coefficients @ matrix
        return replace(self, dose=dose, coefficients=coefficients, coarsening=matrix[1:, 1:])


def learned(
    learner: Any, features: list[Feature], targets: Array, sample: Rows, folds: Folds
) -> Predictor:
    if not features:
        raise InputError(f"{learner!r} has nothing to learn from: name modifiers or confounders.")
    fitted = cross_fit(learner, encode(sample, features).T, targets, sample, folds)
    return lambda rows, fold_of: fitted(encode(rows, features).T, fold_of)


def precomputed(names: Sequence[str]) -> Predictor:
    return lambda rows, folds: np.column_stack([rows[name] for name in names])
