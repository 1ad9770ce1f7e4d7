"""A file is read rightly or asked about, and each answer that an error offers is right."""

import ast
import csv
import gzip
import re
import shlex
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
from click.testing import CliRunner

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.errors import InputError

CASES = Path(__file__).parents[3] / "fixtures" / "edges"
RING = "".join(f"{i} {(i + 1) % 40}\n" for i in range(40))
RING_EDGES = {(i, (i + 1) % 40): 1 for i in range(40)}
RING_WORDS = {(str(a), str(b)): 1 for a, b in RING_EDGES}
TREES = ["ash", "beech", "cedar", "elm", "fir", "oak"]
WOOD_EDGES = dict.fromkeys(zip(TREES, TREES[1:] + TREES[:1], strict=True), 1)
WOOD = "".join(f"{a},{b}\n" for a, b in WOOD_EDGES)


@pytest.fixture
def file(tmp_path):
    """The path of a case, given its name or its content."""

    def file(case):
        if "\n" not in case:
            return CASES / case
        (tmp_path / "edges.txt").write_text(case, "utf-8")
        return tmp_path / "edges.txt"

    return file


def entries(A):
    coo = A.to_scipy().tocoo()
    pairs = zip(A.row_ids[coo.row].tolist(), A.col_ids[coo.col].tolist(), strict=True)
    return dict(zip(pairs, coo.data.tolist(), strict=True))


def both_ways(edges):
    edges = edges if isinstance(edges, dict) else dict.fromkeys(map(tuple, edges), 1)
    return edges | {(b, a): weight for (a, b), weight in edges.items()}


def cycle(*nodes):
    return both_ways(zip(nodes, (*nodes[1:], nodes[0]), strict=True))


def refusal(*arguments, **options):
    with pytest.raises(InputError) as caught:
        ss.read_edgelist(*arguments, **options)
    return str(caught.value)


def advice(message, cue):
    """What the error says to pass, in the sentence that has `cue`."""
    return re.search(rf"{cue}[^\n]*?[Pp]ass (.*?)(?: (?:or|to) .*)?\.(?:$|\s)", message)[1]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("float_ids.csv", both_ways([(1, 2), (2, 3), (3, 4)])),
        ("r_scientific_id.csv", cycle(99999, 100000, 100001)),
        ("joined_files.csv", both_ways([(1, 2), (2, 3), (1, 3), (3, 4)])),
        ("pandas_index.csv", cycle(11, 12, 13)),
        ("r_write_table.txt", both_ways({(11, 12): 0.5, (12, 13): 0.5, (13, 11): 2})),
        ('"a" "b"\n"1" "x" "y"\n"2" "y" "z"\n', both_ways(["xy", "yz"])),
        ("1;2,0\n2;3,0\n", both_ways([(1, 2), (2, 3)])),
        ("007,2.0\n2,7\n", both_ways([("007", "2"), ("2", "7")])),
        ("1.000000000000000000e+00 0.000000000000000000e+00\n", both_ways([(0, 1)])),
        (
            "9007199254740993.0 1.2345678E7\n-3.0 1e5\n",
            both_ways([(2**53 + 1, 12345678), (-3, 10**5)]),
        ),
        ("2e10 12e4\n12e4 1e+30\n", both_ways([("2e10", "12e4"), ("12e4", "1e+30")])),
        ("Protein1 Protein2 Kind\nP1 P2 x\nP2 P3 y\n", both_ways([("P1", "P2"), ("P2", "P3")])),
        ("row_1,col_1\nrow_1,col_2\n", both_ways([("row_1", "col_1"), ("row_1", "col_2")])),
        (RING + "77 78\n" + RING, both_ways(RING_EDGES | {(77, 78): 1})),
    ],
)
def test_what_is_unambiguous_needs_no_options(file, case, expected):
    assert entries(ss.read_edgelist(file(case))) == expected


