"""Any spelling, size of task and kind of id gives the matrix that plain Python makes."""

import random
from collections import defaultdict
from statistics import fmean

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streamsvd as ss
from streamsvd.errors import InputError
from streamsvd.ingest.runs import Runs, write_run
from streamsvd.kernels.sorting import sort_entries
from streamsvd.kernels.sorting_bits import pack, unpack
from streamsvd.runtime.location import Location

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=30)
RULES = {"sum": sum, "count": len, "mean": fmean, "max": max, "last": lambda values: values[-1]}


def expected(edges, structure, duplicates, symmetrize):
    pooled = symmetrize == "auto" and duplicates in ("mean", "max", "last")
    listed = defaultdict(list)
    for a, b, weight in edges:
        listed[tuple(sorted((a, b))) if structure == "undirected" and pooled else (a, b)] += [
            weight
        ]
    merged = {pair: RULES[duplicates](weights) for pair, weights in listed.items()}
    if structure != "undirected":
        return merged
    mirror = all(merged.get((b, a)) == weight for (a, b), weight in merged.items())
    rule = RULES[("mean" if mirror else "sum") if symmetrize == "auto" else symmetrize]
    result = {}
    for a, b in merged:
        result[a, b] = result[b, a] = rule([merged[at] for at in {(a, b), (b, a)} if at in merged])
    return result


def check(A, entries):
    coo = A.to_scipy().tocoo()
    pairs = zip(A.row_ids[coo.row].tolist(), A.col_ids[coo.col].tolist(), strict=True)
    assert dict(zip(pairs, coo.data.tolist(), strict=True)) == pytest.approx(entries)
    assert A.nnz == len(entries)
    for B, matrix in ((A, coo), (A.T, coo.T)):
        n = B.shape[0]
        assert B.row_ids.tolist() == sorted(set(B.row_ids.tolist()))
        assert (B.to_scipy() != matrix).nnz == 0
        assert_allclose(B.row_sums().read(0, n), matrix.sum(axis=1), atol=1e-9)
        assert_array_equal(B.row_sums(0).read(0, n), np.bincount(matrix.row, minlength=n))


NAMES = {
    "dense": lambda i: i - 50,
    "scattered": lambda i: (i * 0x9E3779B97F4A7C15) % 2**64 - 2**63,
    "text": lambda i: f"é{i}" if i % 97 == 96 else str(i),
}


