"""Statistical inference on graphs and matrices: communities, embeddings, completion and PCA."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .clustering import SpectralClustering as SpectralClustering
    from .completion import MatrixCompletion as MatrixCompletion
    from .components import connected_components as connected_components
    from .components import largest_component as largest_component
    from .embedding import SpectralEmbedding as SpectralEmbedding
    from .graph_plots import plot_convergence as plot_convergence
    from .graph_plots import plot_spectrum as plot_spectrum
    from .pca import PCA as PCA
    from .power import advise_power as advise_power

# Loaded on first use: the estimators import scikit-learn, which the commands do without.
_HOMES = {
    "MatrixCompletion": "completion",
    "PCA": "pca",
    "SpectralClustering": "clustering",
    "SpectralEmbedding": "embedding",
    "advise_power": "power",
    "connected_components": "components",
    "largest_component": "components",
    "plot_convergence": "graph_plots",
    "plot_spectrum": "graph_plots",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
