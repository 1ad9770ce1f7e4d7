"""Records: how results and fitted models lie in a store, under keys that never change."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar

import numpy as np

from streamsvd.errors import StoreError
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.storage.arrays import MemoryArray, Panel, is_panel
from streamsvd.storage.group import Store, StoreWriter, write_store
from streamsvd.storage.ids import read_ids, write_ids

T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """What a saved fit or result consists of.

    Attributes
    ----------
    facts, panels
        JSON and tall arrays (of numbers or text) that any Zarr reader finds under their keys.
    state
        Anything made of numbers, text, NumPy arrays, panels of numbers, lists, tuples, dicts, and
        the dataclasses and named tuples that the format has a `Form` for. It comes back with the
        same types, and in memory.
    """

    facts: Mapping[str, Any] = field(default_factory=dict)
    panels: Mapping[str, Panel] = field(default_factory=dict)
    state: Any = None


@dataclass(frozen=True)
class Form(Generic[T]):
    """The `tag` and `keys` under which a class is saved, whatever Python calls them.

    A key stands for the field of the same name, unless `renamed` gives that key another field.
    """

    tag: str
    cls: type[T]
    keys: Sequence[str]
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def field_names(self) -> dict[str, str]:
        return {key: self.renamed.get(key, key) for key in self.keys}

    def split(self, value: T) -> dict[str, Any]:
        return {key: getattr(value, name) for key, name in self.field_names.items()}

    def build(self, saved: Mapping[str, Any], **others: Any) -> T:
        """A field whose key is newer than the store takes its default."""
        found = {name: saved[key] for key, name in self.field_names.items() if key in saved}
        return self.cls(**found | others)


@dataclass(frozen=True)
class RecordFormat:
    """One kind of record. Reading it constructs no class but those of its `forms`."""

    kind: str
    forms: Sequence[Form[Any]] = ()
    version: int = 1

    def __post_init__(self) -> None:
        for form in self.forms:
            names = getattr(form.cls, "_fields", None) or [item.name for item in fields(form.cls)]
            if set(form.field_names.values()) != set(names):
                raise TypeError(f"The keys of {form.tag} do not match the fields of {form.cls}.")

    @stage("Saving the fit")
    def write(self, location: Location, record: Record, overwrite: bool) -> None:
        with write_store(location, self.kind, overwrite=overwrite) as writer:
            writer.attributes |= json.loads(
                as_json({**record.facts, "model_version": self.version})
            )
            for name, panel in record.panels.items():
                if panel.dtype.kind in "OUT":
                    write_ids(writer, name, panel)
                else:
                    writer.add(name, panel)
            if record.state is not None:
                writer.attributes["state"] = self._encoded(record.state, writer)

    def read(self, location: Location) -> Record:
        """Panels stay in the store, and are read when they are used."""
        store = Store(location, self.kind)
        facts = dict(store.attributes)
        if (version := facts.get("model_version", 1)) > self.version:
            raise StoreError(
                f"{location} holds {self.kind!r} of version {version}, but this streamsvd reads up "
                f"to {self.version}. Upgrade streamsvd."
            )
        panels = {}
        for name in store:
            group = name.rpartition("/")[0]
            key = group if f"{group}/text" in store else name
            panels[key] = read_ids(store, key, 0)
        state = self._decoded(facts.pop("state", None), panels)
        return Record(facts, panels, state)

    def _encoded(self, value: Any, writer: StoreWriter) -> Any:
        """JSON in which every object has one key, which says what its value stands for."""
        name = f"array{len(writer.arrays)}"
        if isinstance(value, np.ndarray):
            writer.add(name, np.ascontiguousarray(value))
            return {"array": name}
        if is_panel(value):
            writer.add(name, value)
            return {"panel": name}
        for form in self.forms:
            if type(value) is form.cls:
                parts = form.split(value)
                return {form.tag: {key: self._encoded(parts[key], writer) for key in parts}}
        if isinstance(value, dict):
            return {"dict": [self._encoded(list(item), writer) for item in value.items()]}
        if isinstance(value, list | tuple):
            items = [self._encoded(item, writer) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        plain = value.item() if isinstance(value, np.generic) else value
        return {"nan": None} if isinstance(plain, float) and np.isnan(plain) else plain

    def _decoded(self, value: Any, panels: dict[str, Panel]) -> Any:
        """The arrays that `value` names are taken out of `panels`."""
        if isinstance(value, list):
            return [self._decoded(item, panels) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag in ("array", "panel"):
            stored = panels.pop(content)
            array = stored.read(0, stored.shape[0])
            return array if tag == "array" else MemoryArray(array)
        if tag == "nan":
            return float("nan")
        if tag in ("dict", "tuple"):
            return (dict if tag == "dict" else tuple)(self._decoded(content, panels))
        for form in self.forms:
            if form.tag == tag:
                return form.build({key: self._decoded(content[key], panels) for key in content})
        raise StoreError(f"The store holds {tag!r}, which is no part of {self.kind!r}.")


def as_json(facts: Mapping[str, Any]) -> str:
    """NumPy's arrays and numbers are written as lists and plain numbers."""
    return json.dumps(facts, default=lambda value: value.tolist())
