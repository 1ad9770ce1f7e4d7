"""What a store remembers of its edge lists, so that more can be appended by the same rules."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from streamsvd.errors import InputError, warn
from streamsvd.readers.edges.options import Column, EdgeOptions
from streamsvd.readers.text.files import InputFile, identity_of
from streamsvd.storage.group import Store

# Thousands of lines from each end. Stores hold hashes of this many, so it cannot change.
_SAMPLE_BYTES = 1 << 16
_COLUMNS = ("source", "target", "weight")
_STRUCTURES = {
    "undirected": "directed=False",
    "directed": "directed=True",
    "bipartite": "bipartite=True",
}
_IF_REAL = "Leave it out. If its edges did occur again, list them in another order."


@dataclass(frozen=True)
class IngestHistory:
    """The attribute ``history`` of docs/store-format.md."""

    structure: str
    has_weights: bool
    duplicates: str
    symmetrize: str
    columns: dict[str, Column | None]
    both_ways: int = 0
    files: list[dict[str, Any]] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, structure: str, has_weights: bool, options: EdgeOptions) -> "IngestHistory":
        columns = {name: getattr(options, name) for name in _COLUMNS}
        return cls(structure, has_weights, options.duplicates, options.symmetrize, columns)

    @property
    def options(self) -> EdgeOptions:
        return EdgeOptions(duplicates=self.duplicates, symmetrize=self.symmetrize)

    def continued(self, store: Store, dtype: np.dtype[Any]) -> "IngestHistory":
        """The history of `store` under these rules, which must mean what its own do."""
        earlier = self._earlier(store)
        differences = self._differences(earlier, store.attributes["report"])
        if dtype != (stored := store.attributes["dtype"]):
            differences.append(f"Its dtype is {stored}, not {dtype}: pass dtype={stored!r}.")
        if differences:
            heading = f"{store.location} was made with other options, so nothing was appended."
            raise InputError("\n".join([heading, *differences]))
        return replace(earlier, symmetrize=self.symmetrize)

    def _earlier(self, store: Store) -> "IngestHistory":
        if "history" in store.attributes:
            return IngestHistory(**store.attributes["history"])
        # Format version 1 has the options only if its input could be recognised again.
        report, saved = store.attributes["report"], store.attributes.get("source")
        weighted, repeats = "matrix/values" in store, report["merged_repeats"]
        if saved is None and weighted and repeats:
            raise InputError(
                f"{store.location} does not say by which rule its repeats were merged, so no "
                "append can be exact. Ingest everything again, with overwrite=True."
            )
        rules = self
        if saved is not None:
            given = {name: saved[name] for name in (*_COLUMNS, "duplicates", "symmetrize")}
            rules = IngestHistory.of(self.structure, self.has_weights, EdgeOptions(**given))
        # Where a rule gives values even to edges without weights, the store cannot tell.
        if rules.duplicates == "count" or not weighted:
            rules = replace(rules, has_weights=False)
        elif rules.duplicates != "sum" and rules.symmetrize != "sum":
            rules = replace(rules, has_weights=True)
        if saved is None and not weighted:
            rules = replace(rules, duplicates="auto", symmetrize="auto")
        return replace(rules, structure=report["structure"], both_ways=repeats)

    def _differences(self, earlier: "IngestHistory", report: dict[str, Any]) -> list[str]:
        if self.structure != earlier.structure:
            advice = _STRUCTURES[earlier.structure]
            return [f"It is {earlier.structure}, not {self.structure}: pass {advice}."]
        if self.has_weights and not earlier.has_weights:
            return ["Its edges had no weights, and the new ones do: pass weight=None."]
        found = []
        old, new = (
            rules.options.merging(rules.structure, rules.has_weights) for rules in (earlier, self)
        )
        if old.weighted and report.get("directions") == "added" and new.directions == "sum":
            old = replace(old, directions="sum")  # which answers the question for good
        if earlier.has_weights and not self.has_weights:
            found.append("Its edges had weights, and the new ones have none.")
        elif old != new:
            found += [
                f"It has {name}={getattr(earlier, name)!r} and this has {name}={given!r}."
                for name in ("duplicates", "symmetrize")
                if getattr(earlier, name) != (given := getattr(self, name))
            ]
        for name in _COLUMNS:
            was, now = earlier.columns[name], self.columns[name]
            comparable = type(was) is type(now) and "auto" not in (was, now)
            if comparable and str(was).casefold() != str(now).casefold():
                found.append(f"It has {name}={was!r} and this has {name}={now!r}.")
        return found

    def with_input(
        self, files: Sequence[InputFile], identity: dict[str, Any] | None
    ) -> "IngestHistory":
        """Files are remembered one by one, and a frame by its `identity`."""
        known = [_remembered(file) for file in files]
        batch = [identity["inputs"]] if identity and not files else []
        return replace(self, files=self.files + known, batches=self.batches + batch)

    def as_json(self, earlier: Store | None) -> dict[str, Any]:
        return asdict(replace(self, batches=sorted({*self.batches, *_batches(earlier)})))


def require_appendable(store: Store) -> None:
    structure = store.attributes.get("report", {}).get("structure")
    has_two_sides = not store.attributes.get("shared_ids")  # as it may, if ids were replaced
    if structure not in _STRUCTURES or has_two_sides != (structure == "bipartite"):
        raise InputError(f"{store.location} was not made from an edge list, so none can join it.")


def require_new_frame(store: Store, identity: dict[str, Any] | None) -> None:
    if identity and identity["inputs"] in _batches(store):
        raise InputError(f"{store.location} has the edges of this frame already. {_IF_REAL}")


def unseen_files(store: Store, files: Sequence[InputFile]) -> list[InputFile]:
    """Leave out the files that `store` has read. A copy of one, or a longer one, is an error."""
    batches, read = _batches(store), store.attributes.get("history", {}).get("files", [])
    versions = {(seen["name"], seen["version"], seen["size"]) for seen in read}

    def is_batch(some: Sequence[InputFile]) -> bool:
        return bool(batches) and (identity_of(some, {}) or {}).get("inputs") in batches

    def is_known(file: InputFile) -> bool:
        return bool(file.version and (str(file), file.version, file.size) in versions)

    # A store of format version 1 knows its files only as one list, which may lead this one.
    n_leading = next((n for n in range(len(files), 0, -1) if is_batch(files[:n])), 0)
    unseen = [file for file in files[n_leading:] if not (is_known(file) or is_batch([file]))]
    _refuse_copied_or_grown(store, read, unseen)
    if n_left := len(files) - len(unseen):
        first = next(file for file in files if file not in unseen)
        which = f"{n_left} files, from {first}," if n_left > 1 else first
        warn(f"{store.location} has read {which} already, so those edges were not added again.")
    return unseen


def _refuse_copied_or_grown(
    store: Store, read: Sequence[dict[str, Any]], files: Sequence[InputFile]
) -> None:
    latest, by_size = {}, dict[int, list[dict[str, Any]]]()
    for one in read:
        latest[one["name"]] = one
        by_size.setdefault(one["size"], []).append(one)
    for file in filter(lambda file: file.size, files):
        for twin in by_size.get(file.size or 0, []):
            if _starts_with(file, twin):
                raise InputError(
                    f"{file} has the size, the start and the end of {twin['name']}, which "
                    f"{store.location} has read already. {_IF_REAL}"
                )
        seen = latest.get(str(file))
        if seen and seen["sample"] and seen["size"] < file.size and _starts_with(file, seen):
            raise InputError(
                f"{file} has grown since {store.location} read its first {seen['size']:,} bytes. "
                "Append the new lines from a file of their own, or ingest everything again, with "
                "overwrite=True."
            )


def _starts_with(file: InputFile, seen: dict[str, Any]) -> bool:
    return bool(seen["sample"] and seen["sample"] == _sample(file, seen["size"]))


def _batches(store: Store | None) -> set[str]:
    if store is None:
        return set()
    history, source = store.attributes.get("history", {}), store.attributes.get("source")
    whole = [source["inputs"]] if source and not history.get("files") else []
    return {*history.get("batches", []), *whole}


def _remembered(file: InputFile) -> dict[str, Any]:
    sample = _sample(file, file.size) if file.size else None
    return {"name": str(file), "size": file.size, "version": file.version, "sample": sample}


def _sample(file: InputFile, size: int) -> str | None:
    """A hash of both ends of the first `size` bytes. One of all would slow every ingest."""
    if not file.location.sends_parts:
        return None
    head = file.location.read(0, min(size, _SAMPLE_BYTES))
    tail = file.location.read(max(size - _SAMPLE_BYTES, len(head)), size)
    return hashlib.sha256(head + tail).hexdigest()[:32]
