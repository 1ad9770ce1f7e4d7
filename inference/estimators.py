"""The base of estimators whose fitted state is panels."""

from sklearn.base import BaseEstimator

from streamsvd.panels.pickling import SelfContained
from streamsvd.storage.arrays import Panel


class PanelEstimator(SelfContained, BaseEstimator):  # type: ignore[misc]
    _panels: dict[str, Panel]