SIF = [("A1", "B2"), ("B2", "C3"), ("C3", "D4"), ("D4", "A1"), ("A1", "C3")]
QUESTIONS = [
    ("relation_in_middle.sif", "For edges", both_ways(SIF)),
    ("edge_number_first.tab", "For edges", cycle("doc:11", "doc:12", "doc:13")),
    ("date_first.csv", "For edges", cycle("ann", "bob", "eve")),
    ("paired_columns.tsv", "without weights", cycle("P1", "P2", "P3")),
    ("count_column.csv", "with weights", both_ways({("a", "b"): 30, ("b", "c"): 1, ("c", "a"): 2})),
    ("count_column.csv", "without weights", cycle("a", "b", "c")),
    ("user_isbn.csv", "with weights", {(7, 12): 4, (12, 7): 9, (7, 30): 6}),
    ("nearly_mirrored.csv", "count once", dict.fromkeys(cycle(1, 2, 3, 4, 5), 5)),
    (
        "nearly_mirrored.csv",
        "should add",
        dict.fromkeys(cycle(1, 2, 3, 4, 5), 10) | both_ways({(1, 5): 5}),
    ),
    ("nearly_mirrored.csv", "apart", dict.fromkeys(cycle(1, 2, 3, 4, 5).keys() - {(5, 1)}, 5)),
    ("null_id.tsv", "line 3", both_ways([(1, 2), (2, 3), (3, 4)])),
    ("pandas_default_header.csv", "a header", cycle(11, 12, 13)),
    ("pandas_default_header.csv", "an edge", cycle(11, 12, 13) | both_ways([(0, 1)])),
    (
        "hash_header.tsv",
        "column 3",
        both_ways({("AAA", "BBB"): 0.9, ("BBB", "CCC"): 0.5, ("CCC", "AAA"): 0.7}),
    ),
    ("author_id,paper_id\n1,2\n2,1\n1,1\n", "If they are", {(1, 2): 1, (2, 1): 1, (1, 1): 1}),
    ("author_id,boss_id\n1,2\n", "same node", both_ways([(1, 2)])),
    ("1.5 2.25\n2.25 3.5\n", "For edges", both_ways([("1.5", "2.25"), ("2.25", "3.5")])),
    ("1 2 {'weight': 3}\n", "without weights", both_ways([(1, 2)])),
    ("39 40\n" + RING, "a count", both_ways(RING_EDGES)),
    ("40\n" + RING, "a count", both_ways(RING_EDGES)),
    (RING + "41 80\n", "a footer", both_ways(RING_EDGES)),
    (RING + "41 80\n", "an edge", both_ways(RING_EDGES | {(41, 80): 1})),
    (RING + "Total 39\n\n", "a footer", both_ways(RING_EDGES)),
    (RING + "end\n", "Correct", both_ways(RING_EDGES)),
    ("taller,shorter\n" + WOOD, "a header", both_ways(WOOD_EDGES)),
    ("Taller,Shorter\n" + WOOD, "", both_ways(WOOD_EDGES)),
    ("caller,callee\nann,bob\nbob,eve\n", "a header", both_ways([("ann", "bob"), ("bob", "eve")])),
    (RING + "#N/A 5\n", "missing", both_ways(RING_EDGES)),
    (WOOD + "#oak,ash\n" + WOOD, "can start", both_ways(WOOD_EDGES | {("#oak", "ash"): 1})),
    ("from to weight\n1 2 0,5\n", "decimal mark", both_ways({(1, 2): 0.5})),
    ("Trees\n" + WOOD, "a title", both_ways(WOOD_EDGES)),
    (WOOD + "TOTAL,SIX\n", "a footer", both_ways(WOOD_EDGES)),
    ("CITES\nNONE\n7\ta\t|\tb\n9\tb\t|\tc\n5\tc\t|\ta\n", "without weights", cycle("a", "b", "c")),
    ("1,2\nu,v\n" + "1,2\n" * 4, "an edge", both_ways(["12", "uv"])),
    ("from,to\n1,2\nu,v\n" + "1,2\n" * 4, "an edge", both_ways(["12", "uv"])),
    (RING + "3 x\n" + RING, "an edge", both_ways(RING_WORDS | {("3", "x"): 1})),
    (RING + "Total 39\n", "an edge", both_ways(RING_WORDS | {("Total", "39"): 1})),
    ("x 3\n" + RING, "an edge", both_ways(RING_WORDS | {("x", "3"): 1})),
    ("x 3\n" + RING, "a header", both_ways(RING_EDGES)),
    ("1 ann\n2 bob\n3 eve\n#\n1 2\n2 3\n3 1\n", "the edges below", cycle(1, 2, 3)),
    ("1 2\n#\n2 3\n3 1\n", "all of", cycle(1, 2, 3)),
    ("nodedef>name,label\n1,a\nedgedef>node1,node2\n1,2\n2,3\n3,1\n", "GDF", cycle(1, 2, 3)),
    ("#a #b\n#b #c\n#c #a\n", "All lines", cycle("#a", "#b", "#c")),
    (WOOD + "#oak,ash\n" + WOOD, "a comment", both_ways(WOOD_EDGES)),
    ("a,b,n\n1,2,3\n2,3,4\n", "without weights", both_ways([(1, 2), (2, 3)])),
    (RING + "-1 -1\n", "a footer", both_ways(RING_EDGES)),
    ("1 -> 2\n2 -> 3\n1 -> 3\n", "For edges", cycle(1, 2, 3)),
    ("0,1\n" + "5,6\n0,5\n1,6\n" * 9, "", both_ways([(5, 6), (0, 5), (1, 6)])),
]


