"""No output destroys data, and each refusal leaves everything as it was."""

import builtins
import errno
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.inference import MatrixCompletion, SpectralClustering
from streamsvd.runtime import scheduler
from streamsvd.runtime.location import Location
from streamsvd.runtime.machine import mount_of
from streamsvd.storage import placing
from streamsvd.storage.arrays import MemoryArray
from streamsvd.storage.export import write_columns
from streamsvd.storage.outputs import require_apart

EDGES = pd.DataFrame(ss.datasets.BlockModel(100, 1500, 2, tail=None).edges(), columns=["u", "v"])
COLUMNS = {"x": MemoryArray(np.arange(3))}


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("parts")
    for number in range(2):
        EDGES[number::2].to_csv(f"parts/p{number}.csv", index=False)


@pytest.fixture
def links():
    os.symlink("parts/p0.csv", "link.csv")
    os.symlink("parts/p0.csv", "link.png")
    os.symlink("parts", "shortcut")
    os.symlink("o.csv", "dangling.csv")
    os.link("parts/p0.csv", "hard.csv")


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def refused(monkeypatch):
    def check(call, match):
        before = everything()
        with monkeypatch.context() as patch:
            patch.delattr(scheduler, "_run_task")  # no work may start
            if callable(call):
                with pytest.raises(ss.InputError, match=match):
                    call()
            else:
                outcome = CliRunner().invoke(main, [*call.split(), "--overwrite"])
                assert outcome.exit_code == 1 and re.search(match, outcome.output), outcome
        assert everything() == before

    return check


@pytest.mark.posix
@pytest.mark.parametrize(
    "writer",
    [
        "cluster {} -o",
        "cluster {} --column-output",
        "cluster {} --describe",
        "embed {} -k 2 -o",
        "pca {} -o",
        "pca {} --loadings",
        "complete {} --recommendations",
    ],
)
@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("parts", "parts/p0.csv"),
        ("parts/*.csv", "parts/../parts/p1.csv"),
        ("link.csv", "parts/p0.csv"),
        ("parts/p0.csv", "link.csv"),
        ("shortcut", "parts/p0.csv"),
        ("parts", "hard.csv"),
    ],
)
def test_no_command_replaces_an_input(links, refused, writer, source, output):
    refused(f"{writer.format(source)} {output}", "is an input")


@pytest.mark.posix
@pytest.mark.parametrize(
    ("line", "match"),
    [
        ("cluster parts -o o.csv --column-output ./o.csv", "same name"),
        ("cluster parts -o o.csv --describe dangling.csv", "same name"),
        ("cluster parts -o parts/o.csv --column-output shortcut/o.csv", "same name"),
        ("pca parts -o o.zarr --loadings o.zarr/l.csv", "inside the output"),
        ("pca parts --plot link.png", "is an input"),
        ("cluster parts --plot link.png", "is an input"),
        ("svd parts -k 2 -o o.zarr --checkpoint o.zarr/progress", "would be lost"),
    ],
)
def test_outputs_are_kept_apart(links, refused, line, match):
    refused(line, match)


@pytest.mark.posix
@pytest.mark.parametrize("output", ["parts/p0.csv", "link.csv", "shortcut/p1.csv", "hard.csv"])
def test_no_method_replaces_an_input(links, refused, output):
    clusters = SpectralClustering(2).fit(ss.read_edgelist("parts"))
    refused(lambda: clusters.write(output, overwrite=True), "is an input")
    refused(lambda: ss.datasets.BlockModel(10, 10).write(output), "is an input")


def test_an_input_on_object_storage_is_not_replaced(s3, refused):
    bucket, options = s3
    Location.of(f"{bucket}/parts/p.csv", options).write(Path("parts/p0.csv").read_bytes())
    with ss.config(storage_options=options):
        other_name = bucket.replace("s3:", "s3a:") + "/parts/p.csv"
        refused(f"cluster {bucket}/parts -o {other_name}", "is an input")
        refused(lambda: write_columns(other_name, COLUMNS), "is an input")


@pytest.mark.parametrize("fault", ["does not exist", "does not let these credentials write"])
def test_a_bucket_that_takes_no_output_is_found_first(s3, refused, fault):
    bucket, options = s3
    A, filesystem = ss.read_edgelist("parts/p0.csv"), Location.of(bucket, options).filesystem
    if fault == "does not exist":
        bucket += "-absent"
    else:
        ss.read_edgelist("parts/p0.csv", store=f"{bucket}/old.zarr", storage_options=options)
        name = bucket.removeprefix("s3://")
        rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject"}
        policy = {"Statement": [rule | {"Resource": f"arn:aws:s3:::{name}/*"}]}
        filesystem.call_s3("put_bucket_policy", Bucket=name, Policy=json.dumps(policy))
    with ss.config(storage_options=options):
        for line in [
            "cluster parts -o {}/o.csv",
            "cluster parts --plot {}/o.png",
            "svd parts -k 2 -o {}/o.zarr",
            "svd parts -k 2 -o {}/o.parquet",
            "ingest parts {}/o.zarr",
        ]:
            refused(line.format(bucket), fault)
        refused(lambda: A.to_zarr(f"{bucket}/o.zarr"), fault)
        old = f"{bucket}/old.zarr"
        refused(lambda: ss.read_edgelist("parts/p1.csv", store=old, append=True), fault)


