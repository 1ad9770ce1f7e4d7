import gzip
import os
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import streamsvd as ss
from streamsvd.cli import main


@pytest.fixture(autouse=True)
def edges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ss.datasets.BlockModel(300, 4000, 3).write("edges.txt")


def run(line, code=0):
    outcome = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert outcome.exit_code == code, outcome.output
    return outcome.output


@pytest.mark.parametrize("output", ["factors.zarr", "factors.parquet"])
@pytest.mark.parametrize("solver", ["block-krylov", "rs-rsvd"])
def test_ingest_then_svd(output, solver):
    assert "4,000" in run("ingest edges.txt graph.zarr --directed")
    assert "every file is sound" in run("info graph.zarr --verify")
    assert run(f"svd graph.zarr -k 3 -o {output} --solver {solver} --quiet") == ""
    exact = np.linalg.svd(ss.open("graph.zarr").to_scipy().toarray(), compute_uv=False)
    np.testing.assert_allclose(ss.read_result(output).s, exact[:3], rtol=1e-4)
    assert "--overwrite" in run(f"svd graph.zarr -k 3 -o {output}", code=1)


@pytest.mark.parametrize("earlier", ["factors.zarr", "factors.parquet"])
def test_a_start_is_an_input_too(earlier):
    run(f"svd edges.txt -k 3 -o {earlier}")
    line = f"svd edges.txt -k 3 --start {earlier} --overwrite -o"
    assert "is an input" in run(f"{line} {earlier}", code=1)
    run(f"{line} later.zarr")


def test_ingest_says_how_to_store_an_array():
    np.save("cells.npy", cells := np.arange(6.0).reshape(3, 2))
    assert "add --table" in run("ingest cells.npy cells.zarr", code=1)
    run("ingest cells.npy cells.zarr --table")
    np.testing.assert_array_equal(ss.open("cells.zarr"), cells)


def test_a_dry_run_plans_and_writes_nothing():
    assert "scratch" in run("ingest edges.txt graph.zarr --dry-run")
    assert os.listdir() == ["edges.txt"]
    run("ingest edges.txt graph.zarr")
    assert "panels in memory" in run("cluster graph.zarr -k 3 -o labels.csv --dry-run")
    plan = run("svd graph.zarr -k 3 -o out.zarr --solver rs-rsvd --power 2 --dry-run")
    assert ["passes", "6"] in [line.split() for line in plan.splitlines()]
    assert sorted(os.listdir()) == ["edges.txt", "graph.zarr"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ingest absent.txt g.zarr", "absent.txt"),
        ("ingest empty.txt g.zarr", "empty.txt"),
        ("ingest cut.txt.gz g.zarr", "cut.txt.gz"),
        ("ingest bad.txt g.zarr", "line 3"),
        ("ingest nan.txt g.zarr", "line 2"),
        ("ingest edges.txt bad.txt", "left alone"),
        ("ingest edges.txt g.zarr --memory-limit 100MB", "at least"),
        ("ingest edges.txt g.zarr --memory-limit lots", "such as"),
        ("info g.zarr", "g.zarr"),
        ("svd edges.txt -k 301", "from 1 to 300"),
        ("svd edges.txt -k 3 -o out.txt", ".zarr or .parquet"),
        ("svd g.zarr -k 3 -o g.zarr --overwrite", "would be lost"),
        ("svd g.zarr -k 3 --directed", "does not apply"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, line, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "cut.txt.gz").write_bytes(
        gzip.compress((tmp_path / "edges.txt").read_bytes())[:-50]
    )
    (tmp_path / "bad.txt").write_text("1 2\n2 3\n4\n5 6\n")
    (tmp_path / "nan.txt").write_text("source target weight\n1 2 nan\n")
    before = sorted(os.listdir())
    (error,) = run(line, code=1).splitlines()
    assert message in error
    assert sorted(os.listdir()) == before


def test_the_demo_runs_as_a_program():
    arguments = [sys.executable, "-m", "streamsvd", "demo", "--nodes", "3000"]
    assert "agreement" in subprocess.check_output(arguments, text=True)


def test_svd_of_a_table():
    M = np.random.default_rng(0).normal(size=(50, 6))
    np.savetxt("rows.csv", M, delimiter=",")
    run("svd rows.csv --table -k 2 -o out.zarr")
    np.testing.assert_allclose(ss.read_result("out.zarr").s, np.linalg.svd(M)[1][:2])
    assert "passes" in run("svd rows.csv --table -k 2 --dry-run")
    assert "--directed" in run("svd rows.csv --table -k 2 --directed", code=1)


@pytest.mark.parametrize("name", ["m.h5", "m.hdf5", "zarr-without-a-suffix"])
def test_commands_take_what_open_takes(name):
    M = np.random.default_rng(0).normal(size=(50, 6))
    if name.startswith("zarr"):
        zarr.create_array(name, data=M)
    else:
        with h5py.File(name, "w") as file:
            file["values"] = M
    run(f"svd {name} -k 2 -o out.zarr")
    np.testing.assert_allclose(ss.read_result("out.zarr").s, np.linalg.svd(M)[1][:2])


def test_an_integer_edge_list_loads_no_heavy_library():
    code = (
        "import sys; from streamsvd.cli import main;"
        "main('cluster edges.txt -k 3 -o labels.csv -q'.split(), standalone_mode=False);"
        "print(*{'pandas', 'sklearn', 'zarr', 'h5py'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.posix
def test_ctrl_c_on_a_local_cluster_is_quiet_and_leaves_no_scratch():
    os.mkdir("scratch")
    line = "svd edges.txt -k 3 --solver rs-rsvd --power 100000 --dashboard --scratch scratch"
    command = [sys.executable, "-m", "streamsvd", *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        while not os.listdir("scratch") and process.poll() is None:
            time.sleep(0.05)
        time.sleep(1)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        try:
            printed = process.communicate(timeout=60)[1].decode()
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert "Aborted" in printed
    assert "KeyboardInterrupt" not in printed
    assert not os.listdir("scratch")
