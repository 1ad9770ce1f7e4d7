"""Algorithm 3 of the thesis: a truncated SVD of the rescaled entries, with the variance (2.27)."""

from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import ConvergenceWarning, InputError, Operator, Panel, Solver

from ..lowrank.moments import residual_moments
from ..lowrank.observed import Observed, Split
from ..lowrank.sides import Counts, Side
from .model import Model
from .survey import Survey

# Past this ratio of residual to gap, the solver's error is no longer small beside the noise.
_UNSETTLED = 0.1


def fit_one_shot(
    A: Operator,
    facts: Survey,
    split: Split,
    rank: int | None,
    rate: float | None,
    solver: Solver | None,
    seed: int,
) -> Model:
    """Fit the entries within `split`. Entries were observed with probability `rate`.

    It takes the solver's passes and two more.
    """
    rate = rate or facts.n_observed / facts.rows.nonempty / facts.columns.nonempty
    # In units of the entries' size, so that fourth powers stay within float32.
    scale = float(np.hypot(facts.mean, facts.deviation))
    data = Observed(A, 0.0, scale * rate * (split.high - split.low), split, facts.symmetric)
    found: Any = (engine.eigh if facts.symmetric else engine.svd)(
        data, rank or "auto", solver=solver, rng=seed
    )
    if not found.k:
        raise InputError(
            "No singular value stands above the noise of sampling, so the one-shot method finds "
            "nothing. Use the default method, or give a `rank`."
        )
    _warn_if_unsettled(data, found)
    if facts.symmetric:
        U = V = found.vectors
        Z = engine.materialise("product", data.apply(U))
        L = engine.map_rows("factors", lambda u, z: np.hstack([u, z]) / 2, U, Z)
        R = engine.map_rows("factors", lambda u, z: np.hstack([z, u]), U, Z)
        of_rows = of_columns = residual_moments(data, L, R, U)
    else:
        U, V = found.left, found.right
        (L,), R = engine.combine_columns([U], np.diag(found.s)), V
        of_rows, of_columns = residual_moments(data, L, V, V), residual_moments(data.T, V, L, U)
    rows = _side(A.row_labels, facts.rows, L, U, of_rows)
    columns = _side(A.col_labels, facts.columns, R, V, of_columns)
    fallback = facts.mean, facts.deviation**2
    return Model(
        "one-shot", found.k, rows, columns, 0.0, scale, None, facts.symmetric, fallback=fallback
    )


def _side(ids: Panel, counts: Counts, factors: Panel, vectors: Panel, moments: Panel) -> Side:
    panels = {"factors": factors, "means": vectors, "covariances": moments}
    panels |= {"noise": engine.lazy(np.ones_like, counts.panel), "counts": counts.panel}
    unseen = {name: np.zeros((1, *panel.shape[1:])) for name, panel in panels.items()}
    return Side(ids, panels, unseen | {"noise": np.ones(1)})


def _warn_if_unsettled(data: Observed, found: Any) -> None:
    residuals = found.residuals
    if residuals is None:  # a fixed-power SVD does not measure them
        image = data.apply(found.right)
        weights = np.vstack([np.eye(found.k), -np.diag(found.s)])
        residuals = engine.column_norms(engine.combine_columns([image, found.left], weights)[0])
    gap = abs(found.values[-1]) - abs(found.next_value or 0)
    if residuals.max() > _UNSETTLED * gap:
        engine.warn(
            f"The solver's residual, {residuals.max():.2g}, is not small beside the gap "
            f"after value {found.k}, {gap:.2g}, so the intervals may be too narrow. Raise the "
            "solver's `power`, or lower the `rank`.",
            ConvergenceWarning,
        )
