"""Formats that look like edge lists and are not. Each is refused, with a way in."""

import re

from streamsvd.errors import InputError
from streamsvd.readers.text.dialect import WHITESPACE, filled_width
from streamsvd.readers.text.lines import head_lines
from streamsvd.readers.text.sniffing import Head, Row

# A format's name, what its first lines match, and an expression that reads the file at PATH.
_SIGNED = [
    ("GML", r"^\s*graph\s*\[", "networkx.read_gml(PATH, label='id')"),
    ("GraphML", r"<graphml\b", "networkx.read_graphml(PATH)"),
    ("GEXF", r"<gexf\b", "networkx.read_gexf(PATH)"),
    ("DOT", r"\A(strict )?(di)?graph\b[^{\n]*\s*\{", "networkx.nx_pydot.read_dot(PATH)"),
    (
        "DIMACS",
        r"^p\s+(edges?|col)\s+\d+\s+\d+",
        "networkx.parse_edgelist((line[2:] for line in open(PATH) if line[0] == 'e'), "
        "nodetype=int, data=[('weight', float)])",
    ),
    (
        "DIMACS",
        r"^p\s+(sp|max|asn)\s+\d+\s+\d+",
        "networkx.parse_edgelist((line[2:] for line in open(PATH) if line[0] == 'a'), "
        "nodetype=int, data=[('weight', float)], create_using=networkx.DiGraph)",
    ),
    (
        "libsvm",
        r"\A([-+\d.,]+([ \t]+(qid|\d+):[-+\d.eE]+)+[ \t]*(#.*)?(\n|\Z)){2}",
        "sklearn.datasets.load_svmlight_file(PATH)[0]",
    ),
    (
        "bracketed pairs",
        r"\A(\[\s*)?[\[(][^][(),\n]+,[^][(),\n]+[\])],?$",
        r"networkx.Graph(ast.literal_eval(pair) for pair in "
        r"re.findall(r'[\[(][^][()]+[\])]', open(PATH).read()))",
    ),
    (
        "NetworkX's tuples",
        r"\A(\([^()\n]*,[^()\n]*\))[ \t]\([^()\n]*\)( \{\})?$",
        r"networkx.Graph(re.findall(r'\(.*?\)', line) for line in open(PATH))",
    ),
]
# NetworkX would merge nodes that have the same label, so their numbers stand in.
_PAJEK_MATRIX = (
    r"""networkx.parse_pajek(re.sub(r'(?m)^ *(\d+)\s+".*', r'\1 \1', open(PATH).read()))"""
)
_PAJEK_PAIRS = (
    "networkx.parse_edgelist((' '.join(line.split()[:3]) for line in {lines}), comments='%', "
    "nodetype=int, data=[('weight', float)], create_using=networkx.{graph})"
)
_PAJEK_LISTS = (
    "networkx.parse_adjlist(filter(str.strip, {lines}), nodetype=int, "
    "create_using=networkx.{graph})"
)
_ADJACENCY = "an adjacency list"
_LISTED_NAME = r"[^][,;|' ][^][,;|']*"
_METIS = (
    "networkx.Graph({{node: {{int(other): {weight} for {others}}} for node, row in "
    "enumerate(line.split() for line in open(PATH) if line[0] != '%') if 0 < node <= {n}}})"
)
_NUMBERED_NEIGHBOURS = (
    r"networkx.parse_adjlist((re.sub(r'[^\d#]+', ' ', line) for line in open(PATH) "
    "if line.strip()), nodetype=int)"
)


def refuse_other_formats(head: Head) -> None:
    for line in (head.skipped, *head.comments[:1], *head.lines[:1]):
        if line.number == 1 and line.text.lower().startswith("%%matrixmarket"):
            raise InputError(
                f"{head.file} is a Matrix Market file. Name it *.mtx, or use `read_mtx`."
            )
    text = "\n".join(line.text[:2000] for line in head.lines)
    signed = ((name, way) for name, sign, way in _SIGNED if re.search(sign, text, re.MULTILINE))
    if (
        found := next(signed, None)
        or _pajek(head)
        or _ragged_lists(head)
        or _lists_in_one_field(head)
    ):
        name, way_in = found
        matrix = f"streamsvd.as_operator({way_in.replace('PATH', repr(str(head.file)))})"
        raise InputError(
            f"{head.file} is not an edge list: its format is {name}. In Python, this reads it:\n"
            f"    A = {matrix}\n"
            "Then A.to_zarr('matrix.zarr') in Python saves it as a store, which commands take."
        )


def refuse_nodes_above_edges(head: Head) -> None:
    """Below a marked line, these formats are edge lists."""
    if head.skipped.number or not head.lines:
        return
    has_divider = [line.text.strip() for line in head.comments] == ["#"] and (
        head.lines[0].number < head.comments[0].number < head.lines[-1].number
    )
    if head.lines[0].text.startswith("nodedef>"):
        name, mark = "GDF", "edgedef>"
    elif has_divider or re.search(r"\.tgf\b", str(head.file), re.IGNORECASE):
        name, mark = "TGF", "#"
    else:
        return
    for line in head_lines(head.file):
        if line.text.startswith(mark) and line.number > head.lines[0].number:
            raise InputError(
                f"{head.file} has the format {name}, which lists nodes down to line "
                f"{line.number}. To read the edges below, pass skip_lines={line.number - 1}. If "
                "all of its lines are edges, pass comments='#%'."
            )


