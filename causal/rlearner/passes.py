"""The R-learner's long passes. Each visitor adds up one stratum's rows of one block."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.operators.table.table import Table

from ..data.rows import Block, Columns, Rows, merged, positions_by_code
from ..data.survey import Key
from ..splines.bases import EffectBasis, Sieve
from ..splines.regression import FoldSums
from ..splines.sparse_rows import SparseRows
from .setup import Stratum, within

if TYPE_CHECKING:
    from .solve import Solution

Sums = dict[Any, Any]

_MOST_LEVERAGE = 0.99


@dataclass(frozen=True)
class Passes:
    """A table, and how its rows are split into strata."""

    table: Table
    columns: Columns
    strata: list[str]

    def run(self, name: str, visitors: Mapping[Key, Callable[[Rows], Sums]]) -> dict[Key, Sums]:
        found: dict[Key, Sums] = self.table.fold_rows(
            name,
            partial(_visit, self.columns, self.strata, visitors),
            self.columns.names,
            combine=merged,
            row_bytes=self.columns.row_bytes,
        )
        return found


def nuisance_sums(stratum: Stratum, rows: Rows) -> Sums:
    """Pass 2: the built-in regressions' statistics, fold by fold."""
    nuisances, folds = stratum.nuisances, stratum.folds
    assert nuisances.sieve is not None
    sums = {"nuisances": FoldSums.zeros(folds, nuisances.sieve, nuisances.dose.size)}
    if stratum.full_sieve is not None:
        sums["full_outcome"] = FoldSums.zeros(folds, stratum.full_sieve, 1)
    for tile, fold_of in _tiles(stratum, rows):
        targets = nuisances.targets(tile)
        sums["nuisances"].add(nuisances.sieve(tile), targets, fold_of)
        if stratum.full_sieve is not None:
            outcome = SparseRows(targets.index[:1], targets.value[:1], 1)
            sums["full_outcome"].add(stratum.full_sieve(tile), outcome, fold_of)
    return sums


def loss_sums(stratum: Stratum, with_penalty: bool, rows: Rows) -> Sums:
    """Pass 3: the cross-products of (d, r) on the fine basis, cell by cell, and the support."""
    basis, nuisances = stratum.fine, stratum.nuisances
    sums: Sums = {"loss": {}, "penalty": {}, "counts": 0}
    for tile, fold_of in _tiles(stratum, rows):
        design = nuisances.sieve(tile) if nuisances.sieve else None
        residuals, modifiers = nuisances.residuals(tile, fold_of, design), basis.modifiers(tile)
        for cell, _, products in _cells(basis.modifiers, modifiers, residuals):
            _add_gram(sums["loss"], cell, products)
        if with_penalty:
            whole = np.pad(basis.dose(tile).dense(), ((0, 0), (1, 0)))
            for cell, _, products in _cells(basis.modifiers, modifiers, whole):
                _add_gram(sums["penalty"], cell, products)
        sums["counts"] += stratum.support.count(tile)
    return sums


def variance_sums(stratum: Stratum, solution: "Solution", rows: Rows) -> Sums:
    """Pass 4: the sandwich's filling, and the score under the poorer nuisances."""
    basis, nuisances, check = solution.basis, stratum.nuisances, stratum.check
    sums: Sums = {"filling": {}, "shift": np.zeros(basis.shape)}
    for tile, fold_of in _tiles(stratum, rows):
        design = nuisances.sieve(tile) if nuisances.sieve else None
        residuals, modifiers = nuisances.residuals(tile, fold_of, design), basis.modifiers(tile)
        slopes = modifiers.times(solution.coefficients)
        errors = _errors(residuals, slopes)
        if check is not None:
            other = check.residuals(tile, fold_of, design)
            change = other[:, 1:].T * _errors(other, slopes) - residuals[:, 1:].T * errors
            modifiers.add_cross(SparseRows.of(change), sums["shift"])
        if stratum.full_outcome is not None:
            errors = tile[nuisances.outcome] - stratum.full_outcome(tile, fold_of)[:, 0]
        for cell, positions, products in _cells(basis.modifiers, modifiers, residuals):
            scale = errors[positions]
            if stratum.full_outcome is None:
                slots = _slots(basis.modifiers, cell, basis.shape[1])
                d = products[:, :-1]
                inverse = (
                    solution.bread
                    if basis.modifiers.reduced
                    else solution.bread[np.ix_(slots, slots)]
                )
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


def _visit(
    columns: Columns,
    strata: list[str],
    visitors: Mapping[Key, Callable[[Rows], Sums]],
    block: Block,
    start: int,
) -> dict[Key, Sums]:
    groups = columns.complete_rows(block, start).grouped(strata)
    return {key: visitors[key](rows) for key, rows in groups}


def _tiles(stratum: Stratum, rows: Rows) -> Iterator[tuple[Rows, Array]]:
    for tile in within(rows, stratum.kept).tiles(stratum.tile_height):
        yield tile, stratum.folds(tile)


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


@kernel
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
