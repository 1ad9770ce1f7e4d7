"""Axes for the plots, which need the ``plot`` extra."""

from typing import Any


def axes_or_new(ax: Any = None, **options: Any) -> Any:
    """`ax`, or the axes of a new figure made by ``pyplot.subplots(**options)``."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("Plots need matplotlib: install streamsvd's 'plot' extra.") from None
    return pyplot.subplots(layout="constrained", **options)[1]


def literal(text: Any) -> str:
    """A user's text for a label, in which dollar signs do not start mathematics."""
    return str(text).replace("$", r"\$")
