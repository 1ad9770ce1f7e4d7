"""Saving a solver's state after each pass, and picking it up again."""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import gaussian
from streamsvd.panels.sweeps import materialise, sweep_ranges
from streamsvd.runtime.checkpoint import Checkpoint
from streamsvd.runtime.memory import Array
from streamsvd.storage.arrays import MemoryArray, Panel
from streamsvd.storage.group import Store, write_store


class Saved(NamedTuple):
    facts: dict[str, Any]
    panels: list[Panel]
    matrix: Array


class Recorder:
    """A solver's view of its checkpoint. Without one, it does nothing.

    Panels never change, so each is written once, however many passes keep it.
    """

    def __init__(self, checkpoint: Checkpoint | None, A: Operator, seed: int) -> None:
        self._checkpoint, self.seed = checkpoint, seed
        self._names: dict[int, tuple[Panel, str]] = {}
        if checkpoint is not None:
            self._data = _fingerprint(A)
            if checkpoint.state.get("data", self._data) != self._data:
                checkpoint.refuse("the data")
            self.seed = checkpoint.state.get("seed", seed)

    @property
    def stage(self) -> str | None:
        """The name under which the last state was saved."""
        return None if self._checkpoint is None else self._checkpoint.state.get("stage")

    def restore(self, stage: str) -> Saved | None:
        if self._checkpoint is None or self.stage != stage:
            return None
        folder, state = self._checkpoint.location, self._checkpoint.state
        *names, matrix = state["stores"]
        panels = [materialise("resume", Store(folder / name)["panel"]) for name in names]
        self._names = {id(panel): (panel, name) for panel, name in zip(panels, names, strict=True)}
        return Saved(state["facts"], panels, Store(folder / matrix).load("panel").copy())

    def save(self, stage: str, panels: Sequence[Panel], matrix: Array, **facts: Any) -> None:
        if self._checkpoint is None:
            return
        folder = self._checkpoint.location
        kept = {}
        for panel in (*panels, MemoryArray(matrix)):
            if id(panel) not in self._names:
                self._names[id(panel)] = panel, f"panel-{uuid.uuid4().hex[:12]}"
                with write_store(folder / self._names[id(panel)][1], "panel") as writer:
                    writer.add("panel", panel)
            kept[id(panel)] = self._names[id(panel)]
        self._names, stores = kept, [name for _, name in kept.values()]
        self._checkpoint.save(
            {
                "data": self._data,
                "seed": self.seed,
                "stage": stage,
                "stores": stores,
                "facts": facts,
            }
        )
        for name in folder.names():
            if name.startswith("panel-") and name not in stores:
                (folder / name).remove()


def _fingerprint(A: Operator) -> int:
    """A checksum of one product, which any operator can give, and which any entry changes."""
    product = A.apply(gaussian(A.shape[1], 2, A.dtype, seed=0))

    def on_rows(start: int, stop: int) -> list[int]:
        rows = np.ascontiguousarray(product.read(start, stop))
        return [google_crc32c.value(rows.reshape(-1).view(np.uint8))]

    sums = sweep_ranges("fingerprint", on_rows, A.shape[0], 1 << 16).total
    return int(google_crc32c.value(np.array(sums, np.uint32).tobytes()))
