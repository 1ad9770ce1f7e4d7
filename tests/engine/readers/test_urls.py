"""Files behind URLs, on servers of our own, give what they give on disk."""

import os
import socket
import zipfile
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from threading import Thread

import fsspec
import numpy as np
import pandas as pd
import paramiko
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import streamsvd as ss
from streamsvd.runtime.location import Location

M = np.random.default_rng(0).integers(1, 99, (300, 4)).astype(float)
MATRICES = "x.npy", "x.zarr", "x.nc", "x4.nc", "store.zarr"
TABLES = "x.csv", "x.parquet"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    frame = pd.DataFrame(M, columns=list("abcd"))
    np.save(folder / "x.npy", M)
    zarr.create_array(folder / "x.zarr", data=M, chunks=(50, 4), shards=(100, 4))
    xr.DataArray(M).to_netcdf(folder / "x.nc", engine="scipy")
    xr.DataArray(M).to_netcdf(folder / "x4.nc", engine="h5netcdf")
    ss.as_operator(M).to_zarr(folder / "store.zarr")
    frame.to_csv(folder / "x.csv", index=False)
    frame.to_parquet(folder / "x.parquet")
    (folder / "e.dat").write_text("1 2\n2 3\n3 1\n")
    (folder / "parts").mkdir()
    frame[:100].to_csv(folder / "parts" / "0.csv", index=False)
    frame[100:].to_csv(folder / "parts" / "1.csv", index=False)
    (folder / "parts" / "_SUCCESS").touch()
    files = [path for path in folder.rglob("*") if path.is_file()]
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in files:
            archive.write(path, path.relative_to(folder))
    return folder


def assert_all_open(url_of, options=None, listed=True):
    for name in MATRICES:
        assert_array_equal(ss.open(url_of(name), options).to_numpy(), M, name)
    for name in TABLES + ("parts", "parts/*") * listed:
        assert_array_equal(ss.read_table(url_of(name), storage_options=options).to_numpy(), M, name)
    with pytest.raises(ss.InputError, match="use read_edgelist"):
        ss.open(url_of("e.dat"), options)
    assert ss.read_edgelist(url_of("e.dat"), storage_options=options).nnz == 6


class RangeHandler(SimpleHTTPRequestHandler):
    """Sends parts of files, and only to those who give the token."""

    def send_head(self):
        path = Path(self.translate_path(self.path))
        if not (path.is_file() and self.path.endswith("?token=a/b")):
            return self.send_error(404)
        content = path.read_bytes()
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        part = content[int(first) : int(last or len(content)) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(part))
        self.end_headers()
        return BytesIO(part)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RangeHandler, directory=folder)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{{}}?token=a/b".format
        server.shutdown()


def test_query_strings(web):
    with ss.config(storage_options={"key": "meant for S3", "secret": "s"}):
        assert_all_open(web, listed=False)
    with pytest.raises(FileNotFoundError) as missing:
        ss.open(web("typo.dat"))
    assert "token" not in str(missing.value)


def test_chains(folder, web, monkeypatch, tmp_path):
    monkeypatch.chdir(folder)
    assert_all_open("zip://{}::a.zip".format)
    assert_array_equal(ss.open(f"zip://x.npy::{web('a.zip')}").to_numpy(), M)
    cache = {"simplecache": {"cache_storage": str(tmp_path)}}
    assert_array_equal(ss.open(f"simplecache::{web('x.npy')}", cache).to_numpy(), M)


def test_an_archive_is_read_as_its_error_says(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "one.zip", "w") as archive:
        archive.write(folder / "x.csv", "inner/x.csv")
        archive.writestr("__MACOSX/inner/._x.csv", b"\0")
    with pytest.raises(ss.InputError, match="zip://") as asked:
        ss.read_table(tmp_path / "one.zip")
    assert_array_equal(ss.read_table(str(asked.value).split("'")[-2]).to_numpy(), M)


def test_object_storage_with_placeholders(folder, s3):
    url, options = s3
    remote = fsspec.filesystem("s3", **options)
    remote.put(f"{folder}/", url, recursive=True)
    for key in "parts/", "parts/empty/", "parts/old_$folder$", "new.zarr/":
        remote.call_s3("put_object", Bucket=url.removeprefix("s3://"), Key=key)
    assert_all_open(f"{url}/{{}}".format, options)
    with ss.config(storage_options={"s3": options, "https": {"headers": {"A": "b"}}}):
        assert_array_equal(ss.open(f"zip://x.npy::{url}/a.zip").to_numpy(), M)
        ss.as_operator(M).to_zarr(f"{url}/new.zarr")
        assert_array_equal(ss.open(f"{url}/new.zarr").to_numpy(), M)


@pytest.mark.posix
def test_wildcards_and_links_on_disk(folder, tmp_path):
    (tmp_path / "linked").symlink_to(folder / "parts")
    for source in tmp_path, folder / "parts" / "*", folder / "parts" / "**":
        assert_array_equal(ss.read_table(source).to_numpy(), M)
    (tmp_path / "_x.csv").write_bytes((folder / "x.csv").read_bytes())
    assert_array_equal(ss.read_table(tmp_path / "_*.csv").to_numpy(), M)


class Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == "secret" else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


class Files(paramiko.SFTPServerInterface):
    def __init__(self, server, root):
        self.root = root

    def stat(self, path):
        if not os.path.exists(self.root + path):
            return paramiko.SFTP_NO_SUCH_FILE
        return paramiko.SFTPAttributes.from_stat(os.stat(self.root + path), os.path.basename(path))

    def list_folder(self, path):
        if not os.path.isdir(self.root + path):
            return paramiko.SFTP_NO_SUCH_FILE
        return [self.stat(f"{path}/{name}") for name in os.listdir(self.root + path)]

    def open(self, path, flags, attributes):
        if not os.path.isfile(self.root + path):
            return paramiko.SFTP_NO_SUCH_FILE
        handle = paramiko.SFTPHandle()
        handle.readfile = BytesIO(Path(self.root + path).read_bytes())
        handle.stat = partial(self.stat, path)
        return handle


def test_sftp(folder):
    key, transports = paramiko.ECDSAKey.generate(), []

    def serve():
        with suppress(OSError):
            while True:
                transports.append(transport := paramiko.Transport(listener.accept()[0]))
                transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files, str(folder))
                transport.start_server(server=Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=serve, daemon=True).start()
        url = f"sftp://me:secret@127.0.0.1:{listener.getsockname()[1]}/{{}}"
        assert_all_open(url.format, {"look_for_keys": False, "allow_agent": False})
    for transport in transports:
        transport.close()


S3, WEB = {"key": "k", "secret": "s"}, {"headers": {"Authorization": "t"}}


@pytest.mark.parametrize(
    ("options", "scratch", "protocols"),
    [
        (S3, None, ["s3"]),
        ({"client_kwargs": {"endpoint_url": "e"}}, None, ["s3"]),
        (WEB, "s3://b/scratch", ["http", "https"]),
        ({"anon": True}, None, ["s3", "gs"]),
        ({"token": "t"}, "gs://b/scratch", ["gs"]),
        ({"password": "p"}, "sftp://h/scratch", ["sftp"]),
        ({"s3": S3, "https": WEB}, None, ["s3", "https"]),
    ],
)
def test_options_go_only_to_their_protocol(options, scratch, protocols):
    with ss.config(storage_options=options, scratch=scratch):
        every = "s3", "gs", "http", "https", "sftp", "ftp"
        assert [name for name in every if Location.of(f"{name}://b/x").options] == protocols
