"""E[psi(T) | x] from a known or fitted law of the treatment (thesis, Remark 26, method (i))."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

from streamsvd.engine import Array, InputError

from ..data.features import Feature, Scatter, Standardized, fit_logistic, pseudo_inverse
from ..data.learners import Predictor
from ..data.rows import Batch, Folds
from ..splines.bases import Axis

FITTED_LAWS = ("beta", "normal")


def expected_basis(dose: Axis, law: Any, n_nodes: int) -> Array:
    """The mean of each function but the first under a frozen SciPy distribution."""
    if not hasattr(law, "ppf"):
        raise InputError(f"treatment_law gave {law!r}, not a frozen scipy.stats distribution.")
    if dose.degree < 2 and hasattr(law, "pmf"):
        means = law.pmf(np.array(dose.knots, float)[:, None]).T
    elif dose.degree == 0:
        raise InputError(f"{dose.name!r} is categorical, so treatment_law must be discrete.")
    else:
        quantiles = law.ppf((np.arange(n_nodes)[:, None] + 0.5) / n_nodes)
        means = np.zeros((quantiles.shape[1], dose.size))
        owners = np.tile(np.arange(len(means)), n_nodes)
        basis = dose.at(quantiles.ravel())
        for index, value in zip(basis.index, basis.value, strict=True):
            totals = np.bincount(owners * dose.size + index, value, means.size)
            means += totals.reshape(means.shape) / n_nodes
    if not np.allclose(means.sum(axis=1), 1, atol=1e-3):
        raise InputError(
            f"treatment_law has invalid parameters, or gives {dose.name!r} values that never occur."
        )
    return np.asarray(means[:, 1:])


def law_predictor(
    law: Any, dose: Axis, sample: Batch, features: list[Feature], folds: Folds
) -> Predictor:
    """For a frozen distribution, a function from a DataFrame to one, or a name in FITTED_LAWS."""
    n_nodes = max(64, 8 * dose.size)
    if isinstance(law, str):
        return _fit_law(law, dose, sample, features, folds, n_nodes)
    if hasattr(law, "ppf"):
        constant = expected_basis(dose, law, 16_384)
        if len(constant) > 1:
            raise InputError("treatment_law has array parameters. Pass a function of the rows.")
        return lambda rows, folds: constant

    def predict(rows: Batch, folds: Array) -> Array:
        parts = []
        for tile in rows.tiles(1000):
            frame = pd.DataFrame({name: np.asarray(tile[name]) for name in tile.columns})
            means = expected_basis(dose, law(frame), n_nodes)
            parts.append(np.broadcast_to(means, (len(tile), dose.size - 1)))
        return np.concatenate(parts)

    return predict


@dataclass(frozen=True)
class _FittedLaw:
    """A law that depends on x through one linear index, tabulated along it for each fold."""

    design: Standardized
    coefficients: Array
    grid: Array
    tables: Array

    def __call__(self, rows: Batch, folds: Array) -> Array:
        index = (self.coefficients @ self.design(rows))[folds, np.arange(len(rows))]
        position = np.interp(index, self.grid, np.arange(len(self.grid)))
        cell = np.minimum(position.astype(np.intp), len(self.grid) - 2)
        share = (position - cell)[:, None]
        return np.asarray(
            self.tables[folds, cell] * (1 - share) + self.tables[folds, cell + 1] * share
        )


def _fit_law(
    family: str, dose: Axis, sample: Batch, features: list[Feature], folds: Folds, n_nodes: int
) -> _FittedLaw:
    doses = sample[dose.name]
    if dose.degree < 2 or (family == "beta" and not 0 <= doses.min() <= doses.max() <= 1):
        needs = "a continuous treatment" + (" between 0 and 1" if family == "beta" else "")
        raise InputError(f"treatment_law={family!r} needs {needs}, and {dose.name!r} is not.")
    design = Standardized.of(Scatter.of(sample, features))
    matrix, fold_of = design(sample), folds(sample)
    coefficients, spreads = [], []
    for fold in range(folds.count):
        x, t = matrix[:, fold_of != fold], doses[fold_of != fold]
        w = sample.weights_or_ones[fold_of != fold]
        if family == "beta":
            coefficients.append(fit_logistic(x, t, w)[0])
            mean = expit(coefficients[-1] @ x)
            spreads.append(max(w @ (mean * (1 - mean)) / (w @ (t - mean) ** 2) - 1, 1e-2))
        else:
            coefficients.append(pseudo_inverse((x * w) @ x.T) @ (x @ (w * t)))
            spreads.append(np.sqrt(np.average((t - coefficients[-1] @ x) ** 2, weights=w)))
    indices = np.array(coefficients) @ matrix
    grid = np.linspace(indices.min(), indices.max() + 1e-9 * np.ptp(doses), 129)
    laws = [
        stats.beta(spread * expit(grid), spread * expit(-grid))
        if family == "beta"
        else stats.norm(grid, spread)
        for spread in spreads
    ]
    tables = np.array([expected_basis(dose, law, n_nodes) for law in laws])
    return _FittedLaw(design, np.array(coefficients), grid, tables)
