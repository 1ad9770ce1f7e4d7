"""The multilevel stage from end to end, with the checkpoints from which it resumes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, Panel

from ..graph import Graph
from .continuing import continued
from .hierarchy import Hierarchy, connected_hierarchy
from .merging import Pieces, exactly
from .moves import Climber, Grouping
from .network import Network
from .scales import find_scale, grow

#: Some arrays of labels, and the resolution at which they were found.
State = tuple[list[Array], float]


@engine.stage("Moving nodes between clusters")
def find_hierarchy(
    graph: Graph,
    network: Network,
    resolution: float | None,
    seed: int,
    earlier: Panel | None = None,
) -> Hierarchy:
    """Connected communities at a `resolution`, or at the scale that the graph suggests.

    They stay near the `earlier` labels where that costs little.
    """

    def first_level(climber: Climber) -> State:
        return [climber.move(network).labels], climber.resolution

    def all_levels(climber: Climber) -> State:
        first = Grouping.of_numbered(state[0])
        if resolution is not None:
            return [first.labels, grow(network, first, climber).labels], resolution
        found, chosen = find_scale(network, first, climber)
        return [first.labels, found.labels], chosen

    with _progress(graph, {"resolution": resolution}, seed) as progress:
        scale = resolution or 1.0
        if progress.recorder.stage != "grown":
            state, _ = progress.step("first", first_level, scale)
        (first, labels), scale = progress.step("grown", all_levels, scale)
        if earlier is not None:
            climber = progress.climber("continue", scale)
            labels = continued(network, engine.load(earlier), labels, climber)
        return connected_hierarchy(network, labels, first, progress.climber("connect", scale))


@engine.stage("Moving nodes between clusters")
def find_exactly(graph: Graph, network: Network, pieces: Pieces, k: int) -> tuple[Array, float]:
    """See `exactly`. Nodes are visited in one fixed order, so that any seed gives these labels."""

    def merged(climber: Climber) -> State:
        labels, resolution = exactly(network, pieces, k, climber)
        return [labels], resolution

    with _progress(graph, {"n_clusters": int(k)}, 0) as progress:
        (labels,), resolution = progress.step("merged", merged, 1.0)
    return labels, resolution


@dataclass(frozen=True)
class _SavedSteps:
    """Each step has random numbers of its own, so a resumed run ends as an unbroken one does."""

    recorder: engine.Recorder

    def climber(self, name: str, resolution: float) -> Climber:
        return Climber(np.random.default_rng([self.recorder.seed, *name.encode()]), resolution)

    def step(self, name: str, compute: Callable[[Climber], State], resolution: float) -> State:
        if (saved := self.recorder.restore(name)) is not None:
            return [engine.load(panel) for panel in saved.panels], float(saved.matrix[0])
        arrays, found = compute(self.climber(name, resolution))
        self.recorder.save(name, [MemoryArray(array) for array in arrays], np.array([found]))
        return arrays, found


@contextmanager
def _progress(graph: Graph, options: dict[str, float | None], seed: int) -> Iterator[_SavedSteps]:
    identity = {"shape": graph.A.shape, "kind": graph.kind} | options
    with engine.checkpoint("communities", identity) as checkpoint:
        yield _SavedSteps(engine.Recorder(checkpoint, graph.A, seed))
