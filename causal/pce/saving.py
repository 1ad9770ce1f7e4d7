"""The keys under which a fit is saved. A field that is renamed keeps its key: see `Form`."""

from dataclasses import replace
from typing import Any

import pandas as pd

from streamsvd.engine import Form, RecordFormat

from .copulas import FAMILIES
from .fit import PrincipalEffects

_TABLES = ("effects", "diagnostics", "overlap", "models")
_KEYS = (
    "outcome",
    "treatment",
    "intermediate",
    "copulas",
    "estimand",
    "level",
    "n_bootstrap",
    "bandwidth",
    "nuisance_shift",
    "correlations",
    "degrees_of_freedom",
    "cluster",
    *_TABLES,
)
FORMAT = RecordFormat(
    "local-pce",
    [
        Form("PrincipalEffects", PrincipalEffects, _KEYS),
        *(Form(family, copula, ("parameter",)) for family, copula in FAMILIES.items()),
    ],
)


def packed(fit: PrincipalEffects) -> PrincipalEffects:
    """With each table as a dict of lists, and None for infinite degrees of freedom, as in JSON."""
    plain: dict[str, Any] = {name: getattr(fit, name).to_dict("list") for name in _TABLES}
    if fit.degrees_of_freedom == float("inf"):
        plain["degrees_of_freedom"] = None
    return replace(fit, **plain)


def unpacked(saved: PrincipalEffects) -> PrincipalEffects:
    tables = {name: pd.DataFrame(getattr(saved, name)) for name in _TABLES}
    return replace(saved, degrees_of_freedom=saved.degrees_of_freedom or float("inf"), **tables)
