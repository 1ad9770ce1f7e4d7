"""Statistical inference on graphs and matrices: communities, embeddings, completion and PCA."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .completion import MatrixCompletion as MatrixCompletion
    from .graphs.clustering.estimator import SpectralClustering as SpectralClustering
    from .graphs.components import connected_components as connected_components
    from .graphs.components import largest_component as largest_component
    from .graphs.embedding.estimator import SpectralEmbedding as SpectralEmbedding
    from .graphs.plots import plot_convergence as plot_convergence
    from .graphs.plots import plot_spectrum as plot_spectrum
    from .graphs.power import advise_power as advise_power
    from .pca import PCA as PCA

# Loaded on first use: the estimators import scikit-learn, which the commands do without.
_HOMES = {
    "MatrixCompletion": "completion",
    "PCA": "pca",
    "SpectralClustering": "graphs.clustering.estimator",
    "SpectralEmbedding": "graphs.embedding.estimator",
    "advise_power": "graphs.power",
    "connected_components": "graphs.components",
    "largest_component": "graphs.components",
    "plot_convergence": "graphs.plots",
    "plot_spectrum": "graphs.plots",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