def _pajek(head: Head) -> tuple[str, str] | None:
    """NetworkX's own reader would take lists for weighted pairs, and edges below arcs for arcs."""
    text = "\n".join(line.text for line in head.lines)
    if not (vertices := re.search(r"(?im)^\*vertices\s+(\d+)", text)):
        return None
    marks = [line for line in head_lines(head.file) if line.text.startswith("*")]
    sections = []
    for mark, stop in zip(marks, [*(line.number - 1 for line in marks[1:]), None], strict=True):
        if kind := re.match(r"\*(arcs|edges)(list)?", mark.text.lower()):
            graph = (_PAJEK_LISTS if kind[2] else _PAJEK_PAIRS).format(
                lines=f"open(PATH, errors='replace').readlines()[{mark.number}:{stop or ''}]",
                graph="MultiDiGraph" if kind[1] == "arcs" else "MultiGraph",
            )
            sections.append(f"*{graph}.to_directed().edges(data=True)")
        elif sections:  # a project file goes on to other things
            break
    if not sections:
        return "Pajek", _PAJEK_MATRIX
    nodes = f"networkx.empty_graph(range(1, {int(vertices[1]) + 1}), networkx.MultiDiGraph)"
    return "Pajek", f"networkx.compose({nodes}, networkx.MultiDiGraph([{', '.join(sections)}]))"


def _ragged_lists(head: Head) -> tuple[str, str] | None:
    """The format and the way in, if the file has a line of any length for each node."""
    rows = [row[: filled_width(row)] for row in head.rows]
    numbered = all(re.fullmatch(r"[\d\s,;:|\[\]]+", line.text) for line in head.lines)
    if numbered:
        rows = [re.findall(r"\d+", line.text) for line in head.lines]
    widths = [len(row) for row in rows]
    usual = max(widths, key=widths.count, default=0)
    # A few bad lines in an edge list make no adjacency list.
    if len(set(widths)) < 3 or (usual < 4 and widths.count(usual) > 0.8 * len(rows)):
        return None
    if numbered and head.separator == WHITESPACE and (way_in := _metis(rows)):
        return "METIS", way_in
    nodes = {row[0] for row in rows if row} - {""}  # a gap in a table is no node
    if len(nodes) < len(rows) or widths.count(2) > len(rows) / 2:
        return None
    # The rows of a triangular matrix repeat their values, and a node's neighbours do not.
    if 4 * sum(len(set(row[1:])) < len(row[1:]) for row in rows) > len(rows):
        return None
    if numbered:
        return _ADJACENCY, _NUMBERED_NEIGHBOURS
    # The second field of a Cytoscape file is a relation, and never a node. In a table, only the
    # header names nodes.
    parts = (rows[1:], slice(1, 2)), (rows, slice(2, None))
    if all(any(nodes.intersection(row[part]) for row in some) for some, part in parts):
        delimiter = None if head.separator == WHITESPACE else head.separator
        return _ADJACENCY, f"networkx.read_adjlist(PATH, delimiter={delimiter!r})"
    return None


def _lists_in_one_field(head: Head) -> tuple[str, str] | None:
    """The same, if each line has a node and then a field that lists others."""
    nodes = {row[0]: row[1] for row in head.rows if len(row) == 2}
    if len(nodes) < len(head.rows):
        return None
    pattern = r"\d+" if all(node.isdecimal() for node in list(nodes)[1:]) else _LISTED_NAME
    lists = [re.findall(pattern, field) for field in nodes.values()]
    several = [len(nodes.keys() & names) > 1 for names in lists]
    if not any(
        is_long and re.search("[ ,;|]", field)
        for is_long, field in zip(several, nodes.values(), strict=True)
    ):
        return None
    has_header = not nodes.keys() & lists[0] and not any(
        head.rows[0][0] in names for names in lists
    )
    start = head.lines[has_header].number - 1
    rows = f"list(csv.reader(open(PATH), delimiter={head.separator!r}))[{start}:]"
    return (
        _ADJACENCY,
        f"networkx.Graph({{row[0]: re.findall({pattern!r}, row[1]) for row in {rows} if row}})",
    )


def _metis(rows: list[Row]) -> str | None:
    """The way in, if the first row has the numbers of nodes and edges, and perhaps a format."""
    if not re.fullmatch(r"\d+ \d+( [01]{1,3}( \d+)?)?", " ".join(rows[0])):
        return None
    sizes, node_weights, weighted = map(int, "".join(rows[0][2:3]).zfill(3))
    skip = sizes + node_weights * int("".join(rows[0][3:]) or 1)
    neighbours = [int(node) for row in rows[1:] for node in row[skip :: 1 + weighted]]
    if int(rows[0][0]) < max([*neighbours, len(rows) - 1]):
        return None
    if not weighted:
        return _METIS.format(n=rows[0][0], weight="{}", others=f"other in row[{skip}:]")
    pairs = f"other, weight in zip(row[{skip}::2], row[{skip + 1}::2])"
    return _METIS.format(n=rows[0][0], weight="{'weight': float(weight)}", others=pairs)
