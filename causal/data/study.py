"""A table as one fit reads it: the columns in use, their complete rows, and passes over them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import starmap
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import pandas as pd
from dask.base import tokenize

from streamsvd import engine
from streamsvd.engine import Array, InputError, Journal, Table

from .clusters import Clusters, lowest_keys
from .features import settled
from .rehearsal import note_need
from .rows import Batch, Block, Folds, Key, Names, as_names, show

Total = TypeVar("Total")

_USUAL_FOLDS = 5
_TILE_BYTES = 30_000_000  # for the designs of the tile or two that a task holds


@dataclass(frozen=True)
class StudySettings:
    """The parameters that both estimators have, checked."""

    n_folds: int | None
    sample_size: int
    missing: str
    random_state: Any

    @classmethod
    def of(cls, estimator: object) -> Self:
        return cls(**{one.name: getattr(estimator, one.name) for one in fields(cls)})

    def __post_init__(self) -> None:
        if self.n_folds is not None:
            engine.require_count("n_folds", self.n_folds, 2)
        engine.require_count("sample_size", self.sample_size, 1)
        engine.require_choice("missing", self.missing, ("raise", "drop"))


@dataclass(frozen=True)
class Sampling:
    """How the rows were drawn: the columns of their clusters and of their weights, if any."""

    cluster: str | None = None
    weights: str | None = None
    mean_weight: float = 1.0

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.cluster, self.weights) if name is not None]

    def __call__(self, rows: Batch) -> Batch:
        """The rows that have any weight, with their weights and clusters."""
        if self.weights is not None:
            weights = rows[self.weights]
            for at in np.flatnonzero(weights < 0)[:1]:
                raise InputError(
                    f"Column {self.weights!r} is {show(weights[at])} in row {rows.index[at]} "
                    "(counted from 0), but a sampling weight cannot be negative."
                )
            rows = replace(rows, weights=weights / self.mean_weight).where(weights > 0)
        return rows if self.cluster is None else replace(rows, clusters=rows.keys(self.cluster))


class RowCopy(Protocol):
    """A study's complete rows in another order."""

    def fold(
        self,
        name: str,
        visit: Callable[[Batch], Total],
        combine: Callable[[Total, Total], Total],
        most_tasks: int,
    ) -> Total: ...


