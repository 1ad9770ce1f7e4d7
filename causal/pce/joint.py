"""Several strata at once, under each copula: their contrasts and their uniform band."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtr

from streamsvd.engine import Array, InputError

from ..reporting import intervals, standard_errors
from ..simultaneous import largest_errors_of, level_for_each
from .fit import PrincipalEffects

# Strata this many bandwidths apart are the same, as when one was copied from a printed table.
SAME_STRATUM = 1e-2


def checked_strata(strata: ArrayLike) -> Array:
    if isinstance(strata, pd.DataFrame) and {"m1", "m0"} <= set(strata.columns):
        strata = strata[["m1", "m0"]]
    try:
        pairs = np.array(strata, float, ndmin=2)
    except (TypeError, ValueError):
        pairs = np.empty(0)
    if pairs.shape[1:] != (2,) or not pairs.size or not np.isfinite(pairs).all():
        raise InputError(f"strata must be pairs (m1, m0) of finite numbers, not {strata!r}.")
    return pairs


def effects_at(
    fit: PrincipalEffects, strata: ArrayLike | None, level: float, uniform: bool
) -> pd.DataFrame:
    """Rows of the fit's effects, with their index. With `uniform`, each copula's are a band."""
    positions = np.arange(fit.n_strata) if strata is None else _positions(fit, strata)
    frames = []
    for copula, frame in _by_copula(fit, positions):
        each, known = level, positions[frame.se.notna().to_numpy()]
        if uniform and len(known) and fit.correlations is None:
            each = level ** (1 / len(known))
        elif uniform and len(known):
            largest = largest_errors_of(_correlations(fit, copula, known))
            each = level_for_each(largest, len(known), level)
        estimate, se = frame.estimate.to_numpy(), frame.se.to_numpy()
        frames.append(frame.assign(**intervals(estimate, se, each, fit.degrees_of_freedom)))
    return pd.concat(frames)


def contrasts(
    fit: PrincipalEffects, first: ArrayLike, second: ArrayLike, level: float
) -> pd.DataFrame:
    """The effect in each of the `first` strata, less that in its partner among the `second`."""
    left, right = _positions(fit, first), _positions(fit, second)
    if len(left) != len(right) and min(len(left), len(right)) > 1:
        raise InputError(
            f"{len(left)} strata cannot be paired with {len(right)}. Give as many, or one."
        )
    left, right = np.broadcast_arrays(left, right)
    frames = []
    for (copula, one), (_, other) in zip(
        _by_copula(fit, left), _by_copula(fit, right), strict=True
    ):
        se1, se2 = one.se.to_numpy(), other.se.to_numpy()
        correlation = _correlations(fit, copula, np.arange(fit.n_strata))[left, right]
        se = standard_errors((se1 - se2) ** 2 + 2 * (1 - correlation) * se1 * se2)
        estimate = one.estimate.to_numpy() - other.estimate.to_numpy()
        with np.errstate(invalid="ignore"):
            p_value = 2 * stdtr(fit.degrees_of_freedom, -np.abs(estimate) / se)
        labels = one.loc[:, :"m0"].assign(less_m1=other.m1.to_numpy(), less_m0=other.m0.to_numpy())
        found = intervals(estimate, se, level, fit.degrees_of_freedom)
        frames.append(labels.assign(**found, p_value=p_value))
    return pd.concat(frames, ignore_index=True)


def _by_copula(fit: PrincipalEffects, positions: Array) -> Iterator[tuple[int, pd.DataFrame]]:
    for copula in range(len(fit.copulas)):
        yield copula, fit.effects.iloc[copula * fit.n_strata + positions]


def _correlations(fit: PrincipalEffects, copula: int, positions: Array) -> Array:
    if fit.correlations is None:
        raise InputError(
            f"A fit with {fit.n_strata:,} strata is too large to keep their correlations, which a "
            "contrast needs. Fit again with the strata that you compare."
        )
    return np.asarray(fit.correlations[copula][np.ix_(positions, positions)])


def _positions(fit: PrincipalEffects, strata: ArrayLike) -> Array:
    fitted, found = fit.effects[["m1", "m0"]].to_numpy()[: fit.n_strata], []
    for pair in checked_strata(strata):
        gaps = np.abs(fitted - pair).max(axis=1)
        if gaps.min() > SAME_STRATUM * fit.bandwidth:
            asked, nearest = (f"({m1:g}, {m0:g})" for m1, m0 in (pair, fitted[gaps.argmin()]))
            raise InputError(
                f"The stratum {asked} was not fitted; the nearest is {nearest}. Name it in the "
                "fit's strata."
            )
        found.append(gaps.argmin())
    return np.array(found)
