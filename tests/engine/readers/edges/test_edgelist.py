"""What an edge list means, and the errors for those that mean nothing or two things."""

import bz2
import gzip
import lzma

import numpy as np
import pyarrow as pa
import pytest

import streamsvd as ss
from streamsvd.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "edges.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ss.read_edgelist(path, **options)

    return read


def entries(A):
    coo = A.to_scipy().tocoo()
    pairs = zip(A.row_ids[coo.row].tolist(), A.col_ids[coo.col].tolist(), strict=True)
    return dict(zip(pairs, coo.data.tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "1 2\n2 3\n30 1\n",
        "1\t2\n2 3\n30\t1",
        "  1   2 \r\n\r\n2\t 3\r\n30 1\r\n",
        "1,2\r2,3\r30,1\r",
        "\ufeff1;2\n2;3\n;\n30;1\n",
        "1, 2\n2, 3\n30, 1\n",
        '"1","2"\n"2","3"\n"30","1"\n',
        "1|2\n2|3\n30|1\n",
        "1\t2;\n2\t3;\n30\t1;\n",
        "1;2;\n2;3;\n30;1;\n",
        "1,2,,\n,,,\n2,3,,\n30,1,,\n",
        '# a "comment\n1 2\n% another\n#4 5\n2 3\n30 1\n',
        "left right\n1 2\n2 3\n30 1\n",
        "My graph\n\nsource target\n1 2\n2 3\n30 1\n",
        "A report,\n,\n1,2\n2,3\n30,1\n",
        "Edges of my graph\nu,v\n1,2\n2,3\n30,1\n",
        "Exported today,\nSource,Target\n1,2\n2,3\n30,1\n",
        '"sep=,"\n1,2\n2,3\n30,1\n',
        "sep=;\n1;2\n2;3\n30;1\n",
        "id,Target,Source\n0,2,1\n1,3,2\n2,1,30\n",
        ",a,b\n0,1,2\n1,2,3\n2,30,1\n",
        "From Node\tTo Node\n1\t2\n2\t3\n30\t1\n",
        "1 2 {}\n2 3 {}\n30 1 {}\n",
    ],
)
def test_spellings(read, content):
    assert entries(read(content, directed=True)) == {(1, 2): 1, (2, 3): 1, (30, 1): 1}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("source,target,Weight\n1,2,0.5\n2,3,-2\n", {}),
        ("source;target;weight\n1;2;0,5\n2;3;-2\n", {}),
        ("1 2 +.5\n2 3 -2e0\n", {"weight": 2}),
        ("1 2 0,5\n2 3 -2\n", {"weight": 2, "decimal": ","}),
        ("# source target weight\n\n1 2 0.5\n2 3 -2\n", {}),
        ("% asym signed\n% 2 3 3\n1 2 .5 99\n2 3 -2 99\n", {}),
        ("w,b,a\n0.5,2,1\n-2,3,2\n", {"source": "a", "target": "b", "weight": "w"}),
        ("weight,a,b\n0.5,1,2\n-2,2,3\n", {}),
        ("1 2\n1 2 0.5\n2 3 -2\n", {"weight": 2, "skip_lines": 1}),
    ],
)
def test_weights(read, content, options):
    A = read(content, directed=True, **options)
    assert entries(A) == {(1, 2): 0.5, (2, 3): -2}
    assert A.dtype == np.float64
    assert A.report["lines"] == content.count("\n")
    kinds = ("records", "comments", "blank_lines", "header_lines", "bad_lines")
    assert A.report["lines"] == sum(A.report[kind] for kind in kinds)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_compressed_files_may_have_several_members_but_no_damage(read, compress):
    lines = [f"{i} {i * i}\n".encode() for i in range(2, 2000)]
    content = compress(b"a b\n" + b"".join(lines[:500])) + compress(b"".join(lines[500:]))
    assert entries(read(content, directed=True)) == {(i, i * i): 1 for i in range(2, 2000)}
    with pytest.raises(InputError, match="damaged or truncated"):
        read(content[:-20])


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("7 007\n7 8\n", ["007", "7", "8"]),
        ("US NA\nNA ZA\n", ["NA", "US", "ZA"]),
        ("1 2\n-0 +1\n", ["+1", "-0", "1", "2"]),
        (f"{2**63 - 1} {-(2**63)}\n0 -5\n", [-(2**63), -5, 0, 2**63 - 1]),
        (f"{2**63} 1\n", ["1", str(2**63)]),
        (f"{2**64 + 5} 5\n", [str(2**64 + 5), "5"]),
        ("12345678 123456789\n", [12345678, 123456789]),
        ('"Doe, J","say ""hi"""\nC#,Zoë 50%\nC#,"Doe, J"', ["C#", "Doe, J", "Zoë 50%", 'say "hi"']),
        ("n1 n2\nn2 n3\n", ["n1", "n2", "n3"]),
        ("person1,person2\nann,bob\n", ["ann", "bob"]),
        ("New York\tOslo\nOslo\tLa Paz\n", ["La Paz", "New York", "Oslo"]),
    ],
)
def test_ids_are_labels(read, content, ids):
    A = read(content)
    assert A.row_ids.tolist() == A.col_ids.tolist() == ids


