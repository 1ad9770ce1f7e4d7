"""A fitted completion, and the keys under which it is saved."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.engine import Form, Pattern, Record, RecordFormat

from ..lowrank.sides import Side
from ..ranking import saving as ranking
from ..ranking.model import Interest
from .model import Model
from .posterior import Prior
from .validation import Validation

# Version 2 may have columns with units of their own.
FORMAT = RecordFormat("completion", version=2)
_INTEREST = "interest_"
_MODEL = Form("Model", Model, ("method", "rank", "shift", "scale", "noise", "symmetric"))
_VALIDATION = Form(
    "Validation", Validation, ("n_entries", "rmse", "baseline_rmse", "coverage", "standardized")
)


@dataclass(frozen=True)
class Fitted:
    """All that a fit leaves. `prior` is the rows', and `report` is JSON.

    `interest` is a ranking of `seen`, which is fitted when it is first needed.
    """

    model: Model
    seen: Pattern
    prior: Prior | None
    validation: Validation | None
    report: dict[str, Any]
    interest: Interest | None = None


def as_record(fitted: Fitted, parameters: dict[str, Any]) -> Record:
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
    parts = [model.rows.as_record("rows"), model.columns.as_record("columns")]
    if fitted.interest:
        parts.append(ranking.as_record(fitted.interest, _INTEREST))
    for more_facts, more_panels in parts:
        facts, panels = facts | more_facts, panels | more_panels
    return Record(facts, panels)


def from_record(record: Record) -> Fitted:
    facts = record.facts
    low, high = facts["bounds"]
    model = _MODEL.build(
        facts,
        rows=Side.from_record("rows", record),
        columns=Side.from_record("columns", record),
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
    seen = Pattern.from_panels("seen", facts["seen"], record.panels)
    interest = ranking.from_record(record, _INTEREST) if f"{_INTEREST}model" in facts else None
    return Fitted(model, seen, prior, validation, facts["report"], interest)
