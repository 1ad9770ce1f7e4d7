"""Products of matrices, and SciPy's operators."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.ingest.pipeline import ingest_blocks
from streamsvd.kernels.spans import Array, cut, length
from streamsvd.operators.copying import dense_copy
from streamsvd.operators.forms import PIECE, leading_rows
from streamsvd.operators.lazy.deferred import Deferred
from streamsvd.operators.products import multiply, multiply_gram
from streamsvd.operators.source import EntryReader, Source, Traits, Walk
from streamsvd.operators.sparse import Tiled
from streamsvd.operators.summaries import row_sums
from streamsvd.operators.traversal import one_pass
from streamsvd.panels.arrays import load
from streamsvd.panels.sweeps import reduce_rows, share_out
from streamsvd.storage.arrays import MemoryArray, Panel


def composed(A: Source, B: Source, gram: bool = False) -> Source:
    """``A B``, where `gram` says that `A` is ``B'``. It is multiplied out only for its entries."""
    lazy, traits = Gram(B) if gram else _Product(A, B), Traits.shared([A.traits, B.traits])
    if not traits.has_entries:
        return lazy
    dense = traits.dense or traits.has_gaps
    make = partial(dense_copy, lazy) if dense else partial(_multiplied_out, A, B)
    traits = replace(traits.reweighted, dense=dense, has_gaps=False, dear_entries=True)
    return Deferred(lazy.shape, lazy.dtype, make, traits, lazy)


def factors_of(A: Source) -> tuple[Source, Source] | None:
    """The two factors, if `A` is a product that can be multiplied out."""
    lazy = A.lazy if isinstance(A, Deferred) else None
    if isinstance(lazy, Gram):
        return lazy.A.T, lazy.A
    return (lazy.A, lazy.B) if isinstance(lazy, _Product) else None


class _Product(Source):
    def __init__(self, A: Source, B: Source) -> None:
        traits = Traits.shared([A.traits, B.traits]).products_only
        super().__init__((A.shape[0], B.shape[1]), np.result_type(A.dtype, B.dtype), traits)
        self.A, self.B = A, B

    @property
    def T(self) -> Source:
        return _Product(self.B.T, self.A.T)

    def product(self, X: Panel) -> Panel:
        return multiply(self.A, multiply(self.B, X))


class Gram(Source):
    """``A' A``."""

    def __init__(self, A: Source) -> None:
        super().__init__((A.shape[1], A.shape[1]), A.dtype, A.traits.products_only)
        self.A = A

    @property
    def T(self) -> Source:
        return self

    def product(self, X: Panel) -> Panel:
        return multiply_gram(self.A, X)


class ScipyOperator(Source):
    """A SciPy `LinearOperator`. It runs in this process, on panels that must fit in memory."""

    def __init__(self, operator: Any, transposed: bool = False) -> None:
        shape = operator.shape[:: -1 if transposed else 1]
        super().__init__(shape, operator.dtype, Traits(has_entries=False))
        self.operator, self.transposed, self.stored = operator, transposed, self.dtype

    @property
    def T(self) -> Source:
        return ScipyOperator(self.operator, not self.transposed)

    def product(self, X: Panel) -> Panel:
        operand = load(X).copy()  # the user's function may work in place
        function = self.operator.rmatmat if self.transposed else self.operator.matmat
        try:
            with one_pass("product"):
                product = function(operand)
        except (NotImplementedError, TypeError) as error:  # SciPy raises either for no rmatvec
            if not self.transposed:
                raise
            raise InputError(
                "The LinearOperator's transpose could not be applied. Give it rmatvec or rmatmat."
            ) from error
        if np.iscomplexobj(product):
            raise InputError("The LinearOperator returned complex values; only real ones work.")
        return MemoryArray(np.array(product, X.dtype, order="C"))


def _multiplied_out(A: Source, B: Source) -> Source:
    """Each column of `A` times its row of `B` goes to the external sort, which adds repeats."""
    n_terms = int(reduce_rows("count", np.dot, row_sums(A.T, 0), row_sums(B, 0)))
    walk, shape = Walk(share=0.25), (A.shape[0], B.shape[1])
    factors = A.T.entries(walk), B.entries(walk)
    loaders = [
        partial(_outer_products, factors, shape, slice(bands[0].start, bands[-1].stop), walk.budget)
        for bands in share_out(B.shape[0], factors[1].grain[0])
    ]
    dtype = np.result_type(A.dtype, B.dtype)
    with one_pass("multiply"):
        return Tiled.from_store(ingest_blocks(shape, loaders, n_entries=n_terms, dtype=dtype))


def _outer_products(
    factors: tuple[EntryReader, EntryReader], shape: tuple[int, int], inner: slice, budget: int
) -> Iterator[tuple[Array, Array, Array]]:
    height = factors[1].grain[0]
    while length(inner):
        wanted = slice(inner.start, min(inner.start + 2 * height, inner.stop))
        left = leading_rows(factors[0], wanted, shape[0], 1, budget)
        wanted = slice(inner.start, inner.start + left.shape[0])
        right = leading_rows(factors[1], wanted, shape[1], 1, budget)
        height, across = right.shape[0], np.diff(right.indptr).astype(np.int64)
        starts = np.cumsum(np.append(0, np.diff(left.indptr[: height + 1]) * across))
        for span in cut(slice(0, int(starts[-1])), PIECE):
            terms = np.arange(span.start, span.stop)
            line = np.searchsorted(starts, terms, "right") - 1
            i, j = np.divmod(terms - starts[line], across[line])
            i, j = i + left.indptr[line], j + right.indptr[line]
            yield left.indices[i], right.indices[j], left.data[i].astype(np.float64) * right.data[j]
        inner = slice(inner.start + height, inner.stop)
