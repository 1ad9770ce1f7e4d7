"""What the first lines of a text edge list say: its header, its columns and its kind of graph."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile
from statistics import fmean

from streamsvd.errors import InputError
from streamsvd.readers.edges.choosing import choose_columns, require_same_columns
from streamsvd.readers.edges.foreign import refuse_nodes_above_edges, refuse_other_formats
from streamsvd.readers.edges.ids import numeric_ends
from streamsvd.readers.edges.names import are_parts, known_ends, looks, positions_named, twin_ends
from streamsvd.readers.edges.options import EdgeOptions
from streamsvd.readers.edges.records import RecordLayout
from streamsvd.readers.edges.samples import EdgeColumns, EdgeSource, FirstRows
from streamsvd.readers.text.dialect import (
    DOUBLE_COLON,
    WHITESPACE,
    filled_width,
    split_fields,
    usual_width,
)
from streamsvd.readers.text.files import InputFile
from streamsvd.readers.text.lines import Line, estimate_lines, footer_start, head_lines, line_error
from streamsvd.readers.text.numbers import MISSING_NUMBERS, is_number
from streamsvd.readers.text.sniffing import (
    MOST_TITLES,
    Head,
    HeaderSigns,
    Row,
    header_signs,
    read_head,
)

HASHTAG_ADVICE = "If ids can start with # or %, pass comments=None."

# Comments are read slowly, line by line, and a file of hashtags may seem to have nothing else.
_MOST_COMMENTS = 100_000
_KONECT = re.compile(r"%\s*(sym|asym|bip)\s+([a-z]+)\s*")
_STRUCTURES = {"sym": "undirected", "asym": "directed", "bip": "bipartite"}


def sniff_edges(
    file: InputFile, options: EdgeOptions, first: EdgeSource | None = None
) -> EdgeSource | None:
    """Judge a file from its first lines. An empty one gives None.

    `first` is the first file of the same input, whose columns a later part of it inherits.
    """
    head = _read_head(file, options)
    if not head.lines:
        return None
    inherits = first is not None and _continues(head, first)
    sample, top = _sample(head, replace(options, header=False) if inherits else options)
    above, structure = _line_above_edges(head, sample, top), None
    if first is not None and inherits:
        sample, chosen = replace(sample, names=first.sample.names), first.columns
    else:
        if head.comments and (konect := _KONECT.fullmatch(head.comments[0].text)):
            structure, options = _STRUCTURES[konect[1]], _konect_options(konect[2], sample, options)
        if first is not None:
            require_same_columns(first.sample, sample, head.separator == first.layout.written_with)
        chosen = choose_columns(sample, options)
    _require_settled(head, sample)

    layout = _layout(head, above, sample, chosen, options)
    ids = [row[column] for row in sample.rows for column in chosen.ids]
    records = estimate_lines(file, fmean(line.stop - line.start for line in head.lines))
    text_bytes = 0 if all(map(is_number, ids)) else 2 * records * fmean(map(len, ids))
    counts = head.counts_to(above.number)
    return EdgeSource(layout, sample, chosen, records, text_bytes, False, structure, counts)


def _line_above_edges(head: Head, sample: FirstRows, top: int) -> Line:
    if top:
        return head.lines[top - 1]
    return _comments_above(head)[-1] if sample.names else head.skipped  # a header may be a comment


def _comments_above(head: Head) -> list[Line]:
    return [line for line in head.comments if line.number < head.lines[0].number]


def _require_settled(head: Head, sample: FirstRows) -> None:
    """Ask about a title or a header that the sample only guessed at."""
    if sample.settings.get("skip_lines"):
        separator = head.separator.replace(WHITESPACE, "whitespace")
        raise head.error(
            0,
            f"The lines below have {sample.width} fields with sep={separator!r}, and it does not. "
            f"If it is a title, pass skip_lines={sample.settings['skip_lines']}. If it is the "
            "header, they do not have its columns.",
        )
    if sample.settings:
        raise sample.question("The first row may be names.", "Pass header=True or header=False.")


def _layout(
    head: Head, above: Line, sample: FirstRows, chosen: EdgeColumns, options: EdgeOptions
) -> RecordLayout:
    numeric = all(is_number(value) for row in sample.rows for value in row)
    # Among numbers, a space for a tab can mean nothing else.
    loose = head.separator == "\t" and options.sep is None and numeric
    footer = footer_start(head.file, options.skip_footer) if options.skip_footer else None
    return RecordLayout(
        head.file,
        above.stop,
        above.number,
        sample.width,
        chosen.ids,
        chosen.weight,
        separator=WHITESPACE if loose else head.separator,
        written_with=head.separator,
        terminator=head.terminator,
        comments=options.comment_marks,
        decimal=options.decimal or (".," if head.separator == ";" else "."),
        id_names=[sample.names[column] for column in chosen.ids] if sample.names else (),
        numeric_ids=numeric_ends(sample, chosen.ids),
        skip_bad=options.on_bad_lines == "skip",
        end=None if footer is None else max(footer, above.stop),
    )


def require_no_labels(sources: Sequence[EdgeSource], options: EdgeOptions) -> None:
    """Without headers, only names and repeats tell files of edges from a file about the nodes."""
    first = sources[0].sample
    if first.names or options.header is False:
        return
    if all(are_parts(first.place, source.sample.place) for source in sources):
        return
    for sample in (source.sample for source in sources):
        if len({row[0] for row in sample.rows}) == len(sample.rows) > 2:
            raise sample.question(
                "Each row starts with a new id, so this file may describe nodes, and not edges.",
                "If it does, name only the files of edges, in a list or a glob.",
                "If every file holds edges, pass header=False.",
            )


def require_no_partitions(
    files: Sequence[InputFile], first: EdgeSource, options: EdgeOptions
) -> None:
    """Folders named ``key=value`` give a column to Parquet only, so here it must not be needed."""
    folders = {found for file in files for found in file.partitions}
    keys = [key for key, count in Counter(key for key, _ in folders).items() if count > 1]
    has_ends = options.source is not None or known_ends(first.sample.names or [])
    if keys and not (has_ends and (options.states_weight or not positions_named("weight", keys))):
        source, target = map(first.sample.column, first.columns.ids)
        weight = None if first.columns.weight is None else first.sample.column(first.columns.weight)
        raise first.sample.question(
            f"The names of its folders hold {keys}, which is read only beside Parquet files.",
            f"If that is no end and no weight, pass {source=}, {target=}, {weight=}.",
        )


def _read_head(file: InputFile, options: EdgeOptions) -> Head:
    lines = islice(head_lines(file), options.skip_lines + _MOST_COMMENTS)
    sep = None if options.sep == DOUBLE_COLON else options.sep
    head = read_head(file, lines, sep, options.skip_lines, options.comment_marks)
    if head.lines:
        if options.sep != sep or (not sep and re.match(r"\d+::\w+(::|$)", head.lines[-1].text)):
            head.sep = DOUBLE_COLON
        head.split(terminators=";,")
    refuse_other_formats(head)
    if options.comments == "auto":
        refuse_nodes_above_edges(head)
    if head.lines:
        return head
    if len(head.comments + head.blanks) == _MOST_COMMENTS:
        raise InputError(
            f"{file} has no edge in its first {_MOST_COMMENTS:,} lines. Pass over them with "
            f"skip_lines=. {HASHTAG_ADVICE}"
        )
    for last in head.comments[-1:]:
        if re.match(r"\s*[#%][^\s#%]+[\s,;|]+\S+\s*$", last.text):
            raise line_error(
                file, last.number, last.text, f"All lines are comments. {HASHTAG_ADVICE}"
            )
    return head


def _continues(head: Head, first: EdgeSource) -> bool:
    """Whether this is a later part of the `first` file, cut from it without a header."""
    names = first.sample.names or []
    has_header = any(known_ends(row) or row[-2:] == names[-2:] for row in head.rows[:MOST_TITLES])
    spelling = head.separator, _data_width(head.rows)
    alike = spelling == (first.layout.written_with, first.sample.width)
    alike = alike and are_parts(head.file, first.layout.file)
    is_named = header_signs(head.rows[0], head.rows[1:], MISSING_NUMBERS) == HeaderSigns.SURE
    return bool(names or first.structure) and alike and not (has_header or is_named)


def _konect_options(weights: str, sample: FirstRows, options: EdgeOptions) -> EdgeOptions:
    """The format fixes the ends, and its first line says whether a weight follows them."""
    if options.weight == "auto":
        options = replace(
            options, weight=2 if weights != "unweighted" and sample.width > 2 else None
        )
    return replace(options, source=0, target=1) if options.source is None else options


def _data_width(rows: Sequence[Row]) -> int:
    """The usual number of fields, without last ones that are always empty."""
    several = [row for row in rows if filled_width(row) > 1]
    usual = usual_width(several[::-1]) if several else 0
    return max((filled_width(row) for row in several if len(row) == usual), default=1)


def _sample(head: Head, options: EdgeOptions) -> tuple[FirstRows, int]:
    """The rows of edges with their names, and the number of rows above them."""
    rows = head.rows
    width = _data_width(rows[min(len(rows) // 2, MOST_TITLES) :] if len(rows) > 2 else rows)
    wordy = list(takewhile(lambda row: not is_number(row[0]), rows[:MOST_TITLES]))
    titles = len(list(takewhile(lambda row: not 1 < filled_width(row) <= width <= len(row), wordy)))
    top = titles = 0 if options.header is False else min(titles, len(rows) - 1)
    names, settings = None, dict[str, object]()
    if options.header is not False:
        # A title may have as many fields as an edge, and a header may lack the name of an index.
        tops = range(min(max(len(wordy), 1), titles + 2))
        header = next((at for at in tops if _is_header(rows, at, width, options)), None)
        if header is None and not (names := _commented_names(head, width, options)):
            header = titles if options.header is True or options.column_names else None
        if header is None and not names and _stands_out(rows[titles], rows[titles + 1 :], width):
            header, settings["header"] = titles, True
        if header is None and not names and _may_be_numbering(head, width):
            header, settings["header"] = 0, True
        if header is not None:
            names, top = rows[header][: filled_width(rows[header])], header + 1
            has_row_names = len(names) == width - 1 and len(rows[header]) < width
            names = [""] * has_row_names + names
            width = max(width, len(names))
            names += [""] * (width - len(names))
        elif titles and width > 1 and not all(map(is_number, rows[titles][:2])):
            if options.on_bad_lines == "skip":
                top = 0
            else:
                settings["skip_lines"] = head.lines[titles].number - 1
    data = [row[:width] for row in rows[top:] if filled_width(row) <= width <= len(row)]
    index = [0] if names and names[0] in ("", "Unnamed: 0") else []
    return FirstRows(head.file, width, names, data, index, settings=settings), top


def _is_header(rows: Sequence[Row], at: int, width: int, options: EdgeOptions) -> bool:
    """Whether row `at` is column names beyond doubt."""
    top, below = rows[at], [row for row in rows[at + 1 :] if len(row) >= width]
    if options.column_names and all(positions_named(name, top) for name in options.column_names):
        return True
    if top[:width] == ["", *map(str, range(max(width - 1, 2)))]:  # pandas, for unnamed columns
        return True
    seen = {value for row in below for value in row}
    if any(name in seen for row in rows[:at] if len(row) == width for name in row if name):
        return False  # what stands above is an edge
    if filled_width(top) < max(width - 1, 2) or any(map(is_number, top)):
        return False
    if known_ends(top):
        return True
    if seen & set(filter(None, top)) or not width - 1 <= filled_width(top) <= width:
        return False
    if twin_ends(top) and below and not any(value.startswith(top[0][:-1]) for value in seen):
        return not {looks(top[0])} & {looks(row[0]) for row in below}
    if len(top) < width:  # R numbers the rows, and gives that column no name
        return all(row[0] == str(number) for number, row in enumerate(below, 1))
    return header_signs(top[:width], below, MISSING_NUMBERS) == HeaderSigns.SURE


def _stands_out(top: Row, below: Sequence[Row], width: int) -> bool:
    """Whether a row of words has, in some column, kinds of character that no row below has."""
    below = [row for row in below if len(row) >= width]
    if len(top) < width or not below or any(map(is_number, top)):
        return False
    if set(filter(None, top)) & {value for row in below for value in row}:
        return False
    columns = [{looks(row[at]) for row in below} for at in range(width)]
    return any(len(kinds) == 1 and looks(top[at]) not in kinds for at, kinds in enumerate(columns))


def _may_be_numbering(head: Head, width: int) -> bool:
    """pandas heads unnamed columns 0 and 1. After an edge from 0 to 1 come other low ids."""
    if len(head.rows) <= 20 or head.rows[0] != list(map(str, range(width))):
        return False
    ends = head.rows[1][:2]
    return head.separator == "," and not ({"0", "1"} & set(ends) or ends == ["2", "3"])


def _commented_names(head: Head, width: int, options: EdgeOptions) -> Row | None:
    """The names in the comment above the edges, if it is their header."""
    for comment in _comments_above(head)[-1:]:
        names = split_fields(comment.text.lstrip(" \t" + options.comment_marks), head.separator)
        asked = [positions_named(name, names) for name in options.column_names]
        if len(names) == width and (
            known_ends(names) or twin_ends(names) or (asked and all(asked))
        ):
            return names
    return None
