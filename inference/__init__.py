"""Statistical inference on graphs and matrices: communities, embeddings, completion and PCA."""

from typing import TYPE_CHECKING

from streamsvd.exports import lazy_exports

if TYPE_CHECKING:
    from .completion import MatrixCompletion as MatrixCompletion
    from .completion import Validation as Validation
    from .graphs.clustering.estimator import SpectralClustering as SpectralClustering
    from .graphs.components import connected_components as connected_components
    from .graphs.components import largest_component as largest_component
    from .graphs.embedding.estimator import SpectralEmbedding as SpectralEmbedding
    from .graphs.plots import plot_convergence as plot_convergence
    from .graphs.plots import plot_spectrum as plot_spectrum
    from .graphs.power import PowerAdvice as PowerAdvice
    from .graphs.power import advise_power as advise_power
    from .pca import PCA as PCA
    from .pca import TruncatedSVD as TruncatedSVD
    from .ranking import Recall as Recall
    from .ranking import Recommender as Recommender

# The estimators import scikit-learn, which the commands do without.
__getattr__, __dir__ = lazy_exports(__name__)
__all__ = __dir__()
