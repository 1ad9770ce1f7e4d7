"""New edges join a store, as if one ingest had read everything."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamsvd.errors import InputError, StoreError
from streamsvd.ingest.joining import Joined, StoredAlready
from streamsvd.ingest.pipeline import (
    Prepared,
    Recipe,
    Sorted,
    ids_at,
    is_mirrored,
    sort_prepared,
)
from streamsvd.ingest.shifted import Shift, Shifted
from streamsvd.ingest.sorting import Merging, RepeatedEntry, Sorter, sort_sizes
from streamsvd.ingest.stages import Stages
from streamsvd.kernels.spans import Array
from streamsvd.runtime.memory import return_freed_memory
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.storage.arrays import Panel
from streamsvd.storage.group import Store, StoreWriter, write_store
from streamsvd.storage.ids import write_ids
from streamsvd.storage.tiles import KIND, describe_matrix, read_tiles

# The arrays that results and fits go on reading.
_OF_NODES = r"(row|col)_ids.*|.*/(counts|sums)"
_NOT_READ_AGAIN = r"(row|col)_ids.*|.*/sums"
_AGAIN = "Ingest everything again, with overwrite=True."


def append_to(earlier: Store, recipe: Recipe) -> Store:
    """Replace the store with one that has the entries of `recipe` too.

    Its `Prepared` numbers the stored ids with the new ones, and has the store's whole history.
    """
    place = earlier.location
    sort_sizes(recipe.records, recipe.merging)  # refuses too low a memory limit
    require_space(recipe.scratch_bytes + 24 * sum(earlier.attributes["shape"]), "This append")
    with write_store(place, KIND, overwrite=True) as writer, Scratch("ingest") as folder:
        if Store(place).attributes != earlier.attributes:
            raise StoreError(f"Another writer has just changed {place}. Append again.")
        # Only now has the room been freed that a killed append left in use.
        require_space(earlier.nbytes + recipe.store_bytes, "The larger store", place)
        stages = Stages(folder)
        prepared = recipe.prepare(stages)
        earlier.copy_out(_OF_NODES)
        for array in (earlier[name] for name in earlier if re.fullmatch(_NOT_READ_AGAIN, name)):
            array.release_pages(range(array.n_chunks))
        try:
            _build(writer, earlier, recipe, prepared, stages)
        except RepeatedEntry as repeat:
            pair = ids_at(prepared, repeat.args)
            raise InputError(
                f"The pair {pair} is in {place} {_objection(recipe.merging)}"
            ) from None
    return_freed_memory()
    return Store(place, KIND)


def _build(
    writer: StoreWriter, earlier: Store, recipe: Recipe, prepared: Prepared, stages: Stages
) -> None:
    merging, n_stored = recipe.merging, earlier["matrix/entries"].shape[0]
    new = sort_prepared(prepared, merging, stages, n_stored)
    capacity, _ = sort_sizes(n_stored // (1 + merging.symmetric) + new.distinct, merging)
    sorter, rule = replace(new.sorter, capacity=capacity), _rule(merging)
    places = prepared.stored["row_ids"], prepared.stored.get("col_ids", prepared.stored["row_ids"])
    shifts = list(map(Shift.of, places, prepared.shape, sorter.tile))

    for name, runs in new.orientations.items():
        transpose = name == "transpose"
        rows, columns = shifts[::-1] if transpose else shifts
        with stages.timed("count"):
            stored = _shifted(earlier, name, rows, columns, sorter.T if transpose else sorter)
            joined = Joined.of(stored, runs, rule)
        if not transpose:
            if (overlap := joined.shared).example and rule == "error":
                raise RepeatedEntry(*overlap.example)
            report, both_ways = _summary(earlier, prepared, new, overlap)
        with stages.timed("write"):
            halve = merging.weighted and report.get("directions") == "mirrored"
            folder = stages.fresh_folder("write")
            replace(joined, halve=halve).write(writer, recipe.dtype, folder, transpose)
    with stages.timed("write"):
        for name, ids in prepared.ids.items():
            write_ids(writer, name, ids)

    report["seconds"] = stages.seconds
    describe_matrix(
        writer, prepared.shape, recipe.dtype, report=report, shared_ids=len(prepared.ids) == 1
    )
    # With no source, a read of the first files alone cannot take this store for theirs.
    writer.attributes |= {"history": prepared.history | {"both_ways": both_ways}, "source": None}


def _shifted(store: Store, name: str, rows: Shift, columns: Shift, sorter: Sorter) -> Shifted:
    tiles = read_tiles(store, name, cached=False)
    if tiles.values is not None:
        tiles = replace(tiles, values=_stored_values(store, name, sorter.merging))
    keys = [f"{name}/{array}" for array in ("entries", "values", "repeats")]
    return Shifted(tiles, rows, columns, sorter, [store[key] for key in keys if key in store])


def _rule(merging: Merging) -> str:
    """How a stored value and a new one combine, or ``"error"`` if they are not enough."""
    if merging.directions is None or not merging.weighted:
        return merging.repeats
    agree = merging.repeats == merging.directions.replace("auto", "sum") != "mean"
    return merging.repeats if agree else "error"


def _objection(merging: Merging) -> str:
    if merging.repeats == "error":
        return (
            "already. To allow repeats, ingest everything again with duplicates='last', 'mean', "
            "'max', 'sum' or 'count', and overwrite=True."
        )
    if merging.directions is None:
        return f"as a mean of repeats whose number was not kept, so no mean can be exact. {_AGAIN}"
    return (
        f"already, and symmetrize={merging.directions!r} needs the weight of each direction, "
        f"which a store does not keep. {_AGAIN}"
    )


def _summary(
    earlier: Store, prepared: Prepared, new: Sorted, overlap: StoredAlready
) -> tuple[dict[str, Any], int]:
    """The report of everything, and a bound on the edges that are listed both ways alike."""
    before, merging = earlier.attributes["report"], new.sorter.merging
    new_loops, shared_loops = (new.diagonal, overlap.loops) if len(prepared.ids) == 1 else (0, 0)
    shared = (overlap.entries - shared_loops) // (1 + merging.symmetric)
    new_edges = new.distinct - new_loops
    report = before | prepared.report
    report["edges"] = before["edges"] + new_edges - shared
    report["loops"] = before["loops"] + new_loops - shared_loops
    report["merged_repeats"] = report["records"] - report["edges"] - report["loops"]
    report["appends"] = before.get("appends", 0) + 1
    report.pop("resumed_after", None)
    directions = report.pop("directions", "added")
    if merging.directions != "auto":
        return report, 0

    name, both_ways = report["last_appended"], prepared.history["both_ways"] + new.mirrored + shared
    if not before["edges"]:
        directions = "mirrored" if is_mirrored(new.mirrored, new_edges, name) else "added"
    elif merging.weighted and directions == "mirrored" and new.mirrored < new_edges:
        raise InputError(
            f"Every edge of {earlier.location} was listed in both directions with one weight, and "
            f"so counts once. In {name}, {new_edges - new.mirrored:,} of {new_edges:,} edges are "
            "not. List them both ways too, or ingest everything again with symmetrize= and "
            "overwrite=True."
        )
    elif merging.weighted and directions == "added" and 2 * both_ways >= report["edges"]:
        raise InputError(
            f"In {earlier.location} the two directions of an edge add. With {name}, half of the "
            "edges or more may be listed both ways with one weight, and such edges may be meant "
            "to count once.\nIf the two directions should still add, pass symmetrize='sum'."
        )
    return report | {"directions": directions}, both_ways


def _stored_values(store: Store, name: str, merging: Merging) -> Panel:
    values = store[f"{name}/values"]
    if not merging.keeps_counts:
        return _StoredValues(values, None)
    if f"{name}/repeats" in store:
        return _StoredValues(values, store[f"{name}/repeats"])
    # 0 stands for a count that is not known.
    return _StoredValues(values, int(store.attributes["report"]["merged_repeats"] == 0))


@dataclass(frozen=True)
class _StoredValues:
    """Stored values in the columns of sorted runs: with their `counts`, if they are means."""

    values: Panel
    counts: Panel | int | None
    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[0], 1 if self.counts is None else 2

    def read(self, start: int, stop: int) -> Array:
        rows, counts = np.empty((stop - start, self.shape[1])), self.counts
        rows[:, 0] = self.values.read(start, stop)
        if counts is not None:
            rows[:, 1] = counts if isinstance(counts, int) else counts.read(start, stop)
        return rows