@pytest.mark.parametrize(("case", "cue", "expected"), QUESTIONS)
def test_advice_gives_the_right_matrix(file, case, cue, expected):
    options = eval(f"dict({advice(refusal(file(case)), cue)})")
    assert entries(ss.read_edgelist(file(case), **options)) == expected


@pytest.mark.parametrize(("case", "cue", "expected"), QUESTIONS)
def test_commands_give_advice_in_their_own_syntax(file, tmp_path, case, cue, expected):
    command = ["ingest", str(file(case)), str(tmp_path / "graph.zarr")]
    flags = shlex.split(advice(CliRunner().invoke(main, command).output, cue))
    outcome = CliRunner().invoke(main, command + flags)
    assert outcome.exit_code == 0, outcome.output
    assert entries(ss.open(tmp_path / "graph.zarr")) == expected


def test_a_question_shows_the_rows_under_numbered_columns():
    assert refusal(CASES / "count_column.csv").splitlines()[1:4] == [
        "    0       1       2",
        "    source  target  count",
        "    a       b       30",
    ]


def test_stated_options():
    for sep in (None, "::"):
        A = ss.read_edgelist(CASES / "double_colon.dat", bipartite=True, weight=2, sep=sep)
        assert entries(A) == {(1, 10): 4, (1, 11): 5, (2, 10): 3}
    A = ss.read_edgelist(CASES / "hash_header.tsv", weight="Combined_Score")
    assert entries(A)["AAA", "BBB"] == 0.9
    assert ss.read_edgelist(CASES / "edge_number_first.tab", source=1, target=3).shape == (3, 3)
    for name in ("relation_in_middle.sif", "edge_number_first.tab", "date_first.csv"):
        assert "source=" in refusal(CASES / name, weight=None)