def test_trying_a_bucket_leaves_nothing_in_it(s3):
    bucket = Location.of(*s3)
    write_columns(bucket / "new" / "o.csv", COLUMNS)
    assert bucket.filesystem.find(bucket.path) == [f"{bucket.path}/new/o.csv"]


@pytest.mark.parametrize(
    "line",
    ["cluster parts -o {}/new/o.csv", "svd parts -k 2 -o {}/o.zarr", "ingest parts {}/o.zarr"],
)
def test_a_dry_run_writes_nothing_and_still_finds_a_missing_bucket(s3, refused, monkeypatch, line):
    bucket, options = s3
    monkeypatch.delattr(Location, "write")
    with ss.config(storage_options=options):
        outcome = CliRunner().invoke(main, [*line.format(bucket).split(), "--dry-run"])
        assert outcome.exit_code == 0, outcome.output
        refused(line.format(f"{bucket}-absent") + " --dry-run", "does not exist")


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ("abfs://two@acme.dfs.core.windows.net/a.csv", False),
        ("abfs://one@else.dfs.core.windows.net/a.csv", False),
        ("zip://x.csv::abfs://two@acme.dfs.core.windows.net/a.csv", False),
        ("az://two/a.csv", False),
        ("abfss://one@acme.blob.core.windows.net/a.csv", True),
        ("zip://x.csv::abfs://one@acme.dfs.core.windows.net/a.csv", True),
        ("az://one/a.csv", True),
        ("simplecache::az://one/a.csv", True),
    ],
)
def test_azure_places_are_told_apart_by_account_and_container(refused, monkeypatch, other, is_same):
    monkeypatch.delattr(Location, "_resolved")  # the names alone decide
    output = Location.of("abfs://one@acme.dfs.core.windows.net/a.csv")
    source = Location.of(other, {"account_name": "acme"})
    if is_same:
        refused(lambda: require_apart([output], [source]), "is an input")
    else:
        require_apart([output], [source])


@pytest.mark.posix
def test_a_store_is_deleted_only_once_the_names_of_its_successor_are_on_disk(monkeypatch):
    flushed, when_deleting = set(), set()
    ss.read_edgelist("parts/p0.csv", store="g.zarr")
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(placing, "delete_files", lambda _: when_deleting.update(flushed))
    ss.read_edgelist("parts/p1.csv", store="g.zarr", append=True)
    needed = [Path(), Path("g.zarr"), *Path("g.zarr").rglob("*")]
    assert when_deleting >= {path.stat().st_ino for path in needed}


def test_a_half_deleted_store_does_not_come_back(monkeypatch):
    def die(folder):
        shutil.rmtree(f"{folder}/matrix")
        raise KeyboardInterrupt

    ss.read_edgelist("parts/p0.csv", store="g.zarr")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(placing, "delete_files", die)
        ss.read_edgelist("parts/p1.csv", store="g.zarr", append=True)
    shutil.rmtree("g.zarr")
    again = ss.read_edgelist("parts", store="g.zarr", append=True)
    assert (again.to_scipy() != ss.read_edgelist("parts").to_scipy()).nnz == 0


def test_a_result_that_was_read_back_can_be_written_again():
    for size in (2, 3):
        write_columns("o.csv", {"x": MemoryArray(np.arange(size) + 0.5)})
        assert ss.read_table("o.csv").shape[0] == size


def test_a_matrix_is_not_replaced_by_what_was_made_from_it(refused):
    A = ss.read_edgelist("parts", store="g.zarr")
    result, model = ss.svd(A, 2), MatrixCompletion(1).fit(np.outer(range(30), range(20)))
    A.center().to_zarr("dense.zarr")
    few, scaled = A[:10], 2 * ss.open("dense.zarr")
    refused(lambda: result.to_zarr("g.zarr", overwrite=True), "is an input")
    refused(lambda: model.save("g.zarr", overwrite=True), "is an input")
    refused(lambda: write_columns("g.zarr", COLUMNS), "is an input")
    refused(lambda: few.to_zarr("g.zarr", overwrite=True), "is an input")
    refused(lambda: scaled.to_zarr("dense.zarr", overwrite=True), "is an input")


