"""`vstack` and `hstack`."""

from collections.abc import Iterable
from typing import Any

from streamsvd.errors import InputError
from streamsvd.operators.base import Operator
from streamsvd.operators.labels import agreed, joined
from streamsvd.operators.lazy.stacks import stacked
from streamsvd.operators.table.table import Table
from streamsvd.readers.formats import PATH_TYPES
from streamsvd.readers.opening import as_operator
from streamsvd.runtime.scheduler import job


def vstack(matrices: Iterable[Any]) -> Operator:
    """The lazy matrix of `matrices` one under another, such as samples or days.

    Each is anything that `as_operator` takes. Their columns must be equally many and, where they
    have ids, the same in the same order. The result is dense if all are, and a table if all are
    tables with the same columns.
    """
    with job("stack"):
        parts = _operators(matrices)
        rows, first = joined([part.row_labels for part in parts]), parts[0]
        advice = "Put them in one order with B.select(col_ids=A.col_ids)"
        columns = agreed([part.col_labels for part in parts], "The columns of a vstack", advice)
    tables = [part for part in parts if isinstance(part, Table)]
    if isinstance(first, Table) and [table.kinds for table in tables] == [first.kinds] * len(parts):
        return Table.joined(tables, rows)
    return Operator(stacked([part.source for part in parts], 0), rows, columns)


def hstack(matrices: Iterable[Any]) -> Operator:
    """The lazy matrix of `matrices` side by side, such as chromosomes. See `vstack`."""
    with job("stack"):
        parts = _operators(matrices)
        advice = "Put them in one order with B.select(row_ids=A.row_ids)"
        rows = agreed([part.row_labels for part in parts], "The rows of an hstack", advice)
    columns = joined([part.col_labels for part in parts])
    return Operator(stacked([part.source for part in parts], 1), rows, columns)


def _operators(matrices: Iterable[Any]) -> list[Operator]:
    single = hasattr(matrices, "shape") or isinstance(matrices, PATH_TYPES)
    if single or not (parts := list(map(as_operator, matrices))):
        raise InputError("Pass a list of one or more matrices, as in vstack([A, B]).")
    return parts
