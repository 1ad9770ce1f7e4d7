"""Orthogonalisation by repeated Cholesky QR, which needs only sweeps and small matrices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamsvd.checks import require_finite
from streamsvd.kernels.dense import cross_products, set_product
from streamsvd.kernels.spans import Array
from streamsvd.panels.algebra import cross, gaussian
from streamsvd.panels.sweeps import Output, lazy, sweep
from streamsvd.storage.arrays import Panel

# One round loses orthogonality of about eps over the least eigenvalue of the scaled Gram matrix,
# and that must stay within what the solvers' residuals allow for rounding.
_WELL_CONDITIONED = 0.2
_MOST_ROUNDS = 20


class Extension(NamedTuple):
    """``Y = [basis...] @ overlap + block @ triangle``, with `block` orthonormal."""

    block: Panel
    overlap: Array
    triangle: Array


def orthonormalise(Y: Panel, seed: int = 0) -> tuple[Panel, Array]:
    """The thin QR factors of `Y`. Where `Y` lacks rank, Q is completed at random."""
    block, _, triangle = extend([], Y, seed)
    return block, triangle


def extend(
    basis: Sequence[Panel], Y: Panel, seed: int, near: int = 0, known: Array | None = None
) -> Extension:
    """Orthonormalise `Y` against the orthonormal `basis` and within itself.

    `Y` is known to be all but orthogonal to the first `near` panels, so the first of the (at
    least two) projections skips them. If its overlap with the rest but the last is roughly `known`,
    only the last is read to find that projection. There must be room for the new columns.
    """
    width, limits = Y.shape[1], np.finfo(Y.dtype)
    overlap = np.zeros((sum(panel.shape[1] for panel in basis), width))
    triangle = np.eye(width)
    if basis:
        if known is None:
            projection = cross(basis[near:], Y)
        else:
            projection = np.concatenate([known, cross(basis[-1:], Y)])
        require_finite(projection)
        overlap[len(overlap) - len(projection) :] = projection
        Y, measured = _subtract(basis, Y, near, projection)
    else:
        measured = cross([Y], Y)
    require_finite(measured)
    sizes = np.sqrt((overlap**2).sum(axis=0) + measured[-width:].diagonal())
    sizes[sizes == 0] = 1

    for attempt in range(_MOST_ROUNDS):
        projection, gram = measured[:-width], measured[-width:]
        norms = np.sqrt(gram.diagonal())
        # A column that no longer contributes to Y may be stuck in the span of the others.
        share = norms * (np.abs(triangle) / sizes).max(axis=1)
        negligible = limits.eps ** (1.5 if attempt < _MOST_ROUNDS // 4 else 1)
        spent = (norms < 1e4 * limits.tiny) | ((share < negligible) & triangle.any(axis=1))
        if spent.any():
            triangle[spent] = 0
            Y = _with_random_columns(Y, spent, seed + attempt + 1)
            measured = cross([*basis, Y], Y)
            continue
        scaled = (gram - projection.T @ projection) / (norms[:, None] * norms)
        factor, done = _cholesky(scaled, limits.eps)
        overlap += projection @ triangle
        triangle = (factor * norms) @ triangle
        inverse = np.linalg.inv(factor) / norms[:, None]
        Y, measured = _transform(basis, Y, projection, inverse, measure=not done)
        if done:
            return Extension(Y, overlap, triangle)
    raise np.linalg.LinAlgError("A panel could not be orthogonalised.")


def _cholesky(gram: Array, eps: float) -> tuple[Array, bool]:
    """The upper factor, and whether `gram` is well conditioned. If it is not, it is shifted."""
    unit = np.eye(len(gram))
    try:  # the second factor exists only if it is, and costs less than the eigenvalues
        return np.linalg.cholesky([gram, gram - _WELL_CONDITIONED * unit])[0].T, True
    except np.linalg.LinAlgError:
        shift = max(-2 * np.linalg.eigvalsh(gram)[0], 0) + 4 * len(gram) * eps
        return np.linalg.cholesky(gram + shift * unit).T, False


def _subtract(
    basis: Sequence[Panel], Y: Panel, near: int, projection: Array
) -> tuple[Panel, Array]:
    """``Z = Y - [basis[near:]...] projection``, and ``[basis..., Z]' Z``."""
    weights = -projection

    def on_block(rows: Array, *blocks: Array) -> Array:
        set_product(blocks[-1], blocks[near:-1], weights, onto=rows)
        return cross_products(blocks, blocks[-1])

    return _rewritten(on_block, Y, basis)


def _transform(
    basis: Sequence[Panel], Y: Panel, projection: Array, factor: Array, measure: bool
) -> tuple[Panel, Array]:
    """``Z = (Y - [basis...] projection) factor`` and, if asked, ``[basis..., Z]' Z``."""
    weights = np.concatenate([factor, -projection @ factor])

    def on_block(*blocks: Array) -> Array | None:
        *inputs, out = blocks
        set_product(out, inputs, weights)
        return cross_products(blocks[1:], out) if measure else None

    return _rewritten(on_block, Y, basis)


def _rewritten(
    on_block: Callable[..., Array | None], Y: Panel, basis: Sequence[Panel]
) -> tuple[Panel, Array]:
    swept = sweep(
        "orthogonalise", on_block, [Y, *basis], [Output(Y.shape[1], Y.dtype)], spread=True
    )
    return swept.panels[0], swept.total


def _with_random_columns(Y: Panel, columns: Array, seed: int) -> Panel:
    noise = gaussian(Y.shape[0], Y.shape[1], Y.dtype, seed)

    def refill(rows: Array, random: Array) -> Array:
        return np.where(columns, random, rows)

    return lazy(refill, Y, noise)
