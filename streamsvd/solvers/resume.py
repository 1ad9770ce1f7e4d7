"""Saving a solver's state after each pass, and picking it up again."""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import cross, gaussian
from streamsvd.panels.sweeps import materialise
from streamsvd.runtime.checkpoint import Checkpoint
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
            # Another plan sums in another order, so the sketches agree only to rounding.
            rounding = max(10 * float(np.finfo(A.dtype).eps), 1e-11) * np.abs(self._data).max()
            if (
                np.abs(np.subtract(checkpoint.state.get("data", self._data), self._data)).max()
                > rounding
            ):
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


def _fingerprint(A: Operator) -> list[float]:
    """A small two-sided sketch, which any operator can give, and which any entry changes."""
    left, right = (gaussian(size, 4, np.float64, seed) for seed, size in enumerate(A.shape))
    sketch: list[float] = cross([left], A.apply(right)).ravel().tolist()
    return sketch