@dataclass(frozen=True)
class Study:
    """The columns that a fit reads, which of them are categories, and its random folds.

    `continuous` are the columns of integers that are known not to be ids. If there is a
    `copy`, passes read that and not the table. `summed` lists what `require_room` was given.
    """

    table: Table
    names: tuple[str, ...]
    categories: frozenset[str]
    settings: StudySettings
    folds: Folds
    continuous: frozenset[str] = frozenset()
    sampling: Sampling = Sampling()
    clusters: Clusters | None = None
    copy: RowCopy | None = None
    journal: Journal = field(default_factory=Journal)
    summed: list[int] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        table: Table,
        roles: Mapping[str, list[str]],
        settings: StudySettings,
        *,
        numeric: Iterable[str],
        categorical: Names,
        continuous: Names = (),
        cluster: str | None = None,
        weights: str | None = None,
        asked: object = None,
    ) -> "Study":
        """Check the columns given for each role. The roles in `numeric` take no categories.

        A `cluster` or `weights` takes one pass over those columns. They may have a role too.
        `asked` is whatever else the fit was given, by which a checkpoint is known.
        """
        role_of: dict[str, str] = {}
        for role, names in roles.items():
            for name in names:
                if name in role_of:
                    raise InputError(
                        f"Column {name!r} is given as `{role_of[name]}` and as `{role}`."
                    )
                role_of[name] = role
        coded, amounts = as_names(categorical), frozenset(as_names(continuous))
        sampling = Sampling(_one_name("cluster", cluster), _one_name("weights", weights))
        engine.require_columns([*role_of, *coded, *amounts, *sampling.columns], table.columns)
        for name in amounts.intersection(coded):
            raise InputError(f"Column {name!r} is given as `categorical` and as `continuous`.")
        if sampling.weights is not None and table.kinds[sampling.weights] == "text":
            raise InputError(f"Column {sampling.weights!r} is text, but `weights` must be numeric.")
        categories = {name for name in role_of if name in coded or table.kinds[name] == "text"}
        for role in numeric:
            for name in categories.intersection(roles[role]):
                why = _first_word(table, name) if table.kinds[name] == "text" else ""
                raise InputError(
                    f"Column {name!r} is categorical, but `{role}` must be numeric.{why}"
                )

        def identity() -> dict[str, object]:
            data = engine.columns_digest(table, list(dict.fromkeys([*role_of, *sampling.columns])))
            options = vars(settings) | {"random_state": None}
            given = roles, sorted(categories), sorted(amounts), sampling.cluster, sampling.weights
            return {"the data": data, "the settings": tokenize(options, given, asked)}

        journal = Journal.of("study", identity, settings.random_state)
        folds = Folds(settings.n_folds or _USUAL_FOLDS, journal.seed)
        study = cls(
            table, tuple(role_of), frozenset(categories), settings, folds, amounts, sampling
        )
        study = replace(study, journal=journal)
        return study._with_sampling_found() if sampling.columns else study

    def clustered_by(self, name: str, keys: Array) -> "Study":
        """`keys` are the column's `lowest_keys`."""
        sampling = replace(self.sampling, cluster=name)
        return replace(self, sampling=sampling, clusters=Clusters.of(name, keys))

    def _with_sampling_found(self) -> "Study":
        sampling = self.sampling
        count, weight, keys = replace(self, names=()).total("sampling", _sampled, _both_sampled)
        if not count:
            lacking = "a positive weight" if sampling.weights else "a cluster"
            raise InputError(f"No row has {lacking} ({', '.join(map(repr, sampling.columns))}).")
        if not np.isfinite(weight):
            raise InputError(f"The weights in {sampling.weights!r} overflow. Rescale them.")
        clusters = None if sampling.cluster is None else Clusters.of(sampling.cluster, keys)
        sampling = replace(sampling, mean_weight=float(settled(weight / count)))
        return replace(self, sampling=sampling, clusters=clusters)

    @property
    def row_bytes(self) -> int:
        """Working memory for a few copies of a row."""
        return 32 * (len(self.names) + len(self.sampling.columns) + 2)

    def total(
        self,
        name: str,
        visit: Callable[[Batch], Total],
        combine: Callable[[Total, Total], Total] = engine.add_up,
    ) -> Total:
        """`visit` of the complete rows of every block, combined in row order. One pass.

        It has only as many tasks as have room for the largest of the `summed`.
        """

        def one_pass() -> Total:
            size = max(self.summed, default=0)
            tasks = engine.current_plan().count_summing_tasks(size, _TILE_BYTES + 2 * size)
            return self.write_rows(name, visit, combine, tasks)

        return self.journal.step(name, one_pass)

    def write_rows(
        self,
        name: str,
        visit: Callable[[Batch], Total],
        combine: Callable[[Total, Total], Total] = engine.add_up,
        most_tasks: int | None = None,
    ) -> Total:
        """As `total`, for a `visit` that writes to scratch, so that its result does not last."""
        tasks = most_tasks or engine.current_plan().count_tasks()
        if self.copy is not None:
            return self.copy.fold(name, visit, combine, tasks)
        parts = self._scan(name, lambda blocks: engine.combined(map(visit, blocks), combine), tasks)
        with np.errstate(over="ignore", invalid="ignore"):  # as in tasks: callers check the total
            found: Total = engine.combined(parts, combine)
        return found

    def accumulated(
        self, name: str, add: Callable[[dict[Key, Total], Batch], None], size: int
    ) -> dict[Key, Total]:
        """As `total`, for arrays of `size` bytes in all: too large to be made for every block.

        `add` puts a block into its task's dict, which starts empty.
        """

        def on_task(blocks: Iterable[Batch]) -> dict[Key, Total]:
            sums: dict[Key, Total] = {}
            for block in blocks:
                add(sums, block)
            return sums

        def one_pass() -> dict[Key, Total]:
            tasks = engine.current_plan().count_summing_tasks(size, _TILE_BYTES)
            first, *later = self._scan(name, on_task, tasks)
            for key, sums in (item for part in later for item in part.items()):
                if first.setdefault(key, sums) is not sums:
                    _add_in_place(first[key], sums)
            return first

        assert self.copy is None
        return self.journal.step(name, one_pass)

    def _scan(
        self, name: str, on_task: Callable[[Iterable[Batch]], Total], most_tasks: int
    ) -> list[Total]:
        complete = partial(_complete, self.names, self.sampling, self.settings.missing == "drop")
        names = dict.fromkeys([*self.names, *self.sampling.columns])
        return self.table.scan_rows(
            name, lambda read: on_task(starmap(complete, read)), names, most_tasks, self.row_bytes
        )

    def require_room(self, purpose: str, *, summed: int = 0, held: int = 0, later: int = 0) -> None:
        """Refuse a fit whose passes add up `summed` bytes, or that holds `held` between them.

        Work on the total takes `later` bytes more.
        """
        if summed:
            self.require_room_to_accumulate(purpose, summed, later, copies=2)
            self.summed.append(summed)
        engine.current_plan().require(held, purpose)
        note_need(held)

    def require_room_to_accumulate(
        self, purpose: str, size: int, later: int, copies: int = 0
    ) -> None:
        """For one task, with sums of `size` and so many further `copies`; then for `later`."""
        plan = engine.current_plan()
        working = plan.bytes_of_blocks(_TILE_BYTES + copies * size, 1)
        if plan.on_cluster:
            plan.require(2 * size + working, purpose)
            working = size  # a copy travels
        needed = size + int(max(working, later, self.journal.copies(size)))
        plan.require_more(needed, purpose)
        note_need(needed)


