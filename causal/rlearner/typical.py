"""The rows and doses at which a fit is shown when the user names none."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from ..data.rows import Key, Level
from .queries import Question, names_beside, row_effects, without_overlap_warnings
from .support import Extent
from .surface import Effects, Measure, Surface

MOST_CURVES = 50
_MOST_DOSES = 12
_ENOUGH_ROWS = 6


def typical_rows(effects: Effects) -> dict[Key, pd.DataFrame]:
    """Each stratum at its medians. While the rows are few, some modifiers vary too: every value
    of those that have two, and the first other one low, middling and high.
    """
    found = {}
    for key, surface in effects.surfaces.items():
        extents = surface.support.modifiers
        held = dict(zip(effects.strata, key, strict=True)) | {x.name: x.typical[0] for x in extents}
        rows = [held]
        binary = [x for x in extents if x.bins.size == 2]
        for extent in binary + [x for x in extents if x.bins.size > 2][:1]:
            values = _shown_values(extent)
            room = MOST_CURVES if binary[:1] == [extent] else _ENOUGH_ROWS
            if len(effects.surfaces) * len(rows) * len(values) <= room:
                rows = [row | {extent.name: value} for row in rows for value in values]
        found[key] = pd.DataFrame(rows, index=range(len(rows)))
    return found


def typical_curves(effects: Effects, doses: Sequence[Level] | None, measure: Measure) -> Question:
    """All the typical rows, at the `doses` or on a fine grid."""
    rows = pd.concat(typical_rows(effects).values(), ignore_index=True)
    return Question(rows if effects.columns else None, None, doses or effects.dose_grid, measure)


def estimates_at(effects: Effects, question: Question, level: float) -> pd.DataFrame:
    """`row_effects` on a grid, labelled by the user's columns alone."""
    with without_overlap_warnings():
        return _labelled(effects, row_effects(effects, question, level))


def typical_estimates(
    effects: Effects, doses: Sequence[Level] | None, measure: Measure, level: float
) -> pd.DataFrame:
    def ask(question: Question) -> pd.DataFrame:
        return row_effects(effects, replace(question, measure=measure), level)

    return at_typical_values(effects, ask, doses)


def at_typical_values(
    effects: Effects, ask: Callable[[Question], pd.DataFrame], doses: Sequence[Level] | None = None
) -> pd.DataFrame:
    """The answers for each stratum's typical rows, at the `doses` or at a few typical of it."""
    frames = []
    with without_overlap_warnings():
        for key, rows in typical_rows(effects).items():
            grid = doses or _typical_doses(effects.surfaces[key])
            frames.append(ask(Question(rows if effects.columns else None, None, grid)))
    return _labelled(effects, pd.concat(frames, ignore_index=True))


def _labelled(effects: Effects, found: pd.DataFrame) -> pd.DataFrame:
    found = found.drop(columns="row", errors="ignore")
    (name,) = names_beside([effects.treatment], found.columns.drop("t")).values()
    return found.rename(columns={"t": name})


def _shown_values(extent: Extent) -> list[Level]:
    return sorted(
        extent.bins.knots
        if extent.bins.size <= 3 and extent.bins.degree < 2
        else extent.typical[:3]
    )


def _typical_doses(surface: Surface) -> list[Level]:
    dose, reference = surface.support.dose, surface.reference
    doses = [value for value in dose.grid if value != reference]
    if len(doses) <= _MOST_DOSES:
        return doses
    common = {value for value in dose.typical[:3] if value != reference}
    if len(common) < 2:  # most rows are at the reference
        common |= {float(f"{doses[len(doses) * fifth // 5]:.3g}") for fifth in (2, 3)}
    return sorted(common)
