"""The keys under which the fits of `PCA` and `TruncatedSVD` are saved."""

from collections.abc import Mapping
from typing import NamedTuple

from streamsvd.engine import Form, RecordFormat

from .clipping import Bounds
from .conditional import FullCovariance, Normal
from .features import Scaling
from .scores import Latent


class SavedAttributes(NamedTuple):
    """For each key, the attribute that it holds: in the record's state, or as a panel of ids."""

    state: Mapping[str, str]
    ids: Mapping[str, str]


_SHARED = {
    "means": "_means",
    "scales": "_scales",
    "explained_variance": "explained_variance_",
    "explained_variance_ratio": "explained_variance_ratio_",
    "singular_values": "singular_values_",
    "n_passes": "n_passes_",
    "converged": "converged_",
}

SVD_FORMAT = RecordFormat("truncated-svd")
SVD_ATTRIBUTES = SavedAttributes(_SHARED, {"feature_names": "feature_names_in_"})

PCA_FORMAT = RecordFormat(
    "pca",
    [
        Form("Scaling", Scaling, ("means", "scales", "spreads")),
        Form("Bounds", Bounds, ("low", "high")),
        Form("Normal", Normal, ("mean", "covariance")),
        Form("FullCovariance", FullCovariance, ("normal", "used", "scaling")),
        Form("Latent", Latent, ("vectors", "variances", "noise", "scaling")),
    ],
)
PCA_ATTRIBUTES = SavedAttributes(
    _SHARED
    | {
        "scaling": "_scaling",
        "variances": "_variances",
        "noise_variance": "noise_variance_",
        "gap_model": "_own_gap_model",
        "bounds": "_bounds",
        "eigenvalues": "eigenvalues_",
        "n_samples": "n_samples_",
        "n_observed": "n_observed_",
    },
    {
        "feature_names": "feature_names_in_",
        "unobserved_samples": "unobserved_samples_",
        "unobserved_features": "unobserved_features_",
        "unobserved_pairs": "unobserved_pairs_",
    },
)
