"""What every sparse reader shares: the store and its reuse, the checkpoint, and the sort."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from streamsvd.errors import InputError
from streamsvd.ingest.runs import Runs
from streamsvd.ingest.sorting import Block, Loader, Merging, RepeatedEntry, Sorter, sort_sizes
from streamsvd.ingest.stages import Stages, batches
from streamsvd.ingest.writing import write_tiles
from streamsvd.panels.rearranging import are_two_sides
from streamsvd.runtime.checkpoint import checkpoint
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import return_freed_memory
from streamsvd.runtime.scheduler import job
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store, StoreWriter, write_store
from streamsvd.storage.ids import write_ids
from streamsvd.storage.manifest import is_store
from streamsvd.storage.placing import require_writable
from streamsvd.storage.tiles import KIND, MAX_NODES, describe_matrix, tile_shape

StorePath = str | os.PathLike[str] | Location | None


@dataclass(frozen=True)
class Prepared:
    """Entries that are ready to be sorted.

    `counts` has the entries of each loader, or a guess. `ids` holds ``row_ids`` and, unless they
    serve the columns too, ``col_ids``. The parse stage's files go once the loaders have run.
    In an append, `stored` has the positions among `ids` of those that the store had.
    """

    shape: tuple[int, int]
    loaders: Sequence[Loader]
    counts: Sequence[float]
    report: dict[str, Any] = field(default_factory=dict)
    ids: dict[str, Panel] = field(default_factory=dict)
    history: dict[str, Any] = field(default_factory=dict)
    stored: dict[str, Panel] = field(default_factory=dict)


class Sorted(NamedTuple):
    """The runs of each orientation that a store keeps, and counts of what they were made from.

    `distinct` entries remain of the `records`. Of those, some are on the `diagonal`, and some are
    `mirrored`: listed both ways with one weight.
    """

    sorter: Sorter
    orientations: dict[str, Runs]
    records: int
    distinct: int
    diagonal: int
    mirrored: int


@dataclass(frozen=True)
class Recipe:
    """All that a reader has found out about its input, short of reading it.

    `records` and `text_bytes`, the size of ids that are not integers, are guesses. Repeats make
    the real sizes smaller. `shape` is given if it is known.
    """

    prepare: Callable[[Stages], Prepared]
    merging: Merging
    dtype: np.dtype[Any]
    records: int
    text_bytes: float = 0
    shape: tuple[int, int] = (0, 0)

    @property
    def scratch_bytes(self) -> float:
        return self.records * (36 if self.merging.weighted else 12) + 2 * self.text_bytes

    @property
    def store_bytes(self) -> int:
        values = self.merging.weighted * self.dtype.itemsize + 4 * self.merging.keeps_counts
        entries = 2 * self.records * (4 + values)
        return entries + 16 * max(self.shape) + 8 * (self.shape[0] >> 16) * (self.shape[1] >> 16)


def ingest_blocks(
    shape: tuple[int, int],
    loaders: Sequence[Loader],
    *,
    n_entries: int | list[int],
    dtype: DTypeLike,
    ids: dict[str, Panel] | None = None,
    store: StorePath = None,
    overwrite: bool = False,
    gaps: bool = False,
) -> Store:
    """Sort blocks of entries into a store, or into scratch, within the memory limit.

    Each loader can be pickled and run again. It returns an iterable of ``(rows, columns,
    values)``, with positions from zero and None for values that are all 1. Repeats add.
    `n_entries`, in all or for each loader, may be a guess. `ids` is as in `Prepared`, and
    `gaps` as in `Merging`.
    """
    shape = int(shape[0]), int(shape[1])
    checked = [partial(_checked_blocks, loader, shape, gaps) for loader in loaders]
    counts = (
        n_entries if isinstance(n_entries, list) else [n_entries / len(loaders) for _ in loaders]
    )
    prepared = Prepared(shape, checked, counts, ids=ids or {})
    merging = Merging(weighted=True, gaps=gaps)
    recipe = Recipe(lambda _: prepared, merging, checked_dtype(dtype), int(sum(counts)), 0, shape)
    return ingest(lambda: recipe, None, store, overwrite)


def ingest(
    inspect: Callable[[], Recipe],
    identity: dict[str, Any] | None,
    store: StorePath,
    overwrite: bool,
    storage_options: dict[str, Any] | None = None,
) -> Store:
    """Build the matrix, or reuse the `store` that was built from the same `identity`.

    Input with no identity cannot be recognised again, so it is neither reused nor resumed.
    """
    place = None if store is None else Location.of(store, storage_options)
    if place is not None and is_store(place) and not overwrite:
        return _reusable(place, identity)
    with job("ingest"), ExitStack() as stack, ExitStack() as on_failure:
        if place is not None:
            require_writable(place, overwrite)
        recipe, temporary = inspect(), None
        sort_sizes(recipe.records, recipe.merging)  # refuses too low a memory limit
        saved = stack.enter_context(checkpoint("ingest", identity)) if identity else None
        if not (saved and saved.state):
            _require_room(recipe, place, saved.location if saved else None)
        if place is None:
            temporary = Scratch("matrix")
            on_failure.callback(temporary.remove)
            place = temporary.location / "store"
        with write_store(place, KIND, overwrite=overwrite) as writer:
            folder = saved.location if saved else stack.enter_context(Scratch("ingest"))
            stages = Stages(folder, saved)
            _build(writer, recipe, recipe.prepare(stages), stages)
            writer.attributes["source"] = identity
        on_failure.pop_all()
    if recipe.records > 1 << 20:
        return_freed_memory()
    return Store(place, KIND, temporary)


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    for allowed in map(np.dtype, ("float32", "float64")):
        try:
            if allowed == dtype:
                return allowed
        except TypeError:
            break
    raise InputError(f"dtype must be float32 or float64, not {dtype!r}.")


def require_supported(n_nodes: int) -> None:
    if n_nodes > MAX_NODES:
        raise InputError(f"A matrix can have {MAX_NODES:,} rows or columns, not {n_nodes:,}.")


def _reusable(place: Location, identity: dict[str, Any] | None) -> Store:
    store = Store(place)
    saved = store.attributes.get("source")
    if "appends" in store.attributes.get("report", {}):
        reason = "edges have been appended to it"
    elif identity is None or saved is None:
        reason = "whether it was made from this input cannot be told"
    elif differences := [name for name in identity if saved.get(name) != identity[name]]:
        reason = f"it differs in {', '.join(differences)}"
    else:
        return store
    raise InputError(f"{place} exists, and {reason}. Pass overwrite=True to replace it.")


def _require_room(recipe: Recipe, store: Location | None, work: Location | None) -> None:
    # By the time that the store is written, half of the scratch has been given back.
    together = recipe.scratch_bytes / 2 + recipe.store_bytes
    require_space(recipe.scratch_bytes, "This ingest", work)
    if store is not None:
        require_space(recipe.store_bytes, "The store", store)
    else:
        require_space(recipe.store_bytes if work else together, "This ingest")


def sort_prepared(
    prepared: Prepared, merging: Merging, stages: Stages, n_stored: int = 0
) -> Sorted:
    """The stages relabel and sort. The tiles suit a matrix with `n_stored` further entries."""
    shape, n_entries = prepared.shape, int(sum(prepared.counts))
    require_supported(max(shape))
    tile = tile_shape(*shape, n_entries * (1 + merging.symmetric) + n_stored)
    sorter = Sorter(shape, tile, merging, *sort_sizes(n_entries, merging))
    groups = [prepared.loaders[group] for group in batches(prepared.counts, sorter.capacity)]
    try:
        made = stages.run("relabel", partial(sorter.make_runs, groups), ["parse"])
        sorter = replace(sorter, tile=tuple(made["tile"]))  # that of the run which made the keys
        runs = Runs(stages.folder / "relabel", made["runs"], made["stride"], merging.value_columns)
        merged = stages.run("sort", partial(sorter.merge_runs, runs), ["relabel"])
    except RepeatedEntry as repeat:
        if not prepared.ids:
            raise
        raise InputError(
            f"The pair {ids_at(prepared, repeat.args)} is listed more than once. Say what repeats "
            "mean with duplicates='last', 'mean', 'max', 'sum' or 'count'."
        ) from None

    def orientation(*names: str) -> Runs:
        runs = [run for name in names for run in merged[name]]
        columns = merging.weighted + merging.keeps_counts
        return Runs(stages.folder / "sort", runs, merged["stride"], columns)

    orientations = {name: orientation(name) for name in ("matrix", "transpose")}
    distinct = orientations["matrix"].total
    if merging.symmetric:
        orientations = {"matrix": orientation("matrix", "transpose")}
    counts = made["records"], distinct, merged["diagonal"], merged["mirrored"]
    return Sorted(sorter, orientations, *counts)


def ids_at(prepared: Prepared, positions: Sequence[int]) -> tuple[object, ...]:
    """The ids of a row and a column."""
    row_ids = prepared.ids["row_ids"]
    sides = zip([row_ids, prepared.ids.get("col_ids", row_ids)], positions, strict=True)
    return tuple(ids.read(position, position + 1).tolist()[0] for ids, position in sides)


def _build(writer: StoreWriter, recipe: Recipe, prepared: Prepared, stages: Stages) -> None:
    shape, merging = prepared.shape, recipe.merging
    found = sort_prepared(prepared, merging, stages)
    mirrored = merging.directions == "auto" and is_mirrored(
        found.mirrored, found.distinct - found.diagonal, prepared.report.get("input")
    )
    with stages.timed("write"):
        write = partial(write_tiles, writer, found.sorter, halve=mirrored and merging.weighted)
        for name, runs in found.orientations.items():
            write(runs, recipe.dtype, stages.fresh_folder("write"), transpose=name == "transpose")
        for name, ids in prepared.ids.items():
            write_ids(writer, name, ids)

    loops = found.diagonal if len(prepared.ids) < 2 and shape[0] == shape[1] else 0
    report = prepared.report | {"edges": found.distinct - loops, "loops": loops}
    report["merged_repeats"] = found.records - found.distinct
    if merging.directions == "auto":
        report["directions"] = "mirrored" if mirrored else "added"
    if stages.resumed:
        report["resumed_after"] = stages.resumed[-1]
    report["seconds"] = stages.seconds
    describe_matrix(writer, shape, recipe.dtype, report=report, shared_ids=len(prepared.ids) == 1)
    if are_two_sides(*prepared.ids.values()):
        writer.attributes["two_sides"] = True
    if prepared.history:
        writer.attributes["history"] = prepared.history | {"both_ways": found.mirrored}


def is_mirrored(both_ways: int, edges: int, name: object) -> bool:
    """Whether every edge is listed in both directions with one weight. Most of them is a doubt."""
    if edges / 2 <= both_ways < edges:
        raise InputError(
            f"In {name}, {both_ways:,} of {edges:,} edges are listed in both directions with the "
            "same weight, and the others are not.\n"
            "If each edge should count once, pass symmetrize='max'.\n"
            "If the two directions should add, pass symmetrize='sum'.\n"
            "To keep the directions apart, pass directed=True."
        )
    return both_ways == edges


def _checked_blocks(loader: Loader, shape: tuple[int, int], gaps: bool) -> Iterator[Block]:
    for *positions, values in loader():
        rows, columns = (np.require(given, np.int64, ["C", "W"]) for given in positions)
        outside = (rows < 0) | (rows >= shape[0]) | (columns < 0) | (columns >= shape[1])
        faults = {f"lies outside the shape {shape}": outside}
        if values is not None:
            faults["is NaN or infinite"] = np.isinf(values) if gaps else ~np.isfinite(values)
            if np.iscomplexobj(values):
                raise InputError("Complex matrices are not supported.")
        for fault, found in faults.items():
            if found.any():
                place = f"row {rows[found.argmax()]}, column {columns[found.argmax()]}"
                raise InputError(f"The entry at {place} {fault}.")
        yield rows, columns, values
