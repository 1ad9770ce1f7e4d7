"""A table as one fit reads it: the columns in use, their complete rows, and passes over them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from streamsvd import engine
from streamsvd.engine import InputError, Table

from .rows import Batch, Block, Folds, Names, as_names

Total = TypeVar("Total")

_USUAL_FOLDS = 5


@dataclass(frozen=True)
class StudySettings:
    """The parameters that both estimators have, checked."""

    n_folds: int | None
    sample_size: int
    missing: str
    random_state: Any

    @classmethod
    def of(cls, estimator: object) -> Self:
        return cls(**{field.name: getattr(estimator, field.name) for field in fields(cls)})

    def __post_init__(self) -> None:
        if self.n_folds is not None:
            engine.require_count("n_folds", self.n_folds, 2)
        engine.require_count("sample_size", self.sample_size, 1)
        engine.require_choice("missing", self.missing, ("raise", "drop"))


@dataclass(frozen=True)
class Study:
    """The columns that a fit reads, which of them are categories, and its random folds."""

    table: Table
    names: tuple[str, ...]
    categories: frozenset[str]
    settings: StudySettings
    folds: Folds

    @classmethod
    def of(
        cls,
        table: Table,
        roles: Mapping[str, list[str]],
        settings: StudySettings,
        *,
        numeric: Iterable[str],
        categorical: Names,
    ) -> "Study":
        """Check the columns given for each role. The roles in `numeric` take no categories."""
        role_of: dict[str, str] = {}
        for role, names in roles.items():
            for name in names:
                if name in role_of:
                    raise InputError(f"Column {name!r} is given as {role_of[name]} and as {role}.")
                role_of[name] = role
        coded = as_names(categorical)
        engine.require_columns([*role_of, *coded], table.columns)
        categories = {name for name in role_of if name in coded or table.kinds[name] == "text"}
        for role in numeric:
            for name in categories.intersection(roles[role]):
                raise InputError(f"Column {name!r} is categorical, but {role} must be numeric.")
        folds = Folds(settings.n_folds or _USUAL_FOLDS, engine.draw_seed(settings.random_state))
        return cls(table, tuple(role_of), frozenset(categories), settings, folds)

    @property
    def row_bytes(self) -> int:
        """Working memory for a few copies of a row."""
        return 32 * (len(self.names) + 2)

    def total(
        self,
        name: str,
        visit: Callable[[Batch], Total],
        combine: Callable[[Total, Total], Total] = engine.add_up,
    ) -> Total:
        """`visit` of the complete rows of every block, combined in row order. One pass."""
        on_block = partial(_visit_complete_rows, visit, self.settings.missing == "drop")
        found: Total = self.table.fold_rows(name, on_block, self.names, combine, self.row_bytes)
        return found

    def require_room(self, purpose: str, *, summed: int = 0, held: int = 0) -> None:
        """Refuse a fit whose passes add up `summed` bytes, or that holds `held` between them."""
        plan = engine.current_plan()
        tasks = min(4 * plan.workers, self.table.shape[0] // 32_768 + 1)
        # A pass holds one partial sum for each task, and two more for each that is running.
        plan.require(max((tasks + 2 * min(plan.threads, tasks)) * summed, held), purpose)


def _visit_complete_rows(
    visit: Callable[[Batch], Total], drop_missing: bool, block: Block, start: int
) -> Total:
    rows = Batch.of(block, start)
    complete = np.ones(len(rows), bool)
    for name, values in block.items():
        if isinstance(values, np.ndarray):
            present = np.isfinite(values)
            if not present.all() and (infinite := np.isinf(values)).any():
                raise InputError(
                    f"Column {name!r} is infinite in row {start + infinite.argmax()} (counted "
                    "from 0). Correct the value, or make it missing and pass missing='drop'."
                )
        else:
            present = np.asarray(values.is_valid())
        if not (drop_missing or present.all()):
            raise InputError(
                f"Column {name!r} has no value in row {start + present.argmin()} (counted "
                "from 0). Fill the gaps, or pass missing='drop' to use the complete rows."
            )
        complete &= present
    return visit(rows.where(complete))
