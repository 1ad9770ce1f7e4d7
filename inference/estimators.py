"""The base of estimators whose fitted state is panels."""

from typing import Any

from sklearn.base import BaseEstimator

from streamsvd.panels.arrays import as_panel, load
from streamsvd.storage.arrays import MemoryArray, Panel


class PanelEstimator(BaseEstimator):  # type: ignore[misc]
    _panels: dict[str, Panel]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle must outlive the scratch files behind panels and Dask arrays."""
        state = dict(super().__getstate__())
        for name, value in state.items():
            if hasattr(value, "dask"):
                state[name] = load(as_panel(value))
        if "_panels" in state:
            state["_panels"] = {name: MemoryArray(load(p)) for name, p in self._panels.items()}
        return state