@pytest.mark.parametrize("seed", range(18))
def test_spilled_ingest_matches_plain_python(tmp_path, cramped, seed):
    rng = random.Random(seed)
    name, skew = NAMES[list(NAMES)[seed % 3]], ["hub", "sorted", "one edge", "mirror"][seed % 4]
    structure = ["undirected", "directed", "undirected", "bipartite", "undirected"][seed % 5]
    duplicates = list(RULES)[seed // 2 % 5]
    symmetrize = rng.choice(["auto", "auto", "sum", "mean", "max"]) if seed % 5 % 2 == 0 else "auto"
    pairs = [(rng.randrange(400), rng.randrange(300)) for _ in range(2500)]
    if skew == "hub":
        pairs[::2] = [(7, b) for _, b in pairs[::2]]
    elif skew == "one edge":
        pairs[::2] = [(8, 3)] * 1250
    edges = [(name(a), name(b), rng.randrange(-8, 8) / 4) for a, b in pairs]
    if skew == "sorted":
        edges.sort()
    elif skew == "mirror":
        edges += [(b, a, weight) for a, b, weight in edges]
    path = tmp_path / "edges.csv"
    path.write_text("from,to,weight\n" + "".join(f"{a},{b},{w}\n" for a, b, w in edges))

    options = {structure: True} if structure != "undirected" else {"symmetrize": symmetrize}
    with cramped(300_000):
        A = ss.read_edgelist(path, duplicates=duplicates, **options)
        plain = ss.read_edgelist(path, weight=None, **options | {"symmetrize": "auto"})
    entries = expected(edges, structure, duplicates, symmetrize)
    check(A, entries)
    check(plain, dict.fromkeys(entries, 1))


def test_no_skew_makes_a_task_outgrow_its_share(tmp_path):
    """Half of each run is the same crowded keys, and the runs' other halves do not overlap."""
    folder, runs, everything = Location.of(tmp_path), [], []
    for run in range(12):
        keys = np.append(np.arange(2000), 2**60 + 2**40 * run + np.arange(2000) ** 3).astype(
            np.uint64
        )
        write_run(folder / str(run), keys, np.empty((len(keys), 0)), 16)
        runs.append((str(run), len(keys)))
        everything.append(keys)
    saved = Runs(folder, runs, 16, 0)
    windows = saved.even_windows(3000)
    assert max(np.diff(window.spans[:, :2]).sum() for window in windows) <= 3000 + 3 * 12 * 16
    merged = np.concatenate([saved.read(window)[0] for window in windows])
    assert_array_equal(merged, np.sort(np.concatenate(everything)))


def test_a_vast_shape_with_few_entries(tmp_path):
    path = tmp_path / "wide.mtx"
    path.write_text(
        "%%MatrixMarket matrix coordinate real general\n3 300000 2\n1 300000 2\n3 1 5\n"
    )
    with dask.config.set({"streamsvd.tile_side": 64, "streamsvd.workspace": 10**6}):
        A = ss.read_mtx(path)
    assert dict(A.T.to_scipy().todok()) == {(299999, 0): 2, (0, 2): 5}
    assert A.T.row_sums().read(299998, 300000).tolist() == [0, 2]


texts = st.text('ab7é #%,;|"\t', min_size=1, max_size=5).map(lambda text: f"n{text}x")
edge_lists = st.one_of(
    st.lists(st.tuples(ids, ids, st.floats(-1e6, 1e6)), min_size=1, max_size=12)
    for ids in (st.integers(-(2**63), 2**63 - 1), st.integers(0, 5), texts)
)


@seeded
@given(edge_lists, st.sampled_from(["\t", ",", ";", "|", " ", "  ", ", "]), st.randoms())
def test_any_spelling_gives_the_same_matrix(tmp_path_factory, edges, separator, rng):
    def spell(value):
        if isinstance(value, float):
            return repr(value).replace(".", "," if separator == ";" else ".")
        quoted = rng.random() < 0.2 or set(str(value)) & set(' \t,;|"')
        return '"{}"'.format(str(value).replace('"', '""')) if quoted else str(value)

    lines = [separator.join(map(spell, row)) for row in [("Source", "Target", "Weight"), *edges]]
    for extra in rng.choices(["", "  ", "# a note, or two"], k=rng.randrange(3)):
        lines.insert(rng.randrange(len(lines) + 1), extra)
    end = rng.choice(["\n", "\r\n", "\r"])
    path = tmp_path_factory.getbasetemp() / "spelling.txt"
    path.write_bytes(
        (rng.choice(["", "\ufeff"]) + end.join(lines) + rng.choice(["", end])).encode()
    )
    A = ss.read_edgelist(path, directed=True, duplicates="last")
    check(A, expected(edges, "directed", "last", "auto"))


FRAGMENTS = [
    *b'0 1 77 - . e , ; " # % x \xff \x00 source 99999999999999999999'.split(),
    b" ",
    b"\t",
]


@settings(seeded, max_examples=150)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, b"\n", b"\r", b"\n1 2\n"]), max_size=25).map(b"".join),
    st.sampled_from([{}, {"weight": 2}, {"on_bad_lines": "skip"}, {"comments": None}]),
)
def test_noise_is_read_or_refused(tmp_path_factory, content, options):
    path = tmp_path_factory.getbasetemp() / "noise.txt"
    path.write_bytes(content)
    try:
        report = ss.read_edgelist(path, **options).report
    except InputError as error:
        assert "noise.txt" in str(error)
    else:
        kinds = ("records", "comments", "blank_lines", "header_lines", "bad_lines")
        assert report["lines"] == len(content.splitlines()) == sum(report[kind] for kind in kinds)


@pytest.mark.parametrize("bits", [0, 1, 7, 33, 56, 57, 64])
def test_packing_and_sorting_keep_every_bit(bits):
    numbers = np.random.default_rng(bits).integers(0, 2**bits, 1001, np.uint64).repeat(2)
    keys, places = numbers.copy(), np.arange(len(numbers), dtype=float)[:, None].copy()
    sort_entries(keys, places)
    assert_array_equal(places[:, 0], np.argsort(numbers, kind="stable"))
    for original, ascending in ((numbers, False), (keys, True)):
        packed, starts = pack(original, 13, ascending)
        found = np.empty(len(original) - 26, np.uint64)
        unpack(np.append(packed[starts[2] :], np.zeros(8, np.uint8)), 13, ascending, found)
        assert_array_equal(found, original[26:])
