"""How far the data support each stratum's estimate."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streamsvd.engine import Array

from ..reporting import BiasWarning, OverlapWarning
from .nuisances import LEARNED_CLIP
from .setup import Arms
from .sums import CENTRES, NEARBY, NEARBY_BANDWIDTHS, SQUARED_WEIGHTS, WEIGHTS, Estimates

_LEAST_NEARBY = 5
_FEW_EFFECTIVE_ROWS = 10
_MISFIT, _THIN = "balance", "effective rows"


def diagnose(arms: Arms, found: Estimates, strata: Array, spread: float) -> dict[str, Any]:
    """Columns with a row for each copula and stratum. `strata` are (m1, m0) in the data's units.

    `spread` is the area, in standardised units, over which one row's stratum is spread.
    """
    standardized = arms.layout.standardized
    name, centre, scale = arms.layout.intermediate, standardized.centre, standardized.scale
    weights, density = found.by_arm(WEIGHTS), found.density[..., None]
    with np.errstate(all="ignore"):
        centres = centre[-2] + scale[-2] * found.by_arm(CENTRES) / density
        effective = np.nan_to_num(weights**2 / found.by_arm(SQUARED_WEIGHTS))
        balance = weights / density

    def reason(case: tuple[int, ...]) -> str:
        for arm, value in zip((1, 0), strata[case[1]], strict=True):
            low, high = arms.groups[arm].ranges[name]
            where = f"where {arms.layout.arm_name(arm)}"
            if not low <= value <= high:
                return f"m{arm} is outside the range of {name!r} {where}, {low:g} to {high:g}"
            if found.by_arm(NEARBY)[case][arm] < _LEAST_NEARBY:
                return (
                    f"fewer than {_LEAST_NEARBY} rows {where} have {name!r} within "
                    f"{NEARBY_BANDWIDTHS} bandwidths of m{arm}"
                )
        if not found.density[case] * spread >= 0.5:
            return "under this copula, not one row is expected to have m1 and m0 together"
        return ""

    by_arm = {"centre_m": centres, "effective_rows_": effective, "balance_": balance}
    columns: dict[str, Any] = {
        f"{prefix}{arm}": values[..., arm].ravel()
        for prefix, values in by_arm.items()
        for arm in (1, 0)
    }
    reasons = [reason(case) for case in np.ndindex(found.density.shape)]
    # Under the models each balance has mean 1, and a relative error near 1 / sqrt(effective rows).
    misfit = np.abs(balance - 1) > np.maximum(5 / np.sqrt(np.maximum(effective, 1)), 0.1)
    thin = effective < _FEW_EFFECTIVE_ROWS
    failures = [np.array(reasons) != "", misfit.any(axis=-1).ravel(), thin.any(axis=-1).ravel()]
    return columns | {"reason": reasons, "failed": np.select(failures, ["", _MISFIT, _THIN], "")}


def concerns(
    columns: dict[str, Any], extreme: int, n_rows: int, shift: float | None
) -> Iterator[Warning]:
    """What to warn about, given the columns of the diagnostics and `nuisance_shift_`."""

    def first(chosen: Array) -> str:
        m1, m0 = (columns[name][chosen.argmax()] for name in ("m1", "m0"))
        return f"{chosen.sum()} of {len(chosen)} strata, such as ({m1:g}, {m0:g})"

    kept = np.array(columns["reason"]) == ""
    if not kept.all():
        reason = columns["reason"][kept.argmin()]
        yield OverlapWarning(f"No estimate for {first(~kept)}: {reason}.")
    if (thin := columns["failed"] == _THIN).any():
        yield OverlapWarning(
            f"An arm has fewer than {_FEW_EFFECTIVE_ROWS} effective rows in {first(thin)}, so "
            "their intervals are rough. A larger `bandwidth` uses more rows."
        )
    if extreme > 0.05 * n_rows:
        yield OverlapWarning(
            f"{extreme:,} of {n_rows:,} rows have a propensity within {LEARNED_CLIP} of 0 or 1: "
            "the arms overlap poorly."
        )
    if (off := columns["failed"] == _MISFIT).any():
        yield BiasWarning(
            f"The rows found near {first(off)}, differ from what the models expect (see the "
            "balance columns of `diagnostics_`). The model of the intermediate or of the "
            "propensity fits poorly there, as it does at a value that many rows share."
        )
    if shift is not None and shift > 1:
        yield BiasWarning(
            f"Estimates move by up to {shift:.1f} standard errors when the learners get a quarter "
            "of the sample. Raise `sample_size`, or improve them."
        )