@pytest.mark.parametrize(
    ("case", "name", "expected"),
    [
        (
            "adjacency_list.txt",
            "adjacency list",
            cycle(1, 2, 3) | both_ways([(1, 4), (5, 1), (5, 2)]),
        ),
        ("neighbours_in_one_field.tsv", "adjacency list", cycle(0, 1, 2) | both_ways([(0, 3)])),
        ("a b c d\nb c\nc\n", "adjacency list", both_ways(["ab", "ac", "ad", "bc"])),
        ("0\t1,2\n1\t0,2\n2\t0,1\n", "adjacency list", cycle("0", "1", "2")),
        (
            "node,links\na,\"['b', 'c d']\"\nb,\"['c d']\"\nc d,[]\n",
            "adjacency list",
            cycle("a", "b", "c d"),
        ),
        ("[\n[1, 2],\n[2, 3]\n]\n", "bracketed", both_ways([(1, 2), (2, 3)])),
        ("('a', 'b')\n('b', 'c')\n", "bracketed", both_ways(["ab", "bc"])),
        ("tiny.gml", "GML", both_ways([(0, 1)])),
        ("pajek.net", "Pajek", both_ways([(1, 2), (3, 4)])),
        ('*Vertices 3 1\n1 "a"\n*Edgeslist\n1 2 3\n\n', "Pajek", both_ways([(1, 2), (1, 3)])),
        (
            "*Vertices 3\n*Arcs\n1 2 5 c Red\n*Edges\n1 2\n2 3 4\n*Partition p\n*Vertices 3\n1\n",
            "Pajek",
            {(1, 2): 6, (2, 1): 1, (2, 3): 4, (3, 2): 4},
        ),
        ('*Vertices 2\n1 "a"\n2 "a"\n*Matrix\n0 3\n0 0\n', "Pajek", {("1", "2"): 3}),
        ("digraph G {\n a -> b [weight=2];\n b -> c;\n}\n", "DOT", {("a", "b"): 2, ("b", "c"): 1}),
        (
            "rows.libsvm",
            "libsvm",
            {
                (0, 0): 0.5,
                (0, 1): 1,
                (0, 3): 0.25,
                (1, 0): 0.1,
                (1, 2): 2,
                (2, 1): 0.7,
                (2, 2): 1,
                (2, 3): 0.5,
            },
        ),
        ("tuple_nodes.txt", "tuples", cycle("(0, 0)", "(1, 0)", "(1, 1)", "(0, 1)")),
        ("% a note\n4 4\n2 3 4\n1 3\n1 2\n1\n", "METIS", cycle(1, 2, 3) | both_ways([(1, 4)])),
        ("3 2 1\n2 7 3 9\n1 7\n1 9\n", "METIS", both_ways({(1, 2): 7, (1, 3): 9})),
        ("4 2 11\n8 2 7 3 9\n8 1 7\n8 1 9\n1\n", "METIS", both_ways({(1, 2): 7, (1, 3): 9})),
        ("c a note\np edge 3 2\ne 1 2\ne 2 3\n", "DIMACS", both_ways([(1, 2), (2, 3)])),
        ("p sp 3 2\na 1 2 5\na 2 3 7\n", "DIMACS", {(1, 2): 5, (2, 3): 7}),
        (
            "\n".join(networkx.generate_graphml(networkx.Graph(["ab"]))),
            "GraphML",
            both_ways(["ab"]),
        ),
        ("\n".join(networkx.generate_gexf(networkx.Graph(["ab"]))), "GEXF", both_ways(["ab"])),
        ("a b {'weight': 3}\n", "dictionaries", both_ways({("a", "b"): 3})),
    ],
)
def test_other_formats_are_named_with_a_way_in(file, case, name, expected):
    message = refusal(file(case), on_bad_lines="skip")
    assert name in message.replace(str(file(case)), "")
    code = re.search(r"    A = (.*)", message)[1]
    assert code in CliRunner().invoke(main, ["svd", str(file(case)), "-k", "1"]).output
    modules = {
        "streamsvd": ss,
        "networkx": networkx,
        "sklearn": sklearn,
        "re": re,
        "csv": csv,
        "ast": ast,
    }
    assert entries(eval(code, modules)) == expected


@pytest.mark.parametrize(
    ("case", "shape"),
    [("square_matrix.csv", (5, 5)), ("named_square.csv", (4, 4)), ("points.csv", (4, 3))],
)
def test_tables_are_not_taken_for_edges(tmp_path, case, shape):
    assert "use read_table" in refusal(CASES / case)
    command = ["ingest", str(CASES / case), str(tmp_path / "table.zarr")]
    assert "use --table" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--table"]).exit_code == 0
    rows = np.loadtxt(CASES / case, delimiter=",", skiprows=int(case != "square_matrix.csv"))
    assert rows.shape == shape
    for A in (ss.read_table(CASES / case), ss.open(tmp_path / "table.zarr")):
        np.testing.assert_array_equal(A.to_numpy(), rows)


