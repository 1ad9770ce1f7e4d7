"""The keys under which a fit is saved. A field that is renamed keeps its key: see `Form`."""

from streamsvd.engine import Form, RecordFormat

from ..splines.bases import Axis, EffectBasis, Sieve
from .support import Extent, Support
from .surface import Effects, FinerFit, Surface

_SURFACE_KEYS = (
    "reference",
    "support",
    "basis",
    "coefficients",
    "covariance",
    "chosen_basis",
    "chosen_coefficients",
    "degrees_of_freedom",
    "influences",
    "exposure",
    "finer",
    "local_freedom",
)
_EFFECTS_KEYS = (
    "outcome",
    "treatment",
    "modifiers",
    "strata",
    "kinds",
    "surfaces",
    "cluster",
    "weights",
)
FORMAT = RecordFormat(
    "r-learner",
    [
        Form("Axis", Axis, ("name", "degree", "knots", "atoms")),
        Form("Sieve", Sieve, ("terms", "reduced")),
        Form("EffectBasis", EffectBasis, ("modifiers", "dose")),
        Form("Extent", Extent, ("bins", "limits", "grid", "typical")),
        Form("Support", Support, ("modifiers", "dose", "counts")),
        Form("FinerFit", FinerFit, ("basis", "coefficients", "covariance")),
        Form("Surface", Surface, _SURFACE_KEYS),
        Form("Effects", Effects, _EFFECTS_KEYS),
    ],
)
#: The estimator's attribute for each key of the state, besides ``parameters`` and ``tuning``.
ATTRIBUTES = {
    "_effects": "_effects",
    "_warnings": "_warnings",
    "n_rows_": "n_rows_",
    "n_rows_dropped_": "n_rows_dropped_",
    "n_passes_": "n_passes_",
}
