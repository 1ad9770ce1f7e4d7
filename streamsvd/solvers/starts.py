"""What a user gives as `start`, as panels over today's rows and columns."""

from typing import NamedTuple

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array
from streamsvd.operators.base import Operator
from streamsvd.panels.algebra import as_column
from streamsvd.panels.arrays import as_panel
from streamsvd.panels.matching import match_rows
from streamsvd.panels.sweeps import cast, reduce_rows
from streamsvd.solvers.results import EighResult, SVDResult
from streamsvd.storage.arrays import Panel

Vectors = Panel | Array
Start = SVDResult | EighResult | Vectors | tuple[Vectors, Vectors]


class Earlier(NamedTuple):
    """Vectors with a row for each row of the matrix and, if known, for each column."""

    left: Panel
    right: Panel | None = None


def earlier_vectors(start: Start | Earlier, A: Operator, sides: int) -> Earlier:
    """Check `start`, and match it to `A` on as many `sides` as the answer has."""
    if isinstance(start, Earlier):
        return start
    if isinstance(start, SVDResult | EighResult):
        ids = (A.row_labels, A.col_labels)[:sides]
        given = list(map(match_rows, start.panels, start.labels, ids))
    else:
        given = list(map(as_panel, start if isinstance(start, tuple) else [start]))[:sides]
    panels = [_checked(panel, n_rows) for panel, n_rows in zip(given, A.shape, strict=False)]
    return Earlier(*(cast(panel, A.dtype) for panel in panels))


def _checked(panel: Panel, n_rows: int) -> Panel:
    if panel.dtype.kind not in "biuf" or len(panel.shape) not in (1, 2):
        raise InputError(
            "start must be a result of svd or eigh, or an array of vectors. Open a saved result "
            "with read_result."
        )
    if panel.shape[0] != n_rows:
        raise InputError(
            f"start has {panel.shape[0]:,} rows where {n_rows:,} are needed. An array is matched "
            "by position; give the earlier result itself to match rows by id."
        )
    panel = as_column(panel) if len(panel.shape) == 1 else panel
    faults, used = reduce_rows(
        "check", lambda rows: (int(not np.isfinite(rows).all()), int(rows.any())), panel
    )
    if faults:
        raise InputError("start holds NaN or infinity.")
    if panel.shape[1] and not used:
        raise InputError("start has no id in common with the matrix, or is zero at all of them.")
    return panel
