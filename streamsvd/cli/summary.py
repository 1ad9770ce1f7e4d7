"""What every command prints at its end: what it read, found and wrote, and how long it took."""

import time
from collections.abc import Mapping, Sequence

import click

from streamsvd.cli.common import aligned, say
from streamsvd.operators.base import Operator
from streamsvd.operators.table.rows import some
from streamsvd.operators.table.table import Table
from streamsvd.storage.arrays import Panel
from streamsvd.storage.ids import Positions

Facts = Mapping[str, object]
# The names that fit on a line.
_MOST_NAMES = 8
_REMARKABLE = {
    "loops": "loop{}",
    "merged_repeats": "repeat{} merged",
    "bad_lines": "bad line{} skipped",
}


def summarise(
    read: Facts,
    found: Facts | str,
    outputs: Mapping[str, str | None],
    passes: int = 0,
    keep_with: str | None = "-o FILE",
) -> None:
    """`outputs` say what each file holds. If there is none, `keep_with` is the way to get one."""
    wrote = [f"{path} ({what})" for what, path in outputs.items() if path]
    if not wrote:
        wrote = ["nothing" + f": give {keep_with} to keep the result" * bool(keep_with)]
    seconds = time.perf_counter() - click.get_current_context().meta["began"]
    took = duration(seconds)
    if passes:
        took += ", with " + _counted(passes, "pass{} over the data", "es")
    width = max(map(len, [*read, "wrote", *([] if isinstance(found, str) else found)]))
    endings = [*({"wrote": line} for line in wrote), {"took": took}]
    parts = [
        aligned(read, width),
        found if isinstance(found, str) else aligned(found, width),
        "\n".join(aligned(line, width) for line in endings),
    ]
    say("\n\n".join(filter(None, parts)))


def what_was_read(
    inputs: Sequence[str], A: Operator | None = None, ignored: Sequence[str] = ()
) -> dict[str, str]:
    """The `inputs`, and the size, ids and unused columns of the matrix that they hold."""
    facts = {"read": some(inputs, 3)}
    if A is None:
        return facts
    report = A.report
    facts |= _size(A) | {"ids": _ids(A)}
    if "graph" not in facts:
        report.pop("loops", None)
    if counts := [
        _counted(report[key], words) for key, words in _REMARKABLE.items() if report.get(key)
    ]:
        facts["also"] = ", ".join(counts)
    return facts | ignored_columns(
        [*report.get("ignored_columns", ()), *_text_columns(A), *ignored]
    )


def _text_columns(A: Operator) -> list[str]:
    """Those of a table, which its matrix leaves out."""
    return [name for name in A.columns if A.kinds[name] == "text"] if isinstance(A, Table) else []


def ignored_columns(names: Sequence[object]) -> dict[str, str]:
    return {"ignored columns": some([*map(str, names)], _MOST_NAMES)} if names else {}


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else "{} h {} min".format(*divmod(minutes, 60))


def _size(A: Operator) -> dict[str, str]:
    rows, columns = A.shape
    if (structure := A.report.get("structure")) in ("directed", "undirected"):
        edges = _counted(A.report["edges"], "edge{}" if A.traits.unweighted else "weighted edge{}")
        return {"graph": ", ".join([structure, _counted(rows, "node{}"), edges])}
    shape = _counted(rows, "row{}") + " x " + _counted(columns, "column{}")
    if isinstance(A, Table):
        return {"table": f"{shape} of numbers"}
    if entries := A.source.facts().get("entries"):
        shape += f", {entries} entries" + ", all 1" * A.traits.unweighted
    return {"matrix": shape}


def _ids(A: Operator) -> str:
    rows, columns = map(_kind_of_ids, (A.row_labels, A.col_labels))
    kinds = rows if rows == columns else f"{rows} for rows, {columns} for columns"
    names = A.report.get("id_columns")
    return kinds + (", from the columns {} and {}".format(*names) if names else "")


def _kind_of_ids(ids: Panel) -> str:
    if isinstance(ids, Positions):
        return "positions from 0"
    return {"i": "integers", "u": "integers", "f": "numbers", "M": "dates"}.get(
        ids.dtype.kind, "text"
    )


def _counted(count: int, words: str, plural: str = "s") -> str:
    """The `plural` ending goes in the braces of `words`."""
    return f"{count:,} {words.format(plural * (count != 1))}"
