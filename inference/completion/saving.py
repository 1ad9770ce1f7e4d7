"""A fitted completion as JSON and named panels: the form that is saved, and pickled."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from streamsvd.errors import StoreError
from streamsvd.panels.arrays import load
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray, Panel, total_bytes
from streamsvd.storage.group import Store, write_store
from streamsvd.storage.ids import read_ids, write_ids
from streamsvd.storage.tiles import Tiles

from .model import Model, Side
from .posterior import Prior
from .seen import Seen
from .validation import Validation

KIND = "completion"
MODEL_VERSION = 1
_SIDES = ("rows", "columns")
_SCALARS = ("method", "rank", "shift", "scale", "noise", "symmetric")


@dataclass(frozen=True)
class Fitted:
    """All that a fit leaves. `prior` is the rows', and `report` is JSON."""

    model: Model
    seen: Seen
    prior: Prior | None
    validation: Validation | None
    report: dict[str, Any]


def flatten(fitted: Fitted) -> tuple[dict[str, Any], dict[str, Panel]]:
    model, prior, validation = fitted.model, fitted.prior, fitted.validation
    facts = {name: getattr(model, name) for name in _SCALARS}
    facts |= {"model_version": MODEL_VERSION, "report": fitted.report, "fallback": model.fallback}
    facts["bounds"] = [None if np.isinf(end) else end for end in model.bounds]
    facts["prior"] = prior and [np.asarray(part).tolist() for part in prior]
    facts["validation"] = validation and asdict(validation)
    panels: dict[str, Panel] = {}
    for name, side in zip(_SIDES, (model.rows, model.columns), strict=True):
        panels[f"{name}_ids"] = side.ids
        panels |= {f"{name}/{key}": panel for key, panel in side.panels.items()}
        facts[f"unseen_{name}"] = {key: row.tolist() for key, row in side.unseen.items()}
    facts["seen"] = []
    for number, part in enumerate(fitted.seen.parts):
        if isinstance(part, Tiles):
            facts["seen"].append([part.shape, part.tile_shape, part.swapped])
            panels[f"seen_{number}/entries"] = part.entries
            panels[f"seen_{number}/offsets"] = part.offsets
        else:
            facts["seen"].append(None)
            panels[f"seen_{number}/bits"] = part
    return facts, panels


def unflatten(facts: Mapping[str, Any], panels: Mapping[str, Panel]) -> Fitted:
    def side(name: str) -> Side:
        unseen = {key: np.array(row) for key, row in facts[f"unseen_{name}"].items()}
        return Side(panels[f"{name}_ids"], {key: panels[f"{name}/{key}"] for key in unseen}, unseen)

    def pattern(number: int, layout: Any) -> Tiles | Panel:
        if layout is None:
            return panels[f"seen_{number}/bits"]
        entries, offsets = (panels[f"seen_{number}/{key}"] for key in ("entries", "offsets"))
        return Tiles(tuple(layout[0]), tuple(layout[1]), entries, None, offsets, layout[2])

    low, high = facts["bounds"]
    model = Model(
        rows=side("rows"),
        columns=side("columns"),
        bounds=(-np.inf if low is None else low, np.inf if high is None else high),
        fallback=facts["fallback"] and tuple(facts["fallback"]),
        **{name: facts[name] for name in _SCALARS},
    )
    prior = validation = None
    if facts["prior"]:
        trend, covariance, span, steadiness = facts["prior"]
        prior = Prior(np.array(trend), np.array(covariance), tuple(span), steadiness)
    if scores := facts["validation"]:
        coverage = {float(level): share for level, share in scores["coverage"].items()}
        validation = Validation(**scores | {"coverage": coverage})
    seen = Seen([pattern(*part) for part in enumerate(facts["seen"])])
    return Fitted(model, seen, prior, validation, facts["report"])


def write(location: Location, fitted: Fitted, parameters: dict[str, Any], overwrite: bool) -> None:
    facts, panels = flatten(fitted)
    if facts["validation"]:  # JSON's keys are text
        coverage = facts["validation"]["coverage"]
        facts["validation"]["coverage"] = {str(level): coverage[level] for level in coverage}
    with write_store(location, KIND, overwrite=overwrite) as writer:
        writer.attributes |= facts | {"parameters": parameters}
        for name, panel in panels.items():
            if name.endswith("_ids"):
                write_ids(writer, name, panel)
            else:
                writer.add(name, panel)


def read(location: Location) -> tuple[Fitted, dict[str, Any]]:
    """The model and its parameters. Arrays are read now if there is room, and otherwise on use."""
    store = Store(location, KIND)
    if (version := store.attributes["model_version"]) > MODEL_VERSION:
        raise StoreError(
            f"{location} is a model of version {version}, but this streamsvd reads up to "
            f"{MODEL_VERSION}. Upgrade streamsvd."
        )
    panels: dict[str, Panel] = {name: store[name] for name in store if "_ids" not in name}
    for name in _SIDES:
        panels[f"{name}_ids"] = read_ids(store, f"{name}_ids", panels[f"{name}/counts"].shape[0])
    with job("load") as running:
        for name in sorted(panels, key=lambda name: total_bytes(panels[name])):
            if running.plan.holds_panel(total_bytes(panels[name])):
                panels[name] = MemoryArray(load(panels[name]))
    return unflatten(store.attributes, panels), store.attributes["parameters"]