def test_a_large_share_of_lines_is_never_skipped(file):
    path = file(RING + "1 NULL\n" * 10)
    assert "skip" not in refusal(path).replace(str(path), "")
    assert "10 of 50" in refusal(path, on_bad_lines="skip")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_footer_is_left_out_of_a_file_in_many_pieces(tmp_path, cramped, compress):
    lines = "".join(f"{i},{i + 1}\r\n" for i in range(9000)) + "\r\nTotal,9000\r\n(end)\r\n,\r\n"
    (tmp_path / "edges").write_bytes(compress(lines.encode()))
    with cramped():
        A = ss.read_edgelist(tmp_path / "edges", skip_footer=2, directed=True)
    assert entries(A) == {(i, i + 1): 1 for i in range(9000)}


def test_workers_find_a_stray_line(file, client):
    with client.as_current():
        assert "skip_footer=1" in refusal(file(RING + "41 80\n"))


@pytest.mark.parametrize("names", [("xaa", "xab"), ("part-9.csv", "part-10.csv")])
@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("weight,to,from", {}),
        ("w,b,a", {"source": "a", "target": "b", "weight": "w"}),
        ("w,b,a", {"source": 2, "target": 1, "weight": 0, "header": True}),
    ],
)
def test_parts_inherit_the_header_of_the_first(tmp_path, names, header, options):
    (tmp_path / names[0]).write_text(f"{header}\n5,y,x\n")
    (tmp_path / names[1]).write_text("6,z,y\n7,x,z\n")
    A = ss.read_edgelist([tmp_path / name for name in names], directed=True, **options)
    assert entries(A) == {("x", "y"): 5, ("y", "z"): 6, ("z", "x"): 7}


@pytest.mark.parametrize("edges", ["source,target\n1,2\n2,3\n", "1,2\n2,3\n"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("nodes.csv", "id,name\n1,ann\n2,bob\n"), ("labels.csv", "id,cluster\n1,0\n"), ("z", "1 0\n")],
)
def test_a_folder_holds_nothing_but_edges(tmp_path, edges, name, content):
    (tmp_path / "edges.csv").write_text(edges)
    (tmp_path / name).write_text(content)
    assert "must agree" in refusal(tmp_path)
    assert entries(ss.read_edgelist(tmp_path / "edges*")) == both_ways([(1, 2), (2, 3)])