def test_each_side_of_a_bipartite_list_has_its_own_ids(read):
    A = read("user,item\nann,7\nbob,7\nann,2\n", bipartite=True)
    assert entries(A) == {("ann", 2): 1, ("ann", 7): 1, ("bob", 7): 1}


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1 2 3\n2 1 3\n1 1 4\n", {}, {(1, 2): 3, (2, 1): 3, (1, 1): 4}),
        ("1 2 3\n2 1 5\n", {}, {(1, 2): 8, (2, 1): 8}),
        ("1 2 3\n2 1 3\n3 3 0\n", {"symmetrize": "sum"}, {(1, 2): 6, (2, 1): 6, (3, 3): 0}),
        ("1 2 3\n2 1 5\n", {"duplicates": "max"}, {(1, 2): 5, (2, 1): 5}),
        ("1 2 3\n2 1 4\n1 3 0\n", {}, {(1, 2): 7, (2, 1): 7, (1, 3): 0, (3, 1): 0}),
    ],
)
def test_undirected_weights(read, content, options, expected):
    assert entries(read(content, weight=2, **options)) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no edges"),
        ("source,target\n", {}, "no edges"),
        ("1\n2\n", {}, "two columns"),
        ("1 2\n3\n", {}, r"line 2: '3'. It has 1 field, not 2"),
        ("1 2\r\n\r\n3 4 5\r\n", {}, r"line 3: '3 4 5'. It has 3 fields"),
        ("1\n2 3\n4 5\n", {}, "line 1"),
        ("a,b\nb,\n", {}, "line 2.*id is empty"),
        ('a,b\nb,"c\n', {}, "line 2.*quoted"),
        ("1 2 1260759144\n", {}, "(?s)weight=2.*weight=None"),
        ("1 2 {'weight': 3}\n", {}, "networkx.read_edgelist"),
        ("1 2 1\n1 3 nan\n4\n", {"weight": 2}, "line 2.*finite"),
        ("1 2 1\n1 3 1e999\n", {"weight": 2}, "line 2.*finite"),
        ("1 2 1,5\n", {"weight": 2}, "decimal=','"),
        (b"1 2 4.\xff\n", {"weight": 2}, "line 1.*finite"),
        ("1;2;1,5\n1;3;1.234\n", {"weight": 2}, "thousands"),
        ("1 2 1e300\n", {"weight": 2, "dtype": "float32"}, "too large for float32"),
        ("a 1\n2 3\n4 5\n", {}, "line 1: 'a 1'.*header="),
        ("NA 1\n2 3\n4 5\n", {}, "line 1.*source is missing"),
        ("Name,Knows\nann,bob\n", {}, "header="),
        ("boss,aide\n" + "".join(f"u{i},u{i + 1}\n" for i in range(9)), {}, "header="),
        ("Friends\nann,bob\nbob,eve\n", {}, "skip_lines=1"),
        ("from,to\n1,2\nfrom,to\n3,4\n", {}, "line 3.*repeats the header"),
        ("id,a,b\n0,1,2\n", {}, "source="),
        ("a,b\n1,2\n", {"source": "a", "target": "c"}, r"target='c'.*\['a', 'b'\]"),
        ("1 2\n", {"weight": 2}, "2 columns"),
        ("#cats #dogs\n#cats #mice\n", {}, "comments=None"),
        ("ann #cats\n#cats bob\n", {}, "line 2.*comments=None"),
        ("u 7 1\nu 7 5\n", {"bipartite": True, "weight": 2}, r"\('u', 7\).*duplicates="),
        (b"a,b\nb,Zo\xeb\n", {}, "line 2.*encoding="),
        ("a,b\n".encode("utf-16"), {}, "encoding="),
        ("a,b\nc,d".encode("utf-16")[:-1], {"encoding": "utf-16"}, "not in the encoding"),
        (b"a,b\nb,\x81\n", {"encoding": "cp1252"}, "not in the encoding"),
        ("%%MatrixMarket matrix coordinate pattern general\n", {}, "read_mtx"),
        ("1 2\n", {"header": 0}, "header must be"),
        ("1 2\n", {"dtype": "int8"}, "dtype must be"),
        ("1 2\n", {"directed": True, "symmetrize": "max"}, "undirected"),
        pytest.param("1 2\n" + "x" * 2**21, {}, "1,048,576 bytes", id="long line"),
    ],
)
def test_errors_name_the_place_and_the_way_out(read, tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, store=tmp_path / "store", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["edges.txt"]


def test_the_ways_out_work(read):
    assert entries(read("#a #b\n", comments=None, directed=True)) == {("#a", "#b"): 1}
    assert read("a b\n#c d\n", comments="#").shape == (2, 2)
    assert read("a 1\n2 3\n4 5\n", header=False, mixed_ids=True).shape == (6, 6)
    assert read("a 1\n2 3\n4 5\n", header=True).shape == (4, 4)
    assert entries(read(",0,1\n0,5,6\n", header=True, directed=True)) == {(5, 6): 1}
    assert read("1 2 9\n", weight=None).report["ignored_columns"] == [2]
    for encoding in ("utf-16", "cp1252"):
        A = read("from,to\nZoë,Åsa\n".encode(encoding), encoding=encoding)
        assert A.row_ids.tolist() == ["Zoë", "Åsa"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd])
