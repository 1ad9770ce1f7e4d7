"""A fitted completion, and the keys under which it is saved."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Form, Location, MemoryArray, Pattern, Record, RecordFormat

from .model import Model, Side
from .posterior import Prior
from .validation import Validation

FORMAT = RecordFormat("completion")
_MODEL = Form("Model", Model, ("method", "rank", "shift", "scale", "noise", "symmetric"))
_VALIDATION = Form("Validation", Validation, ("n_entries", "rmse", "baseline_rmse", "coverage"))


@dataclass(frozen=True)
class Fitted:
    """All that a fit leaves. `prior` is the rows', and `report` is JSON."""

    model: Model
    seen: Pattern
    prior: Prior | None
    validation: Validation | None
    report: dict[str, Any]


def write(location: Location, fitted: Fitted, parameters: dict[str, Any], overwrite: bool) -> None:
    model, prior, validation = fitted.model, fitted.prior, fitted.validation
    layouts, panels = fitted.seen.as_panels("seen")
    facts = _MODEL.split(model) | {
        "bounds": [None if np.isinf(end) else end for end in model.bounds],
        "fallback": model.fallback,
        "prior": prior and [prior.trend, prior.covariance, prior.span, prior.steadiness],
        "validation": validation and _VALIDATION.split(validation),
        "seen": layouts,
        "report": fitted.report,
        "parameters": parameters,
    }
    for name, side in (("rows", model.rows), ("columns", model.columns)):
        panels[f"{name}_ids"], facts[f"unseen_{name}"] = side.ids, side.unseen
        panels |= {f"{name}/{key}": panel for key, panel in side.panels.items()}
    FORMAT.write(location, Record(facts, panels), overwrite)


def read(location: Location) -> tuple[Fitted, dict[str, Any]]:
    """The model and its parameters. Arrays are read now if there is room, and otherwise on use."""
    record = FORMAT.read(location)
    facts, panels = record.facts, dict(record.panels)
    with engine.job("load") as running:
        for name in sorted(panels, key=lambda name: engine.total_bytes(panels[name])):
            if running.plan.holds_panel(engine.total_bytes(panels[name])):
                panels[name] = MemoryArray(engine.load(panels[name]))

    def side(name: str) -> Side:
        unseen = {key: np.array(row) for key, row in facts[f"unseen_{name}"].items()}
        return Side(panels[f"{name}_ids"], {key: panels[f"{name}/{key}"] for key in unseen}, unseen)

    low, high = facts["bounds"]
    model = _MODEL.build(
        facts,
        rows=side("rows"),
        columns=side("columns"),
        bounds=(-np.inf if low is None else low, np.inf if high is None else high),
        fallback=facts["fallback"] and tuple(facts["fallback"]),
    )
    prior = validation = None
    if facts["prior"]:
        trend, covariance, span, steadiness = facts["prior"]
        prior = Prior(np.array(trend), np.array(covariance), tuple(span), steadiness)
    if scores := facts["validation"]:
        coverage = {float(level): share for level, share in scores["coverage"].items()}
        validation = _VALIDATION.build(scores, coverage=coverage)
    seen = Pattern.from_panels("seen", facts["seen"], panels)
    return Fitted(model, seen, prior, validation, facts["report"]), facts["parameters"]