def _one_name(role: str, given: object) -> str | None:
    if given is not None and not isinstance(given, str | int):
        raise InputError(f"{role} must be the name of one column, not a {type(given).__name__}.")
    return None if given is None else str(given)


def _sampled(rows: Batch) -> tuple[int, float, Array]:
    keys = np.empty(0) if rows.clusters is None else lowest_keys(rows.clusters)
    return len(rows), float(rows.weights_or_ones.sum()), keys


def _both_sampled(
    first: tuple[int, float, Array], second: tuple[int, float, Array]
) -> tuple[int, float, Array]:
    return first[0] + second[0], first[1] + second[1], lowest_keys(first[2], second[2])


def _add_in_place(total: Any, more: Any) -> None:
    """For arrays, or tuples of them."""
    if isinstance(total, tuple):
        for pair in zip(total, more, strict=True):
            _add_in_place(*pair)
    else:
        with np.errstate(over="ignore", invalid="ignore"):  # as in tasks
            total += more


def _complete(
    names: Iterable[str], sampling: Sampling, drop_missing: bool, block: Block, start: int
) -> Batch:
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
    rows = sampling(rows.where(complete))
    return replace(rows, columns={name: rows[name] for name in names})


def _first_word(table: Table, name: str) -> str:
    """Where a column of text is no number, since one such cell is enough to make it text."""

    def find(block: Mapping[str, Any], start: int) -> str | None:
        cells = block[name].to_pandas().dropna()
        words = cells[pd.to_numeric(cells, errors="coerce").isna()]
        return next(
            (f" Row {start + at + 1:,} holds {word!r}." for at, word in words.items()), None
        )

    return table.fold_rows("check", find, [name], lambda first, _: first, row_bytes=200) or ""
