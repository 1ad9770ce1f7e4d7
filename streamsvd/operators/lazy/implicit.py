"""Operators that have products but no entries."""

from typing import Any

import numpy as np

from streamsvd.checks import float_dtype
from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.panels.arrays import load
from streamsvd.runtime.scheduler import count_pass
from streamsvd.storage.arrays import MemoryArray, Panel


class Gram(Operator):
    """``A' A``."""

    def __init__(self, A: Operator) -> None:
        super().__init__((A.shape[1], A.shape[1]), A.dtype, A.col_labels, A.col_labels, True)
        self.A = A

    @property
    def T(self) -> Operator:
        return self

    def apply(self, X: Panel) -> Panel:
        return self.A.gram(X)


class ScipyOperator(Operator):
    """A SciPy `LinearOperator`. It runs in this process, on panels that must fit in memory."""

    def __init__(self, operator: Any, transposed: bool = False) -> None:
        super().__init__(operator.shape[:: -1 if transposed else 1], float_dtype(operator.dtype))
        self.operator, self.transposed = operator, transposed

    @property
    def T(self) -> Operator:
        return self if self.symmetric else ScipyOperator(self.operator, not self.transposed)

    def apply(self, X: Panel) -> Panel:
        count_pass()
        operand = load(X).copy()  # the user's function may work in place
        try:
            product = (self.operator.rmatmat if self.transposed else self.operator.matmat)(operand)
        except (NotImplementedError, TypeError) as error:  # SciPy raises either for no rmatvec
            if not self.transposed:
                raise
            raise InputError(
                "The LinearOperator's transpose could not be applied. Give it rmatvec or rmatmat."
            ) from error
        if np.iscomplexobj(product):
            raise InputError("The LinearOperator returned complex values; only real ones work.")
        return MemoryArray(np.array(product, X.dtype, order="C"))
