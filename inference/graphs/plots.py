"""Plots of solves and of block matrices."""

from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, EighResult, InputError, SVDResult


def plot_spectrum(source: Any, ax: Any = None) -> Any:
    """Leading values against the noise edge. Returns the axes.

    `source` is a result of `svd` or `eigh`, which has an edge if its k was ``"auto"``, or a
    matrix, whose first 20 values are then found roughly.
    """
    if isinstance(source, SVDResult | EighResult):
        k, details = source.k, source.details
        following = [] if source.next_value is None else [source.next_value]
        spectrum = np.array(details.get("spectrum", [*source.values, *following]))
        edges = details.get("noise_edges")
    else:
        with engine.job("spectrum"):
            A = engine.as_operator(source)
            solve: Any = engine.eigh if A.is_symmetric() else engine.svd
            count = min(engine.CANDIDATES, *A.shape)
            source = engine.survey_spectrum(lambda k, tol: solve(A, k, tol=tol, rng=0), count)
            k, spectrum, edges = engine.choose_rank(A, source)
    ax, places = engine.axes_or_new(ax), np.arange(1, len(spectrum) + 1)
    for name, colour, part in (("kept", "C0", places <= k), ("left out", "0.6", places > k)):
        for sign, marker, negative in (("", "o", False), (", negative", "v", True)):
            if (shown := part & ((spectrum < 0) == negative)).any():
                ax.plot(places[shown], abs(spectrum[shown]), marker, c=colour, label=name + sign)
    if edges is not None:
        ax.plot(places[:-1], edges, "--", c="C3", label="noise edge")
    name = "singular value" if isinstance(source, SVDResult) else "|eigenvalue|"
    ax.set(xlabel="rank", ylabel=name, ylim=(0, None))
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def plot_convergence(result: SVDResult | EighResult, ax: Any = None) -> Any:
    """The worst relative residual of a result of `svd` or `eigh`, by pass. Returns the axes."""
    if not result.history:
        raise InputError("This solve measured no residuals, as svd with a fixed power does not.")
    ax = engine.axes_or_new(ax)
    ax.semilogy(*np.transpose(result.history), "o-", markersize=4)
    ax.set(xlabel="passes over the data", ylabel="worst relative residual")
    ax.locator_params(axis="x", integer=True)
    return ax


def plot_blocks(blocks: Array, ax: Any = None) -> Any:
    ax = engine.axes_or_new(ax)
    from matplotlib.colors import LogNorm

    expected = np.outer(np.abs(blocks).sum(1), np.abs(blocks).sum(0)) / np.abs(blocks).sum()
    ratios = blocks / np.where(expected > 0, expected, 1)
    reach = max(ratios.max(), 2)
    image = ax.imshow(np.maximum(ratios, 1 / reach), cmap="RdBu_r", norm=LogNorm(1 / reach, reach))
    bar = ax.figure.colorbar(image, ax=ax, extend="min", label="weight / expected from degrees")
    bar.set_ticks([1 / reach, 1, reach], labels=[f"{1 / reach:.2g}", "1", f"{reach:.3g}"])
    bar.minorticks_off()
    ax.set(xlabel="to cluster", ylabel="from cluster")
    ax.locator_params(integer=True)
    return ax
