"""Sums for means and variances, which skip NaN, and the standardising that follows from them.

Sums are taken about a shift, the first value seen, so that a large mean costs no accuracy.
"""

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array


@kernel
def scan_entries(rows: Array, values: Array, sums: Array) -> None:
    """Add to each row's count, shift, sum and squares; and in a fifth column, count its NaNs."""
    for entry in range(len(rows)):
        row = np.uint32(rows[entry])
        if values[entry] != values[entry]:
            sums[row, 4] += 1
            continue
        if sums[row, 0] == 0:
            sums[row, 1] = values[entry]
        value = values[entry] - sums[row, 1]
        sums[row, 0] += 1
        sums[row, 2] += value
        sums[row, 3] += value * value


@kernel(fastmath={"contract", "reassoc"})
def scan_columns(block: Array) -> tuple[Array, Array]:
    """The count, shift, sum and squares of each column; and the count of each row."""
    out, others = np.zeros((4, block.shape[1])), np.empty(len(block))
    counts, shifts, sums, squares = out[0], out[1], out[2], out[3]
    for column in range(block.shape[1]):
        for row in range(len(block)):
            if block[row, column] == block[row, column]:
                shifts[column] = block[row, column]
                break
    for row in range(len(block)):
        line, observed = block[row], 0.0
        for column in range(len(line)):
            seen = line[column] == line[column]
            value = line[column] - shifts[column] if seen else 0.0
            counts[column] += seen
            sums[column] += value
            squares[column] += value * value
            observed += seen
        others[row] = observed
    return out, others


@kernel(fastmath={"contract", "reassoc"})
def scan_rows(block: Array) -> tuple[Array, Array]:
    """`scan_columns` of the transpose."""
    out, others = np.zeros((4, len(block))), np.zeros(block.shape[1])
    for row in range(len(block)):
        line, count, shift, total, squares = block[row], 0.0, 0.0, 0.0, 0.0
        for column in range(len(line)):
            if line[column] == line[column]:
                shift = line[column]
                break
        for column in range(len(line)):
            seen = line[column] == line[column]
            value = line[column] - shift if seen else 0.0
            count += seen
            total += value
            squares += value * value
            others[column] += seen
        out[0, row], out[1, row], out[2, row], out[3, row] = count, shift, total, squares
    return out, others


@kernel
def standardise_cells(
    cells: Array, means: Array, factors: Array, gap: float, by_row: bool, out: Array
) -> None:
    for row in range(len(cells)):
        line, target = cells[row], out[row]
        if by_row:
            mean, factor = means[row], factors[row]
            for at in range(len(line)):
                target[at] = (line[at] - mean) * factor if line[at] == line[at] else gap
        else:
            for at in range(len(line)):
                value = (line[at] - means[at]) * factors[at]
                target[at] = value if line[at] == line[at] else gap
