"""Design matrices with a fixed number of entries in each row, as spline bases have."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, simd

_LANES = 8


@dataclass(frozen=True)
class SparseRows:
    """`index` (uint32) and `value` have shape (entries, rows). Repeated indices add."""

    index: Array
    value: Array
    size: int

    @property
    def n_rows(self) -> int:
        return int(self.value.shape[1])

    @staticmethod
    def of(columns: Array) -> "SparseRows":
        """From a dense array of shape (columns, rows)."""
        index = np.repeat(np.arange(len(columns), dtype=np.uint32)[:, None], columns.shape[1], 1)
        return SparseRows(index, np.ascontiguousarray(columns), len(columns))

    @staticmethod
    def side_by_side(parts: "Iterable[SparseRows]", shape: tuple[int, ...] = ()) -> "SparseRows":
        """If the result's `shape` is given, the `parts` may be made one at a time."""
        if not shape:
            parts = list(parts)
            shape = sum(len(part.index) for part in parts), parts[0].n_rows
        index, value, end, size = np.empty(shape, np.uint32), np.empty(shape), 0, 0
        for part in parts:
            own = slice(end, end := end + len(part.index))
            np.add(part.index, size, out=index[own])
            value[own], size = part.value, size + part.size
        return SparseRows(index, value, size)

    def kronecker(self, other: "SparseRows") -> "SparseRows":
        """The Kronecker product of each row with the same row of `other`."""
        shape = (len(self.index) * len(other.index), self.n_rows)
        index = (self.index * other.size)[:, None] + other.index
        value = self.value[:, None] * other.value
        return SparseRows(index.reshape(shape), value.reshape(shape), self.size * other.size)

    def less(self, other: "SparseRows") -> "SparseRows":
        """Each row less the single row of `other`."""
        index, value = (np.repeat(part, self.n_rows, 1) for part in (other.index, -other.value))
        return SparseRows(np.vstack([self.index, index]), np.vstack([self.value, value]), self.size)

    def scaled(self, factors: Array) -> "SparseRows":
        """Each row times its factor."""
        return SparseRows(self.index, self.value * factors, self.size)

    def without_first(self) -> "SparseRows":
        return SparseRows(
            np.maximum(self.index, 1) - 1, self.value * (self.index > 0), self.size - 1
        )

    def dense(self) -> Array:
        """Shape (rows, size)."""
        out = np.zeros((self.n_rows, self.size))
        self.add_to(out)
        return out

    def add_to(self, out: Array) -> None:
        assert out.shape == (self.n_rows, self.size)
        _add_rows(self.index, self.value, out)

    def times(self, matrices: Array, groups: Array | None = None) -> Array:
        """Each row times its group's matrix, or times the one matrix if there are no groups."""
        matrices, groups = self._grouped(matrices, groups)
        width = matrices.shape[2]
        padded = engine.pool.empty((*matrices.shape[:2], width + -width % _LANES), float)  # aligned
        padded[..., :width], padded[..., width:] = matrices, 0
        out = np.empty(self.n_rows * width + _LANES)
        _times(self.index, self.value, groups, padded, width, out)
        return out[:-_LANES].reshape(self.n_rows, width)

    def add_cross(self, other: "SparseRows", out: Array, groups: Array | None = None) -> None:
        """Add ``self.T @ other``, group by group, to `out`.

        If `other` is `self`, whose indices must then ascend, only the upper triangle is right.
        """
        out, groups = self._grouped(out, groups)
        _add_cross(self.index, self.value, other.index, other.value, other is self, groups, out)

    def add_packed_gram(self, out: Array, groups: Array) -> None:
        """As `add_cross` with itself, to upper triangles that are each `packed_size` long."""
        assert out.shape[1] == packed_size(self.size)
        _add_packed(self.index, self.value, self.size, groups, out)

    def quadratic_forms(self, matrix: Array) -> Array:
        return _quadratic_forms(self.index, self.value, np.ascontiguousarray(matrix))

    def _grouped(self, matrices: Array, groups: Array | None) -> tuple[Array, Array]:
        assert matrices.shape[-2] == self.size  # the kernels do not check
        if groups is None:
            return matrices[None], np.zeros(self.n_rows, np.intp)
        return matrices, groups


def symmetric(upper: Array) -> Array:
    """The whole of matrices that `add_cross` filled above the diagonal."""
    return np.where(np.tri(upper.shape[-1], dtype=bool), upper.swapaxes(-1, -2), upper)


def packed_size(size: int) -> int:
    return size * (size + 1) // 2


def unpacked(packed: Array, size: int) -> Array:
    """The symmetric matrix whose upper triangle is `packed`, row after row."""
    whole, upper = np.empty((size, size)), ~np.tri(size, k=-1, dtype=bool)
    whole[upper] = whole.T[upper] = packed
    return whole