@pytest.mark.parametrize("name", ["notes.txt", "matrix/notes.txt", "mine/zarr.json", ".hidden"])
def test_a_store_that_holds_a_users_file_is_not_replaced(refused, name):
    ss.read_edgelist("parts", store="g.zarr")
    Path("g.zarr/.DS_Store").touch()
    ss.read_edgelist("parts", store="g.zarr", overwrite=True)
    Path("g.zarr", name).parent.mkdir(exist_ok=True)
    Path("g.zarr", name).write_text("mine")
    refused(lambda: ss.read_edgelist("parts", store="g.zarr", overwrite=True), f"holds {name}")
    refused("ingest parts g.zarr", f"holds {name}")


def test_a_folder_or_a_users_parquet_file_is_not_replaced(refused):
    result = ss.svd(np.eye(4) * [4, 3, 2, 1], 2)
    os.mkdir("o.csv")
    refused("cluster parts -o o.csv", "is a folder")
    EDGES.to_parquet("parts/eigenvectors.parquet")
    refused(lambda: result.to_parquet("parts", overwrite=True), "left alone")
    refused(lambda: result.to_parquet("parts/p0.csv", overwrite=True), "left alone")


@pytest.mark.parametrize("name", ["o[1].csv", "o.parquet"])
def test_a_rerun_removes_what_a_killed_writer_left(name):
    for leftover in (".0123abcd.partial", ".streamsvd-lock", ".mine.partial"):
        Path(name + leftover).touch()
    write_columns(name, COLUMNS)
    assert sorted(os.listdir()) == [name, f"{name}.mine.partial", "parts"]


@pytest.mark.parametrize("full", ["scratch", "progress", "out"])
@pytest.mark.parametrize("output", ["out/o.zarr", "out/o.parquet"])
def test_a_full_disk_is_named(cramped, monkeypatch, full, output):
    os.mkdir("out")
    real_open, folder = builtins.open, Location.of(full).url

    def open_unless_full(file, mode="r", *others, **options):
        if str(file).startswith(folder) and mode == "wb":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(file, mode, *others, **options)

    monkeypatch.setattr(builtins, "open", open_unless_full)
    line = f"svd parts -k 2 -o {output} --scratch scratch"
    with cramped(1 << 26):
        outcome = CliRunner().invoke(
            main, line.split() + ["--checkpoint", "progress"] * (full == "progress")
        )
    assert f"The disk at {mount_of(folder)[0]} filled up while {folder}/" in outcome.output
    assert not [*Path().rglob("*.partial"), *Path().rglob("*unfinished"), *Path("out").glob("*/*")]


def test_a_store_goes_into_an_empty_folder_as_on_windows(monkeypatch):
    def rename(source, target, real=os.rename):
        if os.path.exists(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file that already exists")
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    os.mkdir("g.zarr")
    assert ss.read_edgelist("parts", store="g.zarr").shape == (100, 100)


@pytest.mark.parametrize("held", ["g.zarr", "g.zarr.streamsvd-unfinished"])
def test_a_finished_store_that_cannot_be_moved_is_kept(monkeypatch, held):
    def rename(source, target, real=os.rename):
        if source.endswith(held):
            raise PermissionError(errno.EACCES, "Access is denied")
        real(source, target)

    old = ss.read_edgelist("parts/p0.csv", store="g.zarr").nnz
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(ss.InputError, match="Access is denied") as refusal:
        ss.read_edgelist("parts", store="g.zarr", overwrite=True)
    shutil.copytree(str(refusal.value).rpartition(" is ")[2][:-1], "new.zarr")
    assert ss.open("g.zarr").nnz == old < ss.open("new.zarr").nnz


@pytest.mark.posix
@pytest.mark.parametrize("table", ["-o", "--column-output", "--describe"])
def test_a_plot_that_is_also_a_table_is_refused(table, refused):
    os.symlink("o.csv", "o.png")
    refused(f"cluster parts {table} o.csv --plot o.png", "are one file")


def test_a_fit_that_still_reads_its_store_outlives_saving_over_it(cramped):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((300, 30)) < 0.7, rng.normal(size=(300, 1)) * np.ones(30), np.nan)
    first = MatrixCompletion(1, tol=0.5, standardize=False).fit(X)
    first.save("model.zarr")
    with cramped(2000):
        model = MatrixCompletion.load("model.zarr")
    model.fold_in(300, [1, 2], [0.5, 0.4]).save("model.zarr", overwrite=True)
    for found in model, MatrixCompletion.load("model.zarr"):
        assert found.shape_ == (301, 30)
        assert found.predict(7, 3) == pytest.approx(first.predict(7, 3))
