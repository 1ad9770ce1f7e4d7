"""One term of a three-term recurrence: ``out = f * (A Y) + on_last * last + on_before * before``.

`weights` holds f, on_last and on_before. Each row's f is multiplied by its item of `factors`,
unless that array is empty. All panels are contiguous and of one `vector_width`.
"""

from typing import Any

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array
from streamsvd.kernels.vectors import Lanes, add_scaled, element, load, prefetch, store, zeros

#: Entries whose rows of the operand are requested ahead of their use. `columns` has as many spare.
LOOK_AHEAD = 128
# Entries that are summed apart, which keeps the rounding error of a long row small.
_STRETCH = 256


@kernel
def term_from_sums(
    weights: Array,
    sums: Array,
    factors: Array,
    last: Array,
    before: Array,
    out: Array,
    lanes: Lanes,
) -> None:
    """With ``sums = A Y``."""
    on_product, on_last, on_before, width = weights[0], weights[1], weights[2], out.shape[1]
    for row in range(len(out)):
        factor = on_product * element(factors, row) if len(factors) else on_product
        for at in range(row * width, (row + 1) * width, len(lanes)):
            rest = add_scaled(zeros(out, lanes), on_before, load(before, at, lanes))
            rest = add_scaled(rest, on_last, load(last, at, lanes))
            store(out, at, add_scaled(rest, factor, load(sums, at, lanes)))


@kernel(_nrt=False)  # counting references to the arrays would slow every row
def term_from_rows(
    weights: Array,
    order: Array | None,
    ends: Array,
    columns: Array,
    values: Array | None,
    factors: Array,
    Y: Array,
    last: Array,
    before: Array,
    out: Array,
    first_row: int,
    stop_row: int,
    lanes: Lanes,
) -> None:
    """For some rows of a CSR matrix, with `Y` one vector wide. `out` may be `before`.

    If `last` has no rows, there is only the product. An `order` says which row each of the stored
    ones is. It is for panels that are in cache, so nothing is then requested ahead.
    """
    on_product, on_last, on_before, width = weights[0], weights[1], weights[2], len(lanes)
    for place in range(first_row, stop_row):
        row = place if order is None else element(order, place)
        entry, end = element(ends, place), element(ends, place + 1)
        total = zeros(Y, lanes)
        while end - entry >= 8:
            a = b = c = d = zeros(Y, lanes)
            for _ in range(min(end - entry, _STRETCH) // 4):
                a = _with_entry(a, order, columns, values, entry, Y, lanes)
                b = _with_entry(b, order, columns, values, entry + 1, Y, lanes)
                c = _with_entry(c, order, columns, values, entry + 2, Y, lanes)
                d = _with_entry(d, order, columns, values, entry + 3, Y, lanes)
                entry += 4
            total = add_scaled(total, 1, add_scaled(add_scaled(a, 1, b), 1, add_scaled(c, 1, d)))
        while entry < end:
            total = _with_entry(total, order, columns, values, entry, Y, lanes)
            entry += 1
        factor = on_product * element(factors, row) if len(factors) else on_product
        rest = zeros(out, lanes)
        if len(last):
            rest = add_scaled(rest, on_before, load(before, row * width, lanes))
            rest = add_scaled(rest, on_last, load(last, row * width, lanes))
        store(out, row * width, add_scaled(rest, factor, total))


@kernel
def count_by_row(entries: Array, starts: Array, stops: Array, swapped: int, counts: Array) -> None:
    """Add a run of tiles to the `counts` of its stripe's rows."""
    for tile in range(len(starts)):
        for entry in range(np.uint64(starts[tile]), np.uint64(stops[tile])):
            counts[entries[entry, swapped]] += 1


@kernel
def list_by_row(
    entries: Array,
    stored: Array | None,
    starts: Array,
    stops: Array,
    first_columns: Array,
    swapped: int,
    free: Array,
    columns: Array,
    values: Array,
) -> None:
    """Copy a run of tiles into a CSR matrix, where row i of the stripe goes on at ``free[i]``."""
    for tile in range(len(starts)):
        for entry in range(np.uint64(starts[tile]), np.uint64(stops[tile])):
            row = entries[entry, swapped]
            place = np.uint64(free[row])
            free[row] += 1
            columns[place] = first_columns[tile] + entries[entry, 1 - swapped]
            if stored is not None:
                values[place] = stored[entry]


@kernel(_nrt=False)
def _with_entry(
    total: Any,
    order: Array | None,
    columns: Array,
    values: Array | None,
    entry: int,
    X: Array,
    lanes: Lanes,
) -> Any:
    if order is None:
        prefetch(X, element(columns, entry + LOOK_AHEAD) * len(lanes))
    value = 1 if values is None else element(values, entry)
    return add_scaled(total, value, load(X, element(columns, entry) * len(lanes), lanes))
