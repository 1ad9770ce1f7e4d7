"""The keys under which a fit is saved. A field that is renamed keeps its key: see `Form`."""

import os
from typing import Any

from streamsvd.runtime.location import Location
from streamsvd.storage.records import Form, Record, RecordFormat

from ..splines.bases import Axis, EffectBasis, Sieve
from .support import Extent, Support
from .surface import Effects, Surface

_SURFACE_KEYS = (
    "reference",
    "support",
    "basis",
    "coefficients",
    "covariance",
    "chosen_basis",
    "chosen_coefficients",
)
FORMAT = RecordFormat(
    "r-learner",
    [
        Form("Axis", Axis, ("name", "degree", "knots", "atoms")),
        Form("Sieve", Sieve, ("terms", "reduced")),
        Form("EffectBasis", EffectBasis, ("modifiers", "dose")),
        Form("Extent", Extent, ("bins", "limits", "grid", "typical")),
        Form("Support", Support, ("modifiers", "dose", "counts")),
        Form("Surface", Surface, _SURFACE_KEYS),
        Form(
            "Effects", Effects, ("outcome", "treatment", "modifiers", "strata", "kinds", "surfaces")
        ),
    ],
)


def save(path: str | os.PathLike[str], state: dict[str, Any], overwrite: bool) -> None:
    FORMAT.write(Location.of(path), Record(state=state), overwrite)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    return dict(FORMAT.read(Location.of(path)).state)
