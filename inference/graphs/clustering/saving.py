"""A clustering as a record, described in docs/store-format.md."""

from dataclasses import replace
from typing import Any

import numpy as np

from streamsvd.engine import EighResult, Record, RecordFormat, SVDResult

from ..multilevel.network import Band, Network
from .cluster_graph import ClusterGraph
from .results import Communities, Level
from .tables import ClusterTables

FORMAT = RecordFormat("clustering")
_IDS = ("row_ids", "col_ids")
_WEIGHTS = ("sent", "received", "inside", "total")
_DIAGNOSTICS = ("values", "residuals", "n_passes", "converged", "history", "next_value", "details")


def record_of(tables: ClusterTables, facts: dict[str, Any]) -> Record:
    found, links = tables.found, tables.found.clusters.links
    panels = {"labels": found.numbered_labels, "degrees": tables.degrees}
    panels |= zip(_IDS, tables.ids, strict=False)
    if found.confidence is not None:
        panels["confidence"] = found.confidence
    for name, level in found.levels.items():
        if name.startswith("finer"):
            panels["atoms"] = level.source
    state: dict[str, Any] = {key: getattr(found.clusters, key) for key in _WEIGHTS}
    if isinstance(links, Network):
        panels |= {f"links_{at}": band.packed for at, band in enumerate(links.bands)}
        bands = [(band.first, band.n_rows, band.n_entries) for band in links.bands]
        state["bands"] = bands, links.total, links.unit
    else:
        state["links"] = links
    if (solve := found.solve) is not None:
        state[solve.kind] = {key: getattr(solve, key) for key in _DIAGNOSTICS}
    state |= {
        "sizes": found.sizes,
        "numbers": found.numbers,
        "levels": {name: level.names for name, level in found.levels.items()},
        "resolution": found.resolution,
        "n_refinements": found.n_refinements,
    }
    return Record(facts | {"undirected": tables.undirected}, panels, state)


def tables_of(record: Record) -> ClusterTables:
    panels, state = record.panels, record.state
    labels, numbers, links = panels["labels"], state["numbers"], state.get("links")
    if numbers is not None:
        ranks = np.full(numbers.max() + 2, -1, np.int32)
        ranks[numbers] = np.arange(len(numbers))
        labels = Level(labels, ranks).labels
    if links is None:
        spans, total, unit = state["bands"]
        bands = [
            Band(first, n_rows, n_entries, panels[f"links_{at}"])
            for at, (first, n_rows, n_entries) in enumerate(spans)
        ]
        links = Network(bands, total, unit)
    levels = {
        name: Level(panels["atoms"] if name.startswith("finer") else labels, names)
        for name, names in state["levels"].items()
    }
    found = Communities(
        labels=labels,
        sizes=state["sizes"],
        confidence=panels.get("confidence"),
        levels=levels,
        clusters=ClusterGraph(links=links, **{key: state[key] for key in _WEIGHTS}),
        resolution=state["resolution"],
        n_refinements=state["n_refinements"],
        numbers=numbers,
    )
    for kind in (SVDResult, EighResult):
        if kind.kind in state:
            found = replace(found, solve=kind(panels=(), labels=(), **state[kind.kind]))
    ids = [panels[name] for name in _IDS if name in panels]
    return ClusterTables(found, ids, panels["degrees"], record.facts["undirected"])
