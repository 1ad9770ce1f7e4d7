"""What the first lines of a text edge list say: its header, its columns and its kind of graph."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile

from streamsvd.errors import InputError
from streamsvd.readers.edges.options import (
    EdgeColumns,
    EdgeOptions,
    EdgeSource,
    is_usual_name,
    known_ends,
    refuse_unnamed_numbers,
    select_columns,
)
from streamsvd.readers.edges.records import RecordLayout
from streamsvd.readers.text import dialect
from streamsvd.readers.text.dialect import filled_width, is_number, split_fields
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Line, estimate_lines, head_lines, line_error

HASHTAG_ADVICE = "If ids can start with # or %, pass comments=None."

_SAMPLE_LINES, _SAMPLE_BYTES, _MOST_TITLES, _MOST_COMMENTS = 200, 1 << 21, 10, 100_000
_KONECT = re.compile(r"%\s*(sym|asym|bip)\s+([a-z]+)\s*")
_STRUCTURES = {"sym": "undirected", "asym": "directed", "bip": "bipartite"}
_NUMBERED_NAMES = re.compile(r"([^\W\d]+[ .-]?)(?:1\t\1[2]|a\t\1b|0\t\1[1]|i\t\1j)", re.IGNORECASE)
_COLUMN_WORD = re.compile(
    r"(\w+[ ._-])?(actor|author|character|customer|employee|friend|gene|id|item|name|node|person"
    r"|product|protein|user|vertex)",
    re.IGNORECASE,
)
_HEADER_ADVICE = "It may be a header or an edge. Pass header=True or header=False."
_LINE_ADVICE = "Correct it, or pass on_bad_lines='skip'."

Row = list[str]


@dataclass
class _Head:
    start: int = 0
    skipped: int = 0
    lines: list[Line] = field(default_factory=list)  # those that are neither comments nor blank
    passed_over: list[Counter[str]] = field(default_factory=list)  # before each of `lines`
    first: Line | None = None
    last_comment: Line | None = None  # above all of `lines`


def sniff_edges(file: InputFile, options: EdgeOptions) -> EdgeSource | None:
    """Judge a file from its first lines. An empty one gives None."""
    head = _read_head(file, options)
    if not head.lines:
        comment = head.last_comment
        if comment is not None and re.match(r"\s*[#%][^\s#%]+[\s,;|]+\S+\s*$", comment.text):
            raise line_error(
                file, comment.number, comment.text, f"All lines are comments. {HASHTAG_ADVICE}"
            )
        return None
    separator, terminator = _punctuation([line.text for line in head.lines], options)
    texts = [line.text.rstrip(" \t").removesuffix(terminator) for line in head.lines]
    if not terminator:
        texts = [line.text for line in head.lines]
    rows = [split_fields(text, separator) for text in texts]
    titles, has_header = _find_header(file, head.lines, rows, options)
    top, names, data = head.lines[titles], None, rows[titles + has_header :]
    start, before, counts = head.start, head.skipped, Counter[str]()
    if has_header:
        names, start, before = rows[titles][: filled_width(rows[titles])], top.stop, top.number
    elif titles:
        start, before = head.lines[titles - 1].stop, head.lines[titles - 1].number
    if has_header or titles:
        counts = head.passed_over[titles + has_header - 1].copy()
    counts["header_lines"] = head.skipped + titles + has_header
    width = (_data_width(data) or 1) if names is None else len(names)
    if names is None and head.last_comment is not None and options.header == "auto":
        comment = head.last_comment
        commented = split_fields(comment.text.lstrip(" \t" + options.comment_marks), separator)
        if len(commented) == width and (known_ends(commented) or _named(commented, options)):
            names = commented
            if not titles:
                start, before = comment.stop, comment.number
                counts.update(head.passed_over[0])
                counts["blank_lines"] -= top.number - comment.number - 1

    structure, konect = None, head.first and _KONECT.fullmatch(head.first.text)
    if konect:
        structure = _STRUCTURES[konect[1]]
        if options.weight == "auto":
            declared = konect[2] != "unweighted" and width > 2
            options = replace(options, weight=2 if declared else None)
    regular = [row for row in data if len(row) >= width]
    try:
        chosen = select_columns(names, width, options)
        if names is None:
            _refuse_unnamed_weights(regular, chosen, options)
    except InputError as error:
        raise line_error(file, top.number, top.text, str(error)) from None

    numeric = all(is_number(value) for row in regular for value in row[:width])
    if separator == "\t" and options.sep is None and numeric:
        separator = dialect.WHITESPACE  # among numbers, a space for a tab can mean nothing else
    decimal = options.decimal or (".," if separator == ";" else ".")
    layout = RecordLayout(
        file,
        start,
        before,
        width,
        chosen.ids,
        chosen.weight,
        separator=separator,
        terminator=terminator,
        comments=options.comment_marks,
        decimal=decimal,
        id_names=[names[column] for column in chosen.ids] if names else (),
        skip_bad=options.on_bad_lines == "skip",
        advice=_LINE_ADVICE,
    )
    ids = [row[column] for row in regular for column in chosen.ids]
    text = 0 if all(map(is_number, ids)) else sum(map(len, ids)) / len(regular)
    line_bytes = sum(line.stop - line.start for line in head.lines) / len(head.lines)
    records = estimate_lines(file, line_bytes)
    return EdgeSource(layout, chosen, records, records * text, False, structure, counts)


def _read_head(file: InputFile, options: EdgeOptions) -> _Head:
    head, passed, size = _Head(), Counter[str](), 0
    marks = tuple(options.comment_marks)
    for line in islice(head_lines(file), options.skip_lines + _MOST_COMMENTS):
        if line.number == 1:
            head.start = line.start
            if line.text.lower().startswith("%%matrixmarket"):
                raise InputError(f"{file} is a Matrix Market file. Read it with read_mtx.")
        if line.number <= options.skip_lines:
            head.start, head.skipped = line.stop, line.number
        elif dialect.is_blank(line.text):
            passed["blank_lines"] += 1
        elif line.text.lstrip(" \t").startswith(marks):
            passed["comments"] += 1
            if not head.lines:
                head.first, head.last_comment = head.first or line, line
        else:
            head.lines.append(line)
            head.passed_over.append(
                passed.copy() if len(head.lines) <= _MOST_TITLES + 1 else passed
            )
            size += len(line.text)
            if len(head.lines) == _SAMPLE_LINES or size > _SAMPLE_BYTES:
                break
    if not head.lines and passed.total() == _MOST_COMMENTS:
        raise InputError(
            f"{file} has no edge in its first {_MOST_COMMENTS:,} lines. Pass over them with "
            f"skip_lines=. {HASHTAG_ADVICE}"
        )
    return head


def _punctuation(lines: list[str], options: EdgeOptions) -> tuple[str, str]:
    """The separator, and the terminator that some programs put after each line's last field."""
    if declared := re.fullmatch(r"sep=([\t;,|])", lines[0]):  # Excel's hint
        return options.sep or declared[1], ""
    for mark in ";,":
        ended = [line.rstrip(" \t").endswith(mark) for line in lines]
        if all(ended[min((len(lines) - 1) // 2, _MOST_TITLES) :]):
            bare = [line.rstrip(" \t").removesuffix(mark) for line in lines]
            separator = options.sep or dialect.find_separator(bare)
            return separator, "" if separator == mark else mark
    return options.sep or dialect.find_separator(lines), ""


def _data_width(rows: Sequence[Row]) -> int:
    """The usual number of fields, without last ones that are always empty; 0 if under two."""
    several = [row for row in rows if filled_width(row) > 1]
    if not several:
        return 0
    usual = dialect.usual_width(several[::-1])
    return max(filled_width(row) for row in several if len(row) == usual)


def _named(row: Row, options: EdgeOptions) -> bool:
    return bool(options.column_names) and all(name in row for name in options.column_names)


def _find_header(
    file: InputFile, lines: Sequence[Line], rows: Sequence[Row], options: EdgeOptions
) -> tuple[int, bool]:
    """The number of titles, and whether a header follows them."""
    if options.header is False:
        return 0, False
    width = _data_width(rows[min(len(rows) // 2, _MOST_TITLES) :]) or _data_width(rows)
    wordy = list(takewhile(lambda row: not is_number(row[0]), rows[: _MOST_TITLES + 1]))
    odd = takewhile(lambda row: filled_width(row) != width, wordy[: len(rows) - 1])
    titles = min(len(list(odd)), _MOST_TITLES) if width else 0
    for index, row in enumerate(wordy):
        in_place = index == titles and known_ends(row)
        # A title may have as many fields as an edge, and a header may have too few or too many.
        only_usual = index <= titles + 2 and all(map(is_usual_name, filter(None, row)))
        if _named(row, options) or in_place or (only_usual and known_ends(row)):
            return index, True
    if options.header is True or options.column_names:
        return titles, True

    first, below = rows[titles], [row for row in rows[titles + 1 :] if len(row) >= width]
    verdict = _judge(first[:width], below) if len(first) >= width > 0 else False
    if verdict is None:
        raise line_error(file, lines[titles].number, lines[titles].text, _HEADER_ADVICE)
    among_words = not verdict and not all(map(is_number, first[:2]))
    if titles and among_words and not lines[0].text.startswith("sep="):
        if options.on_bad_lines == "skip":
            return 0, False
        skip = lines[titles].number - 1
        problem = f"It does not have {width} fields. If it is a title, pass skip_lines={skip}."
        raise line_error(file, lines[0].number, lines[0].text, problem)
    return titles, verdict


def _judge(first: Row, below: Sequence[Row]) -> bool | None:
    """Whether `first` is a header, or None if that is in doubt."""
    columns = [[row[index] for row in below if row[index]] for index in range(len(first))]
    numeric = [sum(map(is_number, column)) / max(len(column), 1) for column in columns]
    seen = Counter(value for row in below for value in row[:2])
    recurs = any(seen[name] for name in first[:2] if not is_number(name))
    words = [bool(name) and not is_number(name) for name in first]
    if not any(words) or recurs:
        return False
    above_numbers = [word and share == 1 for word, share in zip(words, numeric, strict=True)]
    if any(map(is_number, first)):
        return None if any(above_numbers[:2]) and len(below) > 1 else False
    if any(above_numbers):
        return True
    if _NUMBERED_NAMES.fullmatch("\t".join(first[:2])):
        stem = first[0][:-1]
        return not any(name.startswith(stem) for name in seen) if below else None
    if any(map(is_usual_name, first)) or any(map(_COLUMN_WORD.fullmatch, first[:2])):
        return None
    if max(numeric) > 0.5:
        return None
    # Among text ids, a header has names that look unlike the rest, or are alone in not recurring.
    looks = {_looks(name) for name in seen}
    unlike = len(below) >= 5 and len(looks) == 1 and not looks & set(map(_looks, first[:2]))
    lone = len(below) >= 20 and all(seen[row[0]] + seen[row[1]] > 2 for row in below)
    return None if unlike or lone else False


def _looks(name: str) -> tuple[bool, ...]:
    return tuple(re.search(pattern, name) is not None for pattern in (r"\d", "[a-z]", "[@:/]"))


def _refuse_unnamed_weights(rows: Sequence[Row], chosen: EdgeColumns, options: EdgeOptions) -> None:
    for column in map(int, chosen.ignored):
        if options.guesses_weight and any("'weight':" in row[column] for row in rows):
            raise InputError(
                "Its weights are in Python dictionaries. Write the file with NetworkX's "
                "write_weighted_edgelist, or pass weight=None to ignore them."
            )
        if any(is_number(row[column]) for row in rows):
            refuse_unnamed_numbers(column, chosen, options)