def test_a_header_of_unknown_words_in_every_file_is_asked_about(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("taller,shorter\n" + WOOD)
    assert "header=True" in refusal(tmp_path)
    assert entries(ss.read_edgelist(tmp_path, header=True)) == both_ways(WOOD_EDGES)


@pytest.mark.parametrize("name", ["graph.labels", "categories.txt"])
def test_a_file_about_nodes_without_a_header_is_asked_about(tmp_path, name):
    (tmp_path / "graph.edges").write_text("1 2\n1 3\n2 3\n")
    (tmp_path / name).write_text("1 7\n2 7\n3 8\n")
    message = refusal(tmp_path)
    assert f"{name}: Each row" in message and advice(message, "every file") == "header=False"
    assert entries(ss.read_edgelist(tmp_path / "*.edges")) == cycle(1, 2, 3)
    everything = cycle(1, 2, 3) | both_ways([(1, 7), (2, 7), (3, 8)])
    assert entries(ss.read_edgelist(tmp_path, header=False)) == everything
    (tmp_path / "graph.edges").write_text("from to\n1 2\n")
    assert "must agree" in refusal(tmp_path)


def test_a_long_list_of_nodes_above_the_edges(tmp_path):
    (path := tmp_path / "g.tgf").write_text("".join(f"{i} n\n" for i in range(300)) + "#\n" + RING)
    assert advice(refusal(path), "TGF") == "skip_lines=300"
    assert entries(ss.read_edgelist(path, skip_lines=300)) == both_ways(RING_EDGES)


@pytest.mark.parametrize("header", ["dstAccount,srcAccount", "to_ip,from_ip"])
def test_a_target_may_come_first(file, header):
    assert entries(ss.read_edgelist(file(f"{header}\n1,2\n"), directed=True)) == {(2, 1): 1}


@pytest.mark.parametrize(
    "rows", ["x,a,b,c\na,9,,\nb,2,7,\nc,1,3,4\n", "0\n1 0\n2 2 0\n3 3 3 0\n4 1 1 1 0\n"]
)
def test_a_triangular_matrix_is_no_adjacency_list(file, rows):
    assert "networkx" not in refusal(file(rows))


@pytest.mark.parametrize(
    ("content", "hint", "options", "expected"),
    [
        (b"1:2\n2:3\n", "pass sep=", {"sep": ":"}, both_ways([(1, 2), (2, 3)])),
        (b"a,b\nb,\xeb\n", "encoding='cp1252'", {"encoding": "cp1252"}, both_ways(["ab", "bë"])),
        ("a,b\n".encode("utf-16"), "encoding='utf-16'", {"encoding": "utf-16"}, both_ways(["ab"])),
        (b"1 2 5\n", "Add bipartite=True", {"weight": 2, "bipartite": True}, {(1, 2): 5}),
        (
            b"user,friend,n\n1,2,5\n",
            "put directed=False for bipartite=True",
            {"source": "user", "target": "friend", "weight": "n", "directed": False},
            both_ways({(1, 2): 5}),
        ),
        (
            b"9,8,7,6,5,1,2\n",
            "For edges, pass source= and target=",
            {"source": 5, "target": 6, "weight": None},
            both_ways([(1, 2)]),
        ),
        (b"0,1\n" + b"5,6\n" * 30, "header=False", {"header": False}, both_ways([(0, 1), (5, 6)])),
        pytest.param(
            b"#\n" * 100_000 + b"1 2\n",
            "skip_lines=",
            {"skip_lines": 100_000},
            both_ways([(1, 2)]),
            id="many comments",
        ),
    ],
)
def test_advice_in_prose_gives_the_right_matrix(tmp_path, content, hint, options, expected):
    (path := tmp_path / "edges.txt").write_bytes(content)
    assert hint in refusal(path)
    assert entries(ss.read_edgelist(path, **options)) == expected


def test_advice_that_takes_more_than_an_option(file, tmp_path):
    assert "pandas and pass the frame" in refusal(path := file('from,to\n"a\nb",c\n'))
    assert entries(ss.read_edgelist(pd.read_csv(path))) == both_ways([("a\nb", "c")])

    assert "Remove that one" in refusal(file("1;2;1,5\n1;3;1.234\n"), weight=2)
    A = ss.read_edgelist(file("1;2;1,5\n1;3;1234\n"), weight=2, decimal=",", directed=True)
    assert entries(A) == {(1, 2): 1.5, (1, 3): 1234}

    assert "Correct or remove it" in refusal(file(RING + "u v\n" + RING), header=False)
    assert entries(ss.read_edgelist(file(RING + RING))) == both_ways(RING_EDGES)

    path = file("u 7 1\nu 7 5\n")
    assert "duplicates=" in refusal(path, bipartite=True, weight=2)
    A = ss.read_edgelist(path, bipartite=True, weight=2, duplicates="last")
    assert entries(A) == {("u", 7): 5}

    path = file("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 5\n")
    assert "Name it *.mtx, or use `read_mtx`" in refusal(path)
    for A in (ss.read_mtx(path), ss.open(path.rename(tmp_path / "a.mtx"))):
        assert entries(A) == {(0, 1): 5}

    assert "A.to_zarr('matrix.zarr')" in refusal(CASES / "tiny.gml")
    ss.as_operator(networkx.read_gml(CASES / "tiny.gml", label="id")).to_zarr(tmp_path / "m.zarr")
    assert CliRunner().invoke(main, ["info", str(tmp_path / "m.zarr")]).exit_code == 0
    assert entries(ss.open(tmp_path / "m.zarr")) == both_ways([(0, 1)])


def test_files_of_which_only_some_have_weights(tmp_path):
    (tmp_path / "out.first").write_text("% sym posweighted\n1 2 5\n")
    (tmp_path / "out.second").write_text("% sym unweighted\n2 3 1\n")
    assert "Pass weight=None" in refusal(tmp_path)
    assert entries(ss.read_edgelist(tmp_path, weight=None)) == both_ways([(1, 2), (2, 3)])
