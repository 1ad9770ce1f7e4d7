"""A fit's finished steps, kept in its checkpoint, so that running it again skips them."""

import io
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from streamsvd.errors import StoreError
from streamsvd.panels.algebra import draw_seed
from streamsvd.panels.sweeps import materialise
from streamsvd.runtime.checkpoint import Checkpoint, checkpoint
from streamsvd.runtime.scheduler import job
from streamsvd.runtime.settings import setting
from streamsvd.storage.arrays import MemoryArray, Panel, is_panel
from streamsvd.storage.group import Store, write_store

State = TypeVar("State")

_ESTIMATORS = ("streamsvd.inference.", "streamsvd.causal.")
_DATA = {
    "numpy": ("dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"),
    "pyarrow": ("_restore_array", "type_for_alias", "py_buffer"),
    "collections": ("Counter",),
    "builtins": ("bytearray", "frozenset", "range", "set", "slice"),
}


class Journal:
    """The finished steps of a fit, which a checkpoint keeps so that the fit can resume.

    Steps are known by their order, so a fit must take them in an order that its seed fixes.

    Their results are made of panels, arrays, plain values and the estimators' own classes. One
    step must not take another. Without a checkpoint, steps are simply computed.
    """

    def __init__(self, seed: int = 0, saved: Checkpoint | None = None) -> None:
        self._saved, self._taken = saved, 0
        self.seed: int = seed if saved is None else saved.state.get("seed", seed)

    @classmethod
    def of(cls, kind: str, identity: Callable[[], Mapping[str, Any]], rng: Any) -> "Journal":
        """One that lasts until the running job has succeeded, and so covers its later stages.

        `identity` gives the data and the settings as JSON, if a checkpoint needs them.
        """
        if setting("checkpoint") is None:
            return cls(draw_seed(rng))
        given = {"the seed": int(rng) if isinstance(rng, int | np.integer) else None}
        with job(kind) as running:
            saved = running.exits.enter_context(checkpoint(kind, {**identity(), **given}))
            running.exits.callback((opened := cls(draw_seed(rng), saved))._close)
        return opened

    def step(self, label: str, compute: Callable[[], State]) -> State:
        """What `compute` gives, or what it gave before."""
        found: list[State] = self.repeat(label, list, lambda _: [compute()], bool)
        return found[0]

    def repeat(
        self,
        label: str,
        start: Callable[[], State],
        advance: Callable[[State], State],
        is_done: Callable[[State], bool],
    ) -> State:
        """A step that advances from its `start` until it is done. The latest state is kept."""
        number, self._taken = self._taken, self._taken + 1
        steps = [] if self._saved is None else self._saved.state.get("steps", [])
        with _without_inner_checkpoints():
            is_saved = number < len(steps) and steps[number][0] == label
            state = self._read(steps[number][1]) if is_saved else start()
            while not is_done(state):
                self._write(number, label, state := advance(state))
        return state

    def copies(self, size: int) -> int:
        """The further memory that it takes to save or to read a step of `size` bytes."""
        return 0 if self._saved is None else 2 * size

    def _close(self) -> None:
        self._saved = None

    def _read(self, name: str) -> Any:
        assert self._saved is not None
        store = Store(self._saved.location / name, "step")
        return _StepReader(store).load()

    def _write(self, number: int, label: str, state: object) -> None:
        if self._saved is None:
            return
        folder, name = self._saved.location, f"step-{uuid.uuid4().hex[:12]}"
        stream = io.BytesIO()
        (pickler := _StepWriter(stream)).dump(state)
        with write_store(folder / name, "step") as writer:
            writer.add("state", MemoryArray(np.frombuffer(stream.getbuffer(), np.uint8)))
            for at, panel in enumerate(pickler.panels):
                writer.add(f"panel{at}", panel)
        # Later steps followed from the one that this replaces. One that took no work has no label.
        earlier = self._saved.state.get("steps", [])[:number]
        steps = [*earlier, *[[None, None]] * (number - len(earlier)), [label, name]]
        self._saved.save({"seed": self.seed, "steps": steps})
        for stale in set(folder.names()) - {kept for _, kept in steps}:
            if stale.startswith("step-"):
                (folder / stale).remove()


@contextmanager
def _without_inner_checkpoints() -> Iterator[None]:
    """They are numbered as they come, so skipping a step would give a solve another's."""
    with job("step") as running:
        before, running.in_step = running.in_step, True
        try:
            yield
        finally:
            running.in_step = before


class _StepWriter(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=4)
        self.panels: list[Panel] = []

    def persistent_id(self, value: object) -> int | None:
        if not is_panel(value):
            return None
        self.panels.append(value)
        return len(self.panels) - 1


class _StepReader(pickle.Unpickler):
    """Builds nothing but data, whatever the store holds."""

    def __init__(self, store: Store) -> None:
        super().__init__(io.BytesIO(store.load("state").tobytes()))
        self.store = store

    def persistent_load(self, number: int) -> Panel:
        return materialise("resume", self.store[f"panel{number}"])

    def find_class(self, module: str, name: str) -> Any:
        if name in _DATA.get(module.partition(".")[0], ()):
            return super().find_class(module, name)
        found = getattr(sys.modules.get(module), name, None)
        is_class = isinstance(found, type) and found.__module__ == module
        is_record = module.startswith("streamsvd.") and hasattr(found, "_fields")
        if is_class and (is_record or module.startswith(_ESTIMATORS)):
            return found
        raise StoreError(
            f"{self.store.location} holds {module}.{name}, which is no part of a fit. Delete the "
            "checkpoint."
        )
