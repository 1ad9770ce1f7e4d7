"""Fitted effects in a store: dataclasses as JSON, and their arrays beside it."""

import os
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from streamsvd.runtime.location import Location
from streamsvd.storage.group import Store, StoreWriter, write_store

from ..splines.bases import Axis, EffectBasis, Sieve
from .support import Extent, Support
from .surface import Effects, Surface

KIND = "r-learner"
# Nothing else is ever constructed from a file.
_CLASSES = {
    cls.__name__: cls for cls in (Axis, EffectBasis, Effects, Extent, Sieve, Support, Surface)
}


def save(path: str | os.PathLike[str], state: dict[str, Any], overwrite: bool) -> None:
    with write_store(Location.of(path), KIND, overwrite=overwrite) as writer:
        writer.attributes["state"] = _encoded(state, writer)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    store = Store(Location.of(path), KIND)
    state: dict[str, Any] = _decoded(store.attributes["state"], store)
    return state


def _encoded(value: Any, writer: StoreWriter) -> Any:
    if isinstance(value, np.ndarray):
        name = f"array{len(writer.arrays)}"
        writer.add(name, np.ascontiguousarray(value))
        return {"array": name}
    if is_dataclass(value):
        parts = {
            field.name: _encoded(getattr(value, field.name), writer) for field in fields(value)
        }
        return {type(value).__name__: parts}
    if isinstance(value, dict):
        return {"dict": [_encoded(list(item), writer) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encoded(item, writer) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, float) and np.isnan(value):
        return {"nan": None}
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: Any, store: Store) -> Any:
    if isinstance(value, list):
        return [_decoded(item, store) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":
        return store.load(content)
    if tag == "nan":
        return float("nan")
    if tag in _CLASSES:
        return _CLASSES[tag](**{name: _decoded(part, store) for name, part in content.items()})
    return (dict if tag == "dict" else tuple)(_decoded(content, store))