def test_a_long_file_in_another_encoding(read, compress):
    edges = {(f"é{i}", f"😀{i}"): 1 for i in range(5000)}
    text = "from,to\r\n" + "".join(f"{a},{b}\r\n" for a, b in edges)
    assert entries(read(compress(text.encode("utf-16")), encoding="utf-16", directed=True)) == edges


def test_skipped_lines_are_counted_and_leave_no_trace(read):
    A = read("1 2 1\nx\nfive 6 heavy\n# note\n2 1 1\n1 2 1\n3 3 1\n", weight=2, on_bad_lines="skip")
    assert entries(A) == {(1, 2): 3, (2, 1): 3, (3, 3): 1}
    counts = {
        "lines": 7,
        "bad_lines": 2,
        "comments": 1,
        "edges": 1,
        "loops": 1,
        "merged_repeats": 2,
    }
    assert counts.items() <= A.report.items()
    assert A.report["first_bad_line"].endswith("edges.txt, line 2")


def test_the_first_bad_line_is_reported_whichever_task_meets_one(read, cramped):
    lines = [f"{i} {i + 1}" for i in range(9000)]
    lines[6000] = lines[8000] = "oops"
    with cramped(), pytest.raises(InputError, match="line 6002: 'oops'"):
        read("\r\n".join(["source target", *lines]))


