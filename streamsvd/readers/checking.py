"""What every kind of matrix passes through on its way in: checks, and its ids."""

from typing import Any, TypeVar

from streamsvd.operators.base import Operator
from streamsvd.storage.ids import Ids

Matrix = TypeVar("Matrix", bound=Operator)


def is_counted(index: Any) -> bool:
    """Whether this is the index that pandas gives by default, which holds no ids."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def labelled(A: Matrix, row_ids: Any, col_ids: Any) -> Matrix:
    """Give ids to a new operator. None leaves its positions."""
    A.row_labels = A.row_labels if row_ids is None else Ids(row_ids)
    A.col_labels = A.col_labels if col_ids is None else Ids(col_ids)
    return A
