"""What solvers and estimators see of a matrix: its ids, its traits and its three reads."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from streamsvd.checks import require_finite
from streamsvd.display import Described
from streamsvd.operators.products import multiply, multiply_gram
from streamsvd.operators.reads import NO_DATA, Fold, fold_entries, sweep_cells
from streamsvd.operators.source import Source, Traits, require_entries
from streamsvd.operators.summaries import RowMoments, row_moments, row_sums
from streamsvd.panels.algebra import cross, gaussian
from streamsvd.panels.arrays import to_array
from streamsvd.panels.sweeps import Combine, Output, Swept, add_up, reduce_rows
from streamsvd.runtime.scheduler import job
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import Positions


class Readable(Described):
    """A `Source` with ids. `Operator` adds the operations and conversions that users call."""

    def __init__(
        self,
        source: Source,
        row_labels: Panel | None = None,
        col_labels: Panel | None = None,
        symmetric: bool | None = None,
    ) -> None:
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self.row_labels = row_labels or Positions(self.shape[0])
        self.col_labels = col_labels or Positions(self.shape[1])
        square = self.shape[0] == self.shape[1]
        self._symmetric = (source.T is source or symmetric) if square else False

    def __getstate__(self) -> dict[str, Any]:
        """Ids that were cached as a Dask array are left out: its graph may hold credentials."""
        return {name: part for name, part in vars(self).items() if not hasattr(type(part), "dask")}

    @property
    def traits(self) -> Traits:
        """What is known of the matrix without reading it, such as whether it is dense."""
        return self.source.traits

    @property
    def symmetric(self) -> bool | None:
        """True or False if that is known without reading the data, and otherwise None."""
        return self._symmetric

    @cached_property
    def row_ids(self) -> Any:
        """The id of each row: a NumPy array, or a Dask array beyond the memory limit."""
        return to_array(self.row_labels)

    @cached_property
    def col_ids(self) -> Any:
        """The id of each column."""
        return self.row_ids if self.col_labels is self.row_labels else to_array(self.col_labels)

    @cached_property
    def nnz(self) -> int:
        """The number of stored entries, which for dense data is of cells that are not NaN."""
        with job("count"):
            return int(reduce_rows("count", np.sum, self.row_sums(0)))

    def apply(self, X: Panel) -> Panel:
        """The product ``A X`` with a panel, in one pass. The result may be lazy.

        It has the dtype of `X`, which must be the operator's or float64.
        """
        return multiply(self.source, X)

    def gram(self, X: Panel) -> Panel:
        """``A' (A X)``: one pass if `A` is dense and tall, and otherwise two."""
        return multiply_gram(self.source, X)

    def fold(self, fold: Fold) -> Swept:
        """Run `fold` over the stored entries in one pass. For columns, fold the transpose."""
        return fold_entries(self.source, fold)

    def sweep_rows(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[Panel] = (),
        outputs: Sequence[Output] = (),
        *,
        columns: Mapping[str, Panel] = NO_DATA,
        combine: Combine = add_up,
        work_bytes: int = 0,
        least_rows: int = 0,
    ) -> Swept:
        """`sweep` with the matrix as the first input, in one pass.

        ``function(block, *input_blocks, *output_blocks, **columns)`` gets whole rows as an array
        in either memory order, with zeros for absent entries and NaN for missing ones, and must
        not change it. Blocks fit the processor's cache unless `least_rows` asks for more.
        """
        options = columns, combine, work_bytes, least_rows
        return sweep_cells(self.source, name, function, inputs, outputs, *options)

    def row_sums(self, power: int = 1) -> Panel:
        """Each row's sum of ``entry ** power``, as float64; power 0 counts stored entries."""
        return row_sums(self.source, power)

    def row_moments(self, absent_is_zero: bool = True) -> RowMoments:
        """Each row's count, mean and sum of squares about it, without NaN cells. One pass."""
        return row_moments(self.source, absent_is_zero)

    def require_entries(self, purpose: str) -> Self:
        """Refuse an operator that has only products, before any work."""
        require_entries(self.source, purpose)
        return self

    def is_symmetric(self) -> bool:
        """Whether ``A = A'`` to rounding error. One pass, the first time, unless it is known."""
        if self._symmetric is None:
            with job("symmetry"):
                probe = gaussian(self.shape[0], 8, self.dtype, seed=0)
                return self.judge_symmetry(probe, self.apply(probe))
        return self._symmetric

    def judge_symmetry(self, probe: Panel, product: Panel) -> bool:
        """Settle `symmetric` from a product with a random panel of several columns."""
        projected = cross([probe], product)
        require_finite(projected)
        rounding = max(100 * float(np.finfo(self.dtype).eps), 1e-10)
        skew = np.abs(projected - projected.T).max()
        # The diagonal grows with the trace, and would hide real asymmetry in a Laplacian.
        sizes = np.abs(projected) / (1 + np.eye(len(projected)) * self.shape[0] ** 0.5)
        self._symmetric = bool(skew <= rounding * sizes.max())
        return self._symmetric

    def facts(self) -> dict[str, str]:
        """What the text and notebook forms show."""
        facts = {"shape": f"{self.shape[0]:,} x {self.shape[1]:,}", "dtype": self.dtype.name}
        return facts | self.source.facts() | ({"structure": "symmetric"} if self.symmetric else {})
