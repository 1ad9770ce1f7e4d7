"""The choices that make an embedding, checked before any work."""

import math
from dataclasses import dataclass
from typing import Any

from streamsvd import engine
from streamsvd.engine import InputError, Solver

from ..graph import require_regularization

METHODS = ("adjacency", "regularized", "diffusion")
PLUGINS = ("auto", "refits", "pooled", "general", "graph")
# The usual width of node embeddings. Time and memory grow with it.
_MOST_FEATURES = 128


@dataclass(frozen=True)
class EmbeddingOptions:
    """See `SpectralEmbedding`."""

    n_components: Any = None
    method: str = "adjacency"
    scaled: bool = False
    plugin: str = "auto"
    regularization: float = 1.0
    bipartite: bool | None = None
    solver: Solver | None = None
    tol: float = 1e-4
    max_passes: int | None = None
    random_state: Any = None

    def __post_init__(self) -> None:
        engine.require_choice("method", self.method, METHODS)
        engine.require_choice("plugin", self.plugin, PLUGINS)
        require_regularization(self.regularization)
        if self.method == "diffusion":
            self._require_no_solve()
        if self.n_components not in (None, "auto", "elbow"):
            engine.require_count("n_components, unless 'auto' or 'elbow',", self.n_components, 1)

    def dimensions(self, shape: tuple[int, int]) -> Any:
        """`n_components` or its default, refused if it is too many for a matrix of this shape."""
        wanted = self.n_components or self.default_dimensions(shape)
        if not isinstance(wanted, str) and wanted > min(shape):
            raise InputError(
                f"n_components={wanted} is too many for a graph of {shape[0]} x {shape[1]} node(s)."
            )
        return wanted

    def default_dimensions(self, shape: tuple[int, int]) -> int:
        if self.method != "diffusion":
            return 2
        return min(1 << round(math.log2(max(*shape, 1)) / 2), _MOST_FEATURES, *shape)

    def _require_no_solve(self) -> None:
        if self.n_components in ("auto", "elbow"):
            raise InputError(
                f"n_components={self.n_components!r} counts eigenvalues, which method='diffusion' "
                "does not solve for. Give a number, or leave it out."
            )
        for name in "scaled", "solver", "max_passes":
            if getattr(self, name):
                raise InputError(f"{name} does not apply to method='diffusion'. Leave it out.")


def require_ellipses(method: str, plugin: str) -> None:
    engine.require_choice("plugin", plugin, PLUGINS)
    if method == "diffusion":
        raise InputError(
            "Diffusion features have no covariances. Use method='adjacency' or 'regularized'."
        )
    if method == "regularized" and plugin not in ("auto", "refits"):
        raise InputError(
            f"plugin={plugin!r} is a formula for the adjacency matrix, not for a Laplacian. Use "
            "plugin='refits'."
        )
