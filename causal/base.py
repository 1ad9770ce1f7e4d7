"""What a fit of either estimator records and reports."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from streamsvd import engine
from streamsvd.engine import Saveable, Table


class CausalEstimator(Saveable, BaseEstimator):  # type: ignore[misc]
    """Counts a fit's passes and rows, and keeps its warnings for the summary.

    A saved fit holds none of the rows, and no learner or law.
    """

    @contextmanager
    def _reading(self, source: Any) -> Iterator[Table]:
        with engine.job(type(self).__name__) as running:
            table, before = engine.as_table(source), running.passes
            yield table
            self.n_passes_ = running.passes - before

    def _conclude(self, table: Table, n_rows: int, concerns: Sequence[Warning]) -> Self:
        self.n_rows_, self.n_rows_dropped_ = n_rows, table.shape[0] - n_rows
        self._warnings = [str(concern) for concern in concerns]
        for concern in concerns:
            engine.warn(str(concern), type(concern))
        return self

    def _summary(self) -> dict[str, str]:
        return {"rows": f"{self.n_rows_:,} used, {self.n_rows_dropped_:,} dropped"}

    def _plain_parameters(self) -> dict[str, Any]:
        """Parameters as JSON. An object becomes its description, so refitting with it fails."""

        def plain(value: Any) -> Any:
            return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)

        parameters: dict[str, Any] = json.loads(
            json.dumps(self.get_params(deep=False), default=plain)
        )
        return parameters

    @staticmethod
    def _clusters(degrees_of_freedom: float, column: str | None) -> dict[str, str]:
        """What a summary says of them, if there are any."""
        if np.isinf(degrees_of_freedom):
            return {}
        by = "" if column is None else f" by {column}"
        return {"Errors": f"clustered{by}, with {degrees_of_freedom:,.0f} degrees of freedom"}

    def _rows_left_out(self) -> dict[str, int]:
        """How many, for each reason."""
        return {"dropped for missing values or zero weights": self.n_rows_dropped_}

    def _rows_used(self) -> str:
        left_out, total = self._rows_left_out(), self.n_rows_ + self.n_rows_dropped_
        reasons = ", ".join(f"{count:,} {why}" for why, count in left_out.items() if count)
        used = f"{total - sum(left_out.values()):,}"
        return f"{used} of {total:,} ({reasons})" if reasons else used