@engine.kernel
def _add_rows(index: Array, value: Array, out: Array) -> None:
    for row in range(index.shape[1]):
        for entry in range(len(index)):
            out[row, index[entry, row]] += value[entry, row]


@engine.kernel(inline="always")
def _read_ahead(index: Array, value: Array, row: int) -> None:
    """The processor cannot follow one stream for each entry by itself."""
    for entry in range(row % 8, len(index), 8):
        simd.prefetch(index, entry * index.shape[1] + row + 32)
        simd.prefetch(value, entry * index.shape[1] + row + 16)


@engine.kernel
def _times(
    index: Array, value: Array, groups: Array, matrices: Array, width: int, out: Array
) -> None:
    """Sums stay in a register. A row's last store spills over, and the next row overwrites that."""
    lanes, (_, size, padded) = (0, 0, 0, 0, 0, 0, 0, 0), matrices.shape
    starts, factors = np.empty(len(index), np.intp), np.empty(len(index))
    for row in range(len(groups)):
        _read_ahead(index, value, row)
        for entry in range(len(index)):
            starts[entry] = (groups[row] * size + index[entry, row]) * padded
            factors[entry] = value[entry, row]
        for column in range(0, padded, _LANES):
            total = simd.zeros(out, lanes)
            for entry in range(len(index)):
                part = simd.load(matrices, starts[entry] + column, lanes)
                total = simd.add_scaled(total, factors[entry], part)
            simd.store(out, row * width + column, total)


@engine.kernel(fastmath={"contract"})
def _add_cross(
    left_index: Array,
    left: Array,
    right_index: Array,
    right: Array,
    upper: bool,
    groups: Array,
    out: Array,
) -> None:
    columns, factors = np.empty(len(right), np.uint32), np.empty(len(right))
    whole = len(left) - len(left) % 3
    for row in range(len(groups)):
        _read_ahead(left_index, left, row)
        for entry in range(len(right)):
            columns[entry], factors[entry] = right_index[entry, row], right[entry, row]
        matrix = out[groups[row]]
        for entry in range(0, whole, 3):  # three rows share each load of a column and a factor
            a, b, c = left[entry, row], left[entry + 1, row], left[entry + 2, row]
            first, second = matrix[left_index[entry, row]], matrix[left_index[entry + 1, row]]
            third = matrix[left_index[entry + 2, row]]
            for other in range(np.uint64(entry if upper else 0), np.uint64(len(right))):
                column, factor = columns[other], factors[other]
                first[column] += a * factor
                second[column] += b * factor
                third[column] += c * factor
        for entry in range(whole, len(left)):
            first, a = matrix[left_index[entry, row]], left[entry, row]
            for other in range(np.uint64(entry if upper else 0), np.uint64(len(right))):
                first[columns[other]] += a * factors[other]


@engine.kernel(fastmath={"contract"})
def _add_packed(index: Array, value: Array, size: int, groups: Array, out: Array) -> None:
    count = len(index)
    columns, factors = np.empty(count, np.uint32), np.empty(count)
    # Where each row of a triangle would start if it were whole.
    starts = np.arange(size) * (2 * size - 1 - np.arange(size)) // 2
    for row in range(len(groups)):
        _read_ahead(index, value, row)
        for entry in range(count):
            columns[entry], factors[entry] = index[entry, row], value[entry, row]
        packed = out[groups[row]]
        for entry in range(0, count - 2, 3):  # as in `_add_cross`, but never below the diagonal
            i, j, k = columns[entry], columns[entry + 1], columns[entry + 2]
            a, b, c = factors[entry], factors[entry + 1], factors[entry + 2]
            first, second, third = packed[starts[i] :], packed[starts[j] :], packed[starts[k] :]
            first[i] += a * a
            first[j] += a * b
            second[j] += b * b
            for other in range(np.uint64(entry + 2), np.uint64(count)):
                column, factor = columns[other], factors[other]
                first[column] += a * factor
                second[column] += b * factor
                third[column] += c * factor
        for entry in range(count - count % 3, count):
            for last in range(entry, count):
                packed[starts[columns[entry]] + columns[last]] += factors[entry] * factors[last]


@engine.kernel(fastmath={"contract", "reassoc"})
def _quadratic_forms(index: Array, value: Array, matrix: Array) -> Array:
    out = np.zeros(index.shape[1])
    for row in range(len(out)):
        for entry in range(len(index)):
            along, total = matrix[index[entry, row]], 0.0
            for other in range(len(index)):
                total += along[index[other, row]] * value[other, row]
            out[row] += total * value[entry, row]
    return out