def test_globs_folders_and_lists(tmp_path):
    (tmp_path / "a.csv").write_text("source,target\n1,2\n")
    (tmp_path / "b.csv").write_bytes(gzip.compress(b"target\tsource\nx\t2\n"))
    (tmp_path / "c.csv").write_text("")
    (tmp_path / "_SUCCESS").write_text("not edges at all")
    for source in (tmp_path / "*.csv", tmp_path, [tmp_path / "b.csv", str(tmp_path / "a.csv")]):
        assert entries(ss.read_edgelist(source, directed=True)) == {("1", "2"): 1, ("2", "x"): 1}
    (tmp_path / "d.csv").write_text("source,target,weight\n1,2,3\n")
    for source, message in [("*.csv", "must agree"), ("*.tsv", "no file"), ("e", "not exist")]:
        with pytest.raises(InputError, match=message):
            ss.read_edgelist(tmp_path / source)


@pytest.mark.parametrize(
    ("name", "options", "shape", "edges"),
    [
        ("polblogs/edges.txt", {}, 1224, 16715),
        ("football/edges.txt", {}, 115, 613),
        ("football/football_edges.csv", {}, 115, 613),
        ("email-eu-core/email-Eu-core.txt", {}, 1005, 16064),
        ("cora/cora.cites", {}, 2708, 5278),
        ("pubmed/edges.txt", {}, 19717, 44324),
        ("lastfm-asia/lastfm_asia_edges.csv", {}, 7624, 27806),
        ("citeseer-linqs/citeseer.cites", {}, 3327, 4552),
        ("ca-grqc/CA-GrQc.txt", {}, 5242, 14484),
        ("wiki-vote/Wiki-Vote.txt", {"directed": True}, 7115, 103689),
        ("konect-opsahl-usairport/out.opsahl-usairport", {}, 1574, 28236),
        ("asoiaf/asoiaf-all-edges.csv", {}, 796, 2823),
        ("eurosis/edges.txt.gz", {}, 1285, 6462),
        ("internet-as/edges.txt.gz", {}, 23752, 58416),
        ("blogcatalog/edges.txt.gz", {}, 10312, 333983),
        ("dblp/edges.txt.gz", {}, 51264, 127968),
        ("minnesota/edges.txt", {}, 2642, 3303),
        ("lastfm-plays/plays.tsv.gz", {"bipartite": True, "weight": 2}, (1892, 17632), 92834),
        (
            "filmtrust/ratings.txt",
            {"bipartite": True, "weight": 2, "duplicates": "last"},
            (1508, 2071),
            35494,
        ),
        ("movielens-small/ratings.csv", {"bipartite": True, "weight": None}, (671, 9066), 100004),
    ],
)
def test_published_counts(data_dir, name, options, shape, edges):
    A = ss.read_edgelist(data_dir / name, **options)
    assert (A.shape, A.report["edges"]) == (tuple(np.broadcast_to(shape, 2)), edges)
    assert A.weighted == name.startswith(("konect", "asoiaf", "lastfm-plays", "filmtrust"))


@pytest.mark.parametrize("header", ["userId,movieId", "USER_ID,item_id", "customer,product"])
def test_users_and_items_are_not_merged_unasked(tmp_path, header):
    (tmp_path / "ratings.csv").write_text(f"{header}\n1,2\n2,1\n1,1\n")
    with pytest.raises(ss.InputError, match="bipartite=True"):
        ss.read_edgelist(tmp_path / "ratings.csv")
    assert ss.read_edgelist(tmp_path / "ratings.csv", directed=False).nnz == 3
    assert ss.read_edgelist(tmp_path / "ratings.csv", bipartite=True).report["edges"] == 3


def test_edges_listed_in_memory():
    A = ss.read_edgelist([("a", "b", 2.0), ("b", "c", 3.0)], weight=2, directed=True)
    assert A.to_scipy().toarray().tolist() == [[0, 2, 0], [0, 0, 3], [0, 0, 0]]
    assert list(ss.read_edgelist(np.array([[5, 9], [9, 7]])).row_ids) == [5, 7, 9]
    with pytest.raises(ss.InputError, match=r"streamsvd\.open"):
        ss.read_edgelist("graph.zarr")
