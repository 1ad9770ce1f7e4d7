"""The keys under which an embedding is saved."""

from dataclasses import replace
from typing import Any

from streamsvd.engine import EighResult, Form, Panel, Record, RecordFormat, SVDResult

from .options import EmbeddingOptions
from .positions import Embedding

_SOLVE = ("values", "panels", "labels", "residuals", "n_passes", "converged", "history")
_SOLVE_KEYS = (*_SOLVE, "next_value", "details")
_OPTIONS = ("n_components", "method", "scaled", "plugin", "regularization", "bipartite")
_OPTION_KEYS = (*_OPTIONS, "solver", "tol", "max_passes", "random_state")
FORMAT = RecordFormat(
    "embedding",
    [
        Form("Embedding", Embedding, ("options", "kind", "ids", "points", "solve", "rotation")),
        Form("Options", EmbeddingOptions, _OPTION_KEYS),
        Form("Eigenvalues", EighResult, _SOLVE_KEYS),
        Form("SingularValues", SVDResult, _SOLVE_KEYS),
    ],
)
_SIDES = ("row", "column")


def as_record(
    found: Embedding, covariances: dict[str, Panel], parameters: dict[str, Any], n_passes: int
) -> Record:
    """`parameters` are as the user gave them."""
    panels = dict(covariances)
    for name, ids, points in zip(_SIDES, found.ids, found.points, strict=False):
        panels |= {f"{name}_ids": ids, f"{name}_points": points}
    small = replace(found, options=replace(found.options, solver=None), ids=(), points=())
    return Record({"parameters": parameters, "n_passes": n_passes}, panels, small)


def from_record(record: Record) -> tuple[Embedding, dict[str, Panel]]:
    """The embedding, and the covariances that were saved with it."""
    panels = dict(record.panels)
    names = [name for name in _SIDES if f"{name}_ids" in panels]
    ids = tuple(panels.pop(f"{name}_ids") for name in names)
    points = tuple(panels.pop(f"{name}_points") for name in names)
    return replace(record.state, ids=ids, points=points), panels
