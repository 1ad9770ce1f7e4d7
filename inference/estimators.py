"""The base of estimators whose fitted state is panels."""

from sklearn.base import BaseEstimator

from streamsvd.engine import Panel, SelfContained


class PanelEstimator(SelfContained, BaseEstimator):  # type: ignore[misc]
    _panels: dict[str, Panel]
