"""The R-loss within fixed effects, and its passes over one stratum's sorted rows.

A level's rows are too few to cross-fit its effect. So the effect's basis is regressed on the
levels and the built-in regression's columns together, on all rows: the loss is that of least
squares with an indicator for every level.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvd.engine import Array, InputError

from ..data.clusters import GROUP_CELLS, Clusters
from ..data.features import block_diagonal
from ..data.fixed_effects import FixedEffects
from ..data.held import HeldFit, tile_height
from ..data.rows import Batch
from ..data.study import Study
from ..splines.bases import EffectBasis
from ..splines.sparse_rows import SparseRows, symmetric
from .clustered import ClusterSums, jackknife_cells
from .passes import Stratum

# A combination of columns with less than this share of its squares left has only rounding errors.
_EXPLAINED = 1e-9
# A jackknife that refits the nuisances costs every row the square of all the columns.
_MOST_REFIT_PRODUCTS = 1e10


class WithinSums(NamedTuple):
    """The design's cross-products less the runs' part, its sums of squares, and the support."""

    products: Array
    squares: Array
    counts: Array


@dataclass(frozen=True)
class WithinModel:
    """A stratum with its sorted `study`. The design's columns are the fine basis of the effect,
    the outcome, and the nuisances'.

    `solved` sets the rest. Of the first two kinds of column, `gram` has the cross-products that
    the nuisances and the levels leave, and `residuals` the coefficients that give those residuals,
    followed by `rank` orthonormal columns that span the nuisances. `left` is the share of the
    basis's squares that remains.
    """

    study: Study
    stratum: Stratum
    effects: FixedEffects
    gram: Array
    residuals: Array
    held: HeldFit
    rank: int
    left: float

    @classmethod
    def solved(cls, study: Study, stratum: Stratum, effects: FixedEffects) -> "WithinModel":
        """One pass, and more for any held levels."""
        sums = study.total("within", partial(_within_sums, stratum, effects))
        if not np.isfinite(sums.products).all():
            raise InputError(f"The outcome overflows{stratum.label}. Rescale it.")
        squares, size = sums.squares, stratum.ladder.fine.size + 1
        held = HeldFit.of(study, effects, partial(_columns, stratum), squares)
        scale = np.sqrt(np.where(squares > 0, squares, 1))
        gram = (sums.products - held.products) / np.outer(scale, scale)
        values, vectors = _significant(gram[size:, size:])
        shared = vectors.T @ gram[size:, :size]
        residuals = np.vstack([np.eye(size), -(vectors / values) @ shared])
        orthonormal = np.pad(vectors / np.sqrt(values), ((size, 0), (0, 0)))
        residuals = np.hstack([residuals * scale[:size], orthonormal]) / scale[:, None]
        lengths, axes = _significant(gram[:size, :size] - (shared.T / values) @ shared)
        gram = (axes * lengths) @ axes.T * np.outer(scale[:size], scale[:size])
        left = float(np.trace(gram[:-1, :-1]) / max(squares[: size - 1].sum(), 1e-300))
        stratum = replace(stratum, support=replace(stratum.support, counts=sums.counts))
        return cls(study, stratum, effects, gram, residuals, held, len(values), left)

    def scores(
        self, basis: EffectBasis, coefficients: Array, clusters: Clusters, jackknife: bool
    ) -> ClusterSums:
        """At these `coefficients` of a basis within the fine one. One pass."""
        squares = (basis.size + self.rank) ** 2
        has_room = jackknife_cells(clusters, [basis.size + self.rank]) <= GROUP_CELLS
        is_quick = self.stratum.count * squares <= _MOST_REFIT_PRODUCTS
        refitted = self.rank if jackknife and has_room and is_quick else 0
        width = basis.size + refitted
        # The columns become the effect's, the refitted nuisances', and then the outcome.
        others = np.roll(np.eye(1 + self.rank, 1 + refitted), -1, axis=1)
        onto = block_diagonal([self.stratum.ladder.fine.refinement(basis).toarray(), others])
        held = self.held.times(residuals := self.residuals @ onto)
        stratum, effects, slots = self.stratum, self.effects, np.arange(width)
        contrast = np.r_[-coefficients.ravel(), np.zeros(refitted), 1]
        height = tile_height(held, width)

        def visit(block: Batch) -> ClusterSums:
            sums = ClusterSums.zeros(clusters, width, jackknife)
            for tile in effects.tiles(block, height, height):
                parts = [_design(stratum, rows).times(residuals) for rows in tile.rows.tiles(9000)]
                values = np.concatenate(parts) if len(parts) > 1 else parts[0]
                tile.subtract_held(held, values)
                tile.demean(values)
                if tile.rows.weights is not None:
                    values *= np.sqrt(tile.rows.weights)[:, None]
                groups, weights = clusters.groups(tile.rows), tile.rows.weights_or_ones
                sums.add(groups, weights, slots, values, values @ contrast)
            return sums

        return self.study.total("scores", visit)


def _design(stratum: Stratum, rows: Batch) -> SparseRows:
    fine, choice = stratum.ladder.fine, stratum.adjustment.choice
    assert choice is not None
    nuisances, modifiers = stratum.adjustment.nuisances, fine.modifiers(rows)
    outcome = SparseRows.of((rows[nuisances.outcome] - nuisances.centre)[None])
    # The modifiers' own functions are nuisances too, or the effect's basis would stand in for them.
    parts = [modifiers.kronecker(fine.dose(rows).without_first()), outcome, modifiers]
    return SparseRows.side_by_side([*parts, choice.design(rows)])


def _columns(stratum: Stratum, rows: Batch, span: slice) -> Array:
    design = _design(stratum, rows)
    return design.times(np.eye(design.size, span.stop - span.start, -span.start))


def _within_sums(stratum: Stratum, effects: FixedEffects, block: Batch) -> WithinSums:
    size = _design(stratum, stratum.probe.take(slice(1))).size
    products, between = np.zeros((2, size, size))
    counts = stratum.support.count(block.take(slice(0)))
    for tile in effects.tiles(block, 8000, max(500_000 // size, 100)):
        rows = tile.rows
        design = _design(stratum, rows)
        sums = np.zeros((len(tile.inverses), size))
        runs = SparseRows(tile.runs.astype(np.uint32)[None], rows.weights_or_ones[None], len(sums))
        runs.add_cross(design, sums)
        sums *= np.sqrt(tile.inverses)[:, None]
        between += sums.T @ sums
        rooted = design if rows.weights is None else design.scaled(np.sqrt(rows.weights))
        rooted.add_cross(rooted, products)
        counts += stratum.support.count(rows)
    return WithinSums(symmetric(products) - between, products.diagonal().copy(), counts)


def _significant(gram: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(gram)
    return values[values > _EXPLAINED], vectors[:, values > _EXPLAINED]
