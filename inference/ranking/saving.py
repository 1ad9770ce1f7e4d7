"""The keys under which a ranking is saved."""

from typing import Any

import numpy as np

from streamsvd.engine import Form, Panel, Pattern, Record, RecordFormat

from ..lowrank.sides import Side
from .als import Axes, Penalties, Weighting
from .history import History
from .holdout import Recall
from .model import Interest
from .picks import Strength

# Version 2 says which entries were dislikes.
FORMAT = RecordFormat("recommender", version=2)
_INTEREST = Form("Interest", Interest, ("rank", "personal", "skips_own"))
_STRENGTH = Form("Strength", Strength, ("least", "mean"))
_PENALTIES = Form("Penalties", Penalties, ("penalty", "confidence"))
_WEIGHTING = Form("Weighting", Weighting, ("typical", "sizes", "powers"))
_RECALL = Form(
    "Recall",
    Recall,
    ("n_rows", "n_entries", "recall", "standard_error", "popularity_recall", "chance_recall"),
)


def as_record(model: Interest, prefix: str = "") -> tuple[dict[str, Any], dict[str, Panel]]:
    """Facts and panels whose keys start with `prefix`."""
    facts: dict[str, Any] = {
        f"{prefix}model": _INTEREST.split(model)
        | {
            "penalties": _PENALTIES.split(model.penalties),
            "strength": _STRENGTH.split(model.penalties.strength),
            "row_weighting": _WEIGHTING.split(model.of_rows),
            "column_weighting": _WEIGHTING.split(model.of_columns),
            "axes": [model.axes.squares, model.axes.by_entry],
            "validation": model.validation and _RECALL.split(model.validation),
            "superseded": model.superseded,
        }
    }
    panels: dict[str, Panel] = {}
    for name, side in (("rows", model.rows), ("columns", model.columns)):
        more_facts, more_panels = side.as_record(prefix + name)
        facts, panels = facts | more_facts, panels | more_panels
    return facts, panels


def from_record(record: Record, prefix: str = "") -> Interest:
    facts = record.facts[f"{prefix}model"]
    return _INTEREST.build(
        facts,
        rows=Side.from_record(f"{prefix}rows", record),
        columns=Side.from_record(f"{prefix}columns", record),
        penalties=_PENALTIES.build(facts["penalties"], strength=_STRENGTH.build(facts["strength"])),
        of_rows=_WEIGHTING.build(facts["row_weighting"]),
        of_columns=_WEIGHTING.build(facts["column_weighting"]),
        axes=Axes(*np.array(facts["axes"], np.float32)),
        validation=facts["validation"] and _RECALL.build(facts["validation"]),
        superseded=np.array(facts["superseded"], np.int64),
    )


def with_history(model: Interest, history: History, more: dict[str, Any]) -> Record:
    """A whole `Recommender`. `more` is JSON, which joins the facts."""
    facts, panels = as_record(model)
    for name, pattern in ("seen", history.seen), ("disliked", history.disliked):
        facts[name], parts = pattern.as_panels(name)
        panels |= parts
    return Record(facts | more, panels)


def history_in(record: Record, model: Interest) -> History:
    seen = Pattern.from_panels("seen", record.facts["seen"], record.panels)
    if "disliked" not in record.facts:
        return History.without_dislikes(seen, (len(model.rows), len(model.columns)))
    return History(seen, Pattern.from_panels("disliked", record.facts["disliked"], record.panels))
