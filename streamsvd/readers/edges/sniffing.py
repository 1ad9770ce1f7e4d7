"""What the first lines of a text edge list say: its header, its columns and its kind of graph."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile
from statistics import fmean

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
from streamsvd.readers.text.dialect import WHITESPACE, filled_width, split_fields, usual_width
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Line, estimate_lines, head_lines, line_error
from streamsvd.readers.text.numbers import is_number
from streamsvd.readers.text.sniffing import (
    MOST_TITLES,
    Head,
    HeaderSigns,
    Row,
    ask_for_header,
    header_signs,
    read_head,
)

HASHTAG_ADVICE = "If ids can start with # or %, pass comments=None."

_MOST_COMMENTS = 100_000
_KONECT = re.compile(r"%\s*(sym|asym|bip)\s+([a-z]+)\s*")
_STRUCTURES = {"sym": "undirected", "asym": "directed", "bip": "bipartite"}
_NUMBERED_NAMES = re.compile(r"([^\W\d]+[ .-]?)(?:1\t\1[2]|a\t\1b|0\t\1[1]|i\t\1j)", re.IGNORECASE)
_COLUMN_WORD = re.compile(
    r"(\w+[ ._-])?(actor|author|character|customer|employee|friend|gene|id|item|name|node|person"
    r"|product|protein|user|vertex)",
    re.IGNORECASE,
)


def sniff_edges(file: InputFile, options: EdgeOptions) -> EdgeSource | None:
    """Judge a file from its first lines. An empty one gives None."""
    lines = islice(head_lines(file), options.skip_lines + _MOST_COMMENTS)
    head = read_head(file, lines, options.sep, options.skip_lines, options.comment_marks)
    _refuse_other_files(head)
    if not head.lines:
        return None
    head.split(terminators=";,")
    titles, has_header = _find_header(head, options)
    data = head.rows[titles + has_header :]
    above = head.lines[titles + has_header - 1] if titles or has_header else head.skipped
    comments = [line for line in head.comments if line.number < head.lines[0].number]
    names = head.rows[titles][: filled_width(head.rows[titles])] if has_header else None
    width = len(names) if names else _data_width(data) or 1
    if not names and comments and (names := _commented_names(comments[-1], head, width, options)):
        above = max(above, comments[-1], key=lambda line: line.number)
    structure, options = _konect(comments, width, options)
    data = [row for row in data if len(row) >= width]
    try:
        chosen = select_columns(names, width, options)
        if names is None:
            _refuse_unnamed_weights(data, chosen, options)
    except InputError as error:
        raise head.error(titles, str(error)) from None

    numeric = all(is_number(value) for row in data for value in row[:width])
    # Among numbers, a space for a tab can mean nothing else.
    loose = head.separator == "\t" and options.sep is None and numeric
    layout = RecordLayout(
        file,
        above.stop,
        above.number,
        width,
        chosen.ids,
        chosen.weight,
        separator=WHITESPACE if loose else head.separator,
        terminator=head.terminator,
        comments=options.comment_marks,
        decimal=options.decimal or (".," if head.separator == ";" else "."),
        id_names=[names[column] for column in chosen.ids] if names else (),
        skip_bad=options.on_bad_lines == "skip",
        advice="Correct it, or pass on_bad_lines='skip'.",
    )
    ids = [row[column] for row in data for column in chosen.ids]
    records = estimate_lines(file, fmean(line.stop - line.start for line in head.lines))
    text_bytes = 0 if all(map(is_number, ids)) else records * sum(map(len, ids)) / len(data)
    counts = head.counts_to(above.number)
    return EdgeSource(layout, chosen, records, text_bytes, structure=structure, counts=counts)


def _refuse_other_files(head: Head) -> None:
    """Refuse a file of another format, and one whose edges were all taken for comments."""
    file, comments = head.file, head.comments
    for line in (head.skipped, *comments[:1], *head.lines[:1]):
        if line.number == 1 and line.text.lower().startswith("%%matrixmarket"):
            raise InputError(f"{file} is a Matrix Market file. Read it with read_mtx.")
    if head.lines:
        return
    if len(comments + head.blanks) == _MOST_COMMENTS:
        raise InputError(
            f"{file} has no edge in its first {_MOST_COMMENTS:,} lines. Pass over them with "
            f"skip_lines=. {HASHTAG_ADVICE}"
        )
    if comments and re.match(r"\s*[#%][^\s#%]+[\s,;|]+\S+\s*$", comments[-1].text):
        problem = f"All lines are comments. {HASHTAG_ADVICE}"
        raise line_error(file, comments[-1].number, comments[-1].text, problem)


def _commented_names(comment: Line, head: Head, width: int, options: EdgeOptions) -> Row | None:
    """The names in the comment above the edges, if it is their header."""
    names = split_fields(comment.text.lstrip(" \t" + options.comment_marks), head.separator)
    fits = options.header == "auto" and len(names) == width
    return names if fits and (known_ends(names) or _named(names, options)) else None


def _konect(
    comments: Sequence[Line], width: int, options: EdgeOptions
) -> tuple[str | None, EdgeOptions]:
    """The structure that a KONECT first line declares, and the options with its weights."""
    if not (comments and (declared := _KONECT.fullmatch(comments[0].text))):
        return None, options
    if options.weight == "auto":
        options = replace(options, weight=2 if declared[2] != "unweighted" and width > 2 else None)
    return _STRUCTURES[declared[1]], options


def _data_width(rows: Sequence[Row]) -> int:
    """The usual number of fields, without last ones that are always empty; 0 if under two."""
    several = [row for row in rows if filled_width(row) > 1]
    if not several:
        return 0
    usual = usual_width(several[::-1])
    return max(filled_width(row) for row in several if len(row) == usual)


def _named(row: Row, options: EdgeOptions) -> bool:
    return bool(options.column_names) and all(name in row for name in options.column_names)


def _find_header(head: Head, options: EdgeOptions) -> tuple[int, bool]:
    """The number of titles, and whether a header follows them."""
    if options.header is False:
        return 0, False
    rows = head.rows
    width = _data_width(rows[min(len(rows) // 2, MOST_TITLES) :]) or _data_width(rows)
    wordy = list(takewhile(lambda row: not is_number(row[0]), rows[: MOST_TITLES + 1]))
    odd = takewhile(lambda row: filled_width(row) != width, wordy[: len(rows) - 1])
    titles = min(len(list(odd)), MOST_TITLES) if width else 0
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
        raise ask_for_header(head, titles)
    among_words = not verdict and not all(map(is_number, first[:2]))
    if titles and among_words:
        if options.on_bad_lines == "skip":
            return 0, False
        skip = head.lines[titles].number - 1
        problem = f"It does not have {width} fields. If it is a title, pass skip_lines={skip}."
        raise head.error(0, problem)
    return titles, verdict


def _judge(first: Row, below: Sequence[Row]) -> bool | None:
    """Whether `first` is a header, or None if that is in doubt. Most edge lists have none."""
    seen = Counter(value for row in below for value in row[:2])
    signs = header_signs(first, below)
    if signs < HeaderSigns.WORDS or any(seen[name] for name in first[:2] if not is_number(name)):
        return False
    if signs == HeaderSigns.LIKELY:  # a word for a weight makes a bad line, and no header
        return None if len(below) > 1 and header_signs(first[:2], below) >= signs else False
    return True if signs == HeaderSigns.SURE else _judge_words(first, below, seen)


def _judge_words(first: Row, below: Sequence[Row], seen: Counter[str]) -> bool | None:
    """`_judge` among text ids, of which `seen` counts those `below`."""
    if _NUMBERED_NAMES.fullmatch("\t".join(first[:2])):
        stem = first[0][:-1]
        return not any(name.startswith(stem) for name in seen) if below else None
    if any(map(is_usual_name, first)) or any(map(_COLUMN_WORD.fullmatch, first[:2])):
        return None
    columns = list(zip(*below, strict=False))[: len(first)]
    if any(2 * sum(map(is_number, column)) > sum(map(bool, column)) for column in columns):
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
