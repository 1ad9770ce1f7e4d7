"""The `save` and `load` of fitted estimators."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from streamsvd.errors import StoreError
from streamsvd.panels.arrays import load
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import MemoryArray, total_bytes
from streamsvd.storage.group import Store
from streamsvd.storage.placing import require_writable
from streamsvd.storage.records import Record, RecordFormat


class Saveable:
    """An estimator that states its `_FORMAT`, and turns itself into a record and back."""

    _FORMAT: ClassVar[RecordFormat]

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write the fit as a Zarr store, whole or not at all.

        Parameters that are objects, such as a solver or a random generator, are left out.
        """
        location, record = Location.of(path, storage_options), self._as_record()
        record = replace(record, facts={**record.facts, "summary": list(self._summary().items())})
        require_writable(location, overwrite, self._FORMAT.kind)
        with job("write"):
            with suppress(FileNotFoundError, StoreError):  # there is no sound store to replace
                Store(location).copy_out(".+")  # a large fit that was loaded still reads from it
            self._FORMAT.write(location, record, overwrite)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
    ) -> Self:
        """Read what `save` wrote. Arrays too large for memory stay in the store."""
        return cls._from_record(_loaded(cls._FORMAT.read(Location.of(path, storage_options))))

    def _summary(self) -> dict[str, str]:
        """A few lines about the fit. They are saved, so that ``info`` need not load it."""
        return {}

    def _as_record(self) -> Record:
        raise NotImplementedError

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        raise NotImplementedError


def _loaded(record: Record) -> Record:
    """`record` with its arrays read now if there is room, the smallest first."""
    panels = dict(record.panels)
    with job("load") as running:
        for name in sorted(panels, key=lambda name: total_bytes(panels[name])):
            if running.plan.holds_panel(total_bytes(panels[name])):
                panels[name] = MemoryArray(load(panels[name]))
    return Record(record.facts, panels, record.state)


def plain_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an estimator's parameters that are numbers, text or None, which can be saved."""
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in parameters.items()
        if value is None or isinstance(value, str | int | float | np.number | np.bool_)
    }
