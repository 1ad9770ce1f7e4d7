"""Lines that read as edges, but may be a header, a count, a footer or a slip."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from streamsvd.ingest.parts import Parsed
from streamsvd.ingest.pipeline import Prepared
from streamsvd.kernels.spans import Array, cut
from streamsvd.readers.edges.names import looks
from streamsvd.readers.edges.options import EdgeOptions
from streamsvd.readers.edges.samples import EdgeSource
from streamsvd.readers.text.lines import line_error
from streamsvd.readers.text.numbers import is_number
from streamsvd.runtime.scheduler import run

# A sample in which `_RARE_FOR_NUMBERS` is a few edges, and the files whose ends are checked.
_SAMPLED_EDGES, _MOST_FILES = 2000, 4
# The shares of edges that touch no other, up to which one more at the top or the end is odd.
_RARE_FOR_NAMES, _RARE_FOR_NUMBERS = 0.25, 0.002


@dataclass(frozen=True)
class _File:
    """One file's place among the loaders, and its number of edges."""

    source: EdgeSource
    loaders: range
    records: int


def refuse_words_among_numbers(sources: Sequence[EdgeSource], parsed: Parsed) -> None:
    """A few words in a column of integers would turn every id into text."""
    records = parsed["counts"]["records"]
    for kind in ("text ids 0", "text ids 1"):
        words = parsed["counts"].get(kind, 0)
        if not (0 < words <= 2 * len(sources) + records // 1000 and 2 * words < records):
            continue
        file, number, text = parsed["examples"][kind]
        at = [str(source.layout.file) for source in sources].index(file)
        line = number - sources[at].layout.lines_before
        drop, keep = "Correct or remove it.", ""
        if line == 1 and not sources[at].sample.names:
            drop, keep = "If it is a header, pass header=True.", ", header=False"
        elif line >= parsed["files"][at]["lines"] - parsed["files"][at]["blank_lines"]:
            drop, keep = "If it is a footer or a total, pass skip_footer=1.", ", skip_footer=0"
        problem = f"All but {words:,} of a column's {records:,} ids are whole numbers. {drop}"
        raise line_error(
            file, number, text, f"{problem} If it is an edge, pass mixed_ids=True{keep}."
        )


def refuse_strays(
    prepared: Prepared,
    sources: Sequence[EdgeSource],
    counts: Sequence[Mapping[str, int]],
    options: EdgeOptions,
) -> None:
    """Ask about the first and last lines of text files, given what the parser counted in each."""
    graph, files, start = _Nodes(prepared), [], 0
    for source, count in zip(sources, counts, strict=True):
        loaders = range(start, start := start + count["parts"])
        files += [_File(source, loaders, count["records"])] if loaders else []
    # Of many files, some line would stand alone by chance, and they were written alike.
    files = files if len(files) <= _MOST_FILES else [*files[: _MOST_FILES - 1], files[-1]]
    suspects = [(file, 0) for file in files if _may_have_header(file.source, options)]
    tops = [file.source.sample.rows[:1] for file, _ in suspects]
    if len(tops) > 1 and tops.count(tops[0]) == len(tops) and sources[0].text_bytes:
        raise _question(suspects[0][0], 0, "Every file starts with the same row")
    if options.skip_footer is None:
        suspects += [(file, -1) for file in files if not file.source.structure]
    lines = [(file.loaders[end], end) for file, end in suspects]
    edges, alone = run("check", partial(graph.alone, lines), [None])[0]
    for (file, end), edge, is_alone in zip(suspects, edges, alone, strict=True):
        ids = graph.names(edge)
        row = f"the {'last' if end else 'first'} row, {ids[0]!r} and {ids[1]!r},"
        # Only at the top, since the last edge of a path has ids like its counts.
        if not end and _starts_with_counts(file, prepared.shape[0]):
            raise _question(file, end, f"The numbers in {row} may count the nodes and the edges")
        if is_alone and _is_odd(graph, file, ids, end):
            raise _question(file, end, f"The ids in {row} occur nowhere else")


def _may_have_header(source: EdgeSource, options: EdgeOptions) -> bool:
    return options.header == "auto" and not (source.sample.names or source.structure)


def _starts_with_counts(file: _File, n_nodes: int) -> bool:
    rows, edges = file.source.sample.rows, file.records - 1
    if edges < 3 or not (rows and all(value.isdecimal() for value in rows[0])):
        return False
    nodes, *counts = map(int, rows[0])
    return nodes >= max(n_nodes - 2, 3) and any(edges in (count, 2 * count) for count in counts)


def _is_odd(graph: "_Nodes", file: _File, ids: Sequence[str], end: int) -> bool:
    """Whether an edge that touches no other is unlike the rest, or such edges are rare."""
    named = not all(map(is_number, ids))
    rows, columns = file.source.sample.rows[1 : file.records - 1], file.source.columns.ids
    if named and len(rows) > 1 and looks(ids[0]) not in {looks(row[columns[0]]) for row in rows}:
        return True
    if end and file.records > 20 and ids[0] == ids[1] in ("0", "-1"):  # an end marker
        return True
    # A small file may well end with a pair of its own, as may one whose nodes are numbered in turn.
    if file.records <= (20 if end else 3 - named) or (end and graph.has_no_gaps):
        return False
    if end and not named:
        largest = max(abs(float(name.replace(",", "."))) for name in ids)
        if 2 * largest < min(graph.prepared.shape):
            return False  # too small to be a count or a total
    share = run("check", graph.share_alone, [None])[0]
    return share <= (_RARE_FOR_NAMES if named and not end else _RARE_FOR_NUMBERS)


def _question(file: _File, end: int, problem: str) -> Exception:
    drop, keep = ("skip_footer=1", "skip_footer=0") if end else ("header=True", "header=False")
    return file.source.sample.question(
        f"{problem}.",
        f"If it is {'a footer or a total' if end else 'a header or a count'}, pass {drop}.",
        f"If it is an edge, pass {keep}.",
    )


@dataclass(frozen=True)
class _Nodes:
    """The parsed edges as pairs of nodes. The columns of a bipartite graph follow its rows."""

    prepared: Prepared

    @property
    def shift(self) -> int:
        return self.prepared.shape[0] if "col_ids" in self.prepared.ids else 0

    @property
    def has_no_gaps(self) -> bool:
        """Whether the ids are consecutive integers, or nearly."""
        return all(
            ids.dtype.kind == "i"
            and 0.9 * (int(ids.read(n - 1, n)[0]) - int(ids.read(0, 1)[0])) < n
            for ids in self.prepared.ids.values()
            for n in ids.shape
        )

    def names(self, edge: Array) -> list[str]:
        rows = self.prepared.ids["row_ids"]
        sides = (rows, int(edge[0])), (self.prepared.ids.get("col_ids", rows), edge[1] - self.shift)
        return [str(ids.read(at, at + 1)[0]) for ids, at in sides]

    def alone(self, lines: Sequence[tuple[int, int]], _: None) -> tuple[Array, Array]:
        """The first (0) or last (-1) edge of some loaders, and whether each touches no other."""
        edges = np.zeros((len(lines), 2), np.int64)
        for at, (loader, end) in enumerate(lines):
            for rows, columns, _weights in self.prepared.loaders[loader]():
                edges[at] = rows[end], columns[end] + self.shift
                if end == 0:
                    break
        return edges, self._untouched(edges)

    def share_alone(self, _: None) -> float:
        """About what share of the edges, but for one, touch no other."""
        step = max(int(sum(self.prepared.counts)) // _SAMPLED_EDGES, 1)
        edges = np.concatenate([block[:, step // 2 :: step].T.copy() for block in self._blocks()])
        return (int(self._untouched(edges).sum()) - (step == 1)) / max(len(edges), 1)

    def _blocks(self) -> Iterator[Array]:
        for loader in self.prepared.loaders:
            for rows, columns, _ in loader():
                yield np.stack([rows, columns + self.shift])

    def _stored(self) -> Iterator[Array]:
        """Each node of the store that these edges join stands for one more edge."""
        for side, positions in enumerate(self.prepared.stored.values()):
            for span in cut(slice(0, positions.shape[0]), 1 << 16):
                yield positions.read(span.start, span.stop).astype(np.int64) + side * self.shift

    def _untouched(self, edges: Array) -> Array:
        nodes, places = np.unique(edges, return_inverse=True)
        places, seen = places.reshape(edges.shape), np.zeros(len(nodes), np.int64)
        allowed = 1 + (edges[:, :1] == edges[:, 1:])
        alone = np.ones(len(edges), bool)
        for block in chain(self._stored(), self._blocks()):
            if not alone.any():
                break
            found = block[np.isin(block, np.unique(edges[alone]))]
            seen += np.bincount(nodes.searchsorted(found), minlength=len(nodes))
            alone &= (seen[places] <= allowed).all(axis=1)
        return alone
