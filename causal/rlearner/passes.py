"""The R-learner's long passes. Each visitor adds up one stratum's rows of one block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

from ..data.clusters import Clusters
from ..data.rows import Batch, Folds, positions_by_code
from ..splines.bases import EffectBasis, Sieve
from ..splines.regression import FoldSums
from ..splines.sparse_rows import SparseRows
from ..splines.variables import Variable
from .averaging import HiddenModifiers, Lines
from .clustered import ClusterSums
from .ladder import Ladder
from .nuisances import Adjustment
from .one_sided import OneSided
from .sample import within
from .solve import Pilot, SieveFit
from .support import Support

Sums = dict[str, Any]

_MOST_LEVERAGE = 0.99


@dataclass(frozen=True)
class Stratum:
    """All that the long passes need for one stratum. `probe` is a few rows of its sample.

    `hidden`, and the linear predictions `dose_lines` that it uses, are for a curve without
    modifiers that is to be the population's. So is `one_sided`.
    """

    label: str
    count: int
    trimmed: list[Variable]
    folds: Folds
    ladder: Ladder
    adjustment: Adjustment
    support: Support
    probe: Batch
    dose_lines: Lines = (None, None)
    hidden: HiddenModifiers | None = None
    one_sided: OneSided | None = None

    def tiles(self, rows: Batch) -> Iterator[tuple[Batch, Array, SparseRows | None]]:
        """Runs of the rows that are kept, with their folds and the built-in regression's design."""
        choice, fine = self.adjustment.choice, self.ladder.fine
        width = fine.dose.size + (choice.sieve.entries if choice else 0)
        width += fine.modifiers.size if fine.modifiers.reduced else fine.modifiers.entries
        height = max(min(1_000_000 // width, 20_000), 500) | 1  # odd strides spread over the cache
        rows, gains = within(rows, self.trimmed), self.adjustment.gains
        for tile in (gains.taken_out(rows) if gains else rows).tiles(height):
            yield tile, self.folds(tile), choice.design(tile) if choice else None


def regressions(stratum: Stratum) -> list[tuple[Folds, Sieve, int]]:
    """The folds, basis and number of targets of each built-in regression."""
    widths = stratum.adjustment.nuisances.dose.size, 1
    return [(stratum.folds, *pair) for pair in zip(stratum.adjustment.sieves, widths, strict=False)]


def nuisance_sums(
    stratum: Stratum, rows: Batch, sums: tuple[FoldSums, ...] | None
) -> tuple[FoldSums, ...]:
    """Pass 2: the statistics of each of the `regressions`, added to any earlier rows' `sums`."""
    nuisances, full = stratum.adjustment.nuisances, stratum.adjustment.full_sieve
    sums = sums or tuple(FoldSums.zeros(*regression) for regression in regressions(stratum))
    for tile, fold_of, design in stratum.tiles(rows):
        assert design is not None
        targets = nuisances.targets(tile)
        sums[0].add(design, targets, fold_of, tile.weights)
        if full:
            outcome = SparseRows(targets.index[:1], targets.value[:1], 1)
            sums[1].add(full(tile), outcome, fold_of, tile.weights)
    return sums


def loss_sums(stratum: Stratum, with_penalty: bool, rows: Batch) -> Sums:
    """Pass 3: the cross-products of (d, r) on the fine basis, cell by cell, and the support."""
    basis, nuisances = stratum.ladder.fine, stratum.adjustment.nuisances
    sums: Sums = {"loss": {}, "penalty": {}, "counts": 0}
    for tile, fold_of, design in stratum.tiles(rows):
        modifiers = basis.modifiers(tile)
        if stratum.hidden is None:
            residuals = nuisances.residuals(tile, fold_of, design)
        else:
            residuals, means = nuisances.with_means(tile, fold_of, design)
            sums = engine.add_up(sums, {"hidden": stratum.hidden.sums(tile, residuals, means)})
        for cell, _, products in _cells(basis.modifiers, modifiers, _rooted(tile, residuals)):
            _add_gram(sums["loss"], cell, products)
        if with_penalty:
            whole = np.pad(basis.dose(tile).dense(), ((0, 0), (1, 0)))
            for cell, _, products in _cells(basis.modifiers, modifiers, _rooted(tile, whole)):
                _add_gram(sums["penalty"], cell, products)
        sums["counts"] += stratum.support.count(tile)
    return sums


def noise_sums(stratum: Stratum, clusters: Clusters, pilot: Pilot, rows: Batch) -> ClusterSums:
    """An extra pass for tuning: the `pilot`'s scores."""
    basis, nuisances = pilot.basis, stratum.adjustment.nuisances.on(pilot.basis.dose)
    sums = ClusterSums.zeros(clusters, basis.size, False)
    for tile, fold_of, design in stratum.tiles(rows):
        residuals = _rooted(tile, nuisances.residuals(tile, fold_of, design))
        modifiers = basis.modifiers(tile)
        errors = _errors(residuals, modifiers.times(pilot.coefficients))
        _add_scores(sums, clusters, basis, tile, modifiers, residuals, errors)
    return sums


def variance_sums(
    stratum: Stratum, solution: SieveFit, clusters: Clusters | None, jackknife: bool, rows: Batch
) -> Sums:
    """Pass 4: the sandwich's filling or the clusters' sums, and the poorer nuisances' score."""
    basis, full_outcome = solution.basis, stratum.adjustment.full_outcome
    sums: Sums = {"filling": {}, "shift": np.zeros(basis.shape)}
    if clusters is not None:
        sums["clusters"] = ClusterSums.zeros(clusters, basis.size, jackknife)
    if gains := stratum.adjustment.gains:
        sums["gains"] = gains.sums(within(rows, stratum.trimmed), clusters)

    for tile, fold_of, design in stratum.tiles(rows):
        final = _final_residuals(stratum, basis, tile, fold_of, design)
        residuals, *poorer = (_rooted(tile, part) for part in final)
        modifiers = basis.modifiers(tile)
        slopes = modifiers.times(solution.coefficients)
        errors = _errors(residuals, slopes)
        for other in poorer:
            change = other[:, 1:].T * _errors(other, slopes) - residuals[:, 1:].T * errors
            modifiers.add_cross(SparseRows.of(change), sums["shift"])
        if clusters is not None:
            _add_scores(sums["clusters"], clusters, basis, tile, modifiers, residuals, errors)
            continue
        errors *= stratum.adjustment.nuisances.error_scales(tile, design)
        if full_outcome is not None:
            errors = tile[stratum.adjustment.nuisances.outcome] - full_outcome(tile, fold_of)[:, 0]
        for cell, positions, products in _cells(basis.modifiers, modifiers, residuals):
            scale = errors[positions]
            if full_outcome is None:
                d, inverse = products[:, :-1], solution.bread
                if not basis.modifiers.reduced:
                    slots = _slots(basis.modifiers, cell, basis.shape[1])
                    inverse = inverse[np.ix_(slots, slots)]
                scale /= 1 - np.minimum(np.einsum("ij,ij->i", d @ inverse, d), _MOST_LEVERAGE)
            products *= scale[:, None]
            _add_gram(sums["filling"], cell, products)
    return sums


def assemble(basis: EffectBasis, cells: dict[int, Array], width: int) -> Array:
    """The whole Gram matrix, with `width` functions of the dose; r has the last row and column."""
    size = basis.modifiers.size * width
    gram = np.zeros((size + 1, size + 1))
    for cell in sorted(cells):
        slots = np.append(_slots(basis.modifiers, cell, width), size)
        gram[np.ix_(slots, slots)] += cells[cell]
    return gram


def _final_residuals(
    stratum: Stratum, basis: EffectBasis, rows: Batch, folds: Array, design: SparseRows | None
) -> list[Array]:
    """On the `basis`: under the nuisances, and then under any poorer ones."""
    nuisances, check, hidden = (
        stratum.adjustment.nuisances,
        stratum.adjustment.check,
        stratum.hidden,
    )
    poorer = [check.residuals(rows, folds, design)] if check else []
    if hidden is None:
        return [nuisances.residuals(rows, folds, design), *poorer]
    residuals, means = nuisances.with_means(rows, folds, design)
    onto = nuisances.onto(basis.dose)
    return [hidden.adjusted(rows, part, means) @ onto for part in (residuals, *poorer)]


def _rooted(rows: Batch, residuals: Array) -> Array:
    """Times the roots of any weights, so that their cross-products are weighted."""
    return rows.weighted(residuals.T, 0.5).T


def _add_scores(
    sums: ClusterSums,
    clusters: Clusters,
    basis: EffectBasis,
    rows: Batch,
    modifiers: SparseRows,
    residuals: Array,
    errors: Array,
) -> None:
    groups, weights = clusters.groups(rows), rows.weights_or_ones
    for cell, at, products in _cells(basis.modifiers, modifiers, residuals):
        slots = _slots(basis.modifiers, cell, basis.shape[1])
        sums.add(groups[at], weights[at], slots, products, errors[at])


def _errors(residuals: Array, slopes: Array) -> Array:
    return np.asarray(residuals[:, 0] - np.einsum("ij,ij->i", residuals[:, 1:], slopes))


def _cells(
    sieve: Sieve, modifiers: SparseRows, residuals: Array
) -> Iterator[tuple[int, Array, Array]]:
    """Rows that share their nonzero functions of x: the cell, their positions, and their (d, r)."""
    if sieve.reduced:
        cells, values = np.zeros(len(residuals), np.intp), modifiers.dense()
    else:
        cells, values = modifiers.index[0], np.ascontiguousarray(modifiers.value.T)
    width = values.shape[1] * (residuals.shape[1] - 1) + 1
    height = max(60_000 // width, 500)
    for cell, members in positions_by_code(cells):
        for start in range(0, len(members), height):
            positions = members[start : start + height]
            products = np.empty((len(positions), width))
            _fill_products(values, residuals, positions, products)
            yield cell, positions, products


def _slots(sieve: Sieve, cell: int, width: int) -> Array:
    """The coefficients that a cell's rows touch. A cell is named by its first function of x."""
    functions = np.arange(sieve.size if sieve.reduced else 1)
    for axis in () if sieve.reduced else sieve.terms[0]:
        functions = (functions[:, None] * axis.size + np.arange(axis.degree + 1)).ravel()
    return np.asarray(((cell + functions)[:, None] * width + np.arange(width)).ravel())


def _add_gram(grams: dict[int, Array], cell: int, products: Array) -> None:
    if cell in grams:
        grams[cell] += products.T @ products
    else:
        grams[cell] = products.T @ products


@engine.kernel
def _fill_products(values: Array, residuals: Array, positions: Array, out: Array) -> None:
    width = residuals.shape[1] - 1
    for slot in range(len(positions)):
        row = positions[slot]
        source = residuals[row, 1:]
        for function in range(values.shape[1]):
            scale, target = values[row, function], out[slot, function * width :]
            for column in range(width):
                target[column] = scale * source[column]
        out[slot, -1] = residuals[row, 0]
