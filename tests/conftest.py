import os
import sys
import uuid
from pathlib import Path

import dask
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # tests talk only to servers of their own
# Child processes then import the same files as the tests, and share their compiled kernels.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs POSIX signals, links or fork")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux's /proc or /dev")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets, which are not part of the project."""
    folder = Path(os.environ.get("STREAMSVD_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set STREAMSVD_DATA to the folder of public data sets")
    return folder


@pytest.fixture
def cramped():
    """Settings under which small data is cut into many tiles, chunks and blocks, and spills."""
    return lambda workspace=200_000: dask.config.set(
        {
            "streamsvd.workspace": workspace,
            "streamsvd.tile_side": 128,
            "streamsvd.chunk_entries": 1000,
        }
    )


@pytest.fixture(scope="session")
def cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="2GB",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as started:
        yield started


@pytest.fixture
def client(cluster):
    """A client of two worker processes. It is in use only inside ``with client.as_current():``."""
    from distributed import Client

    connected = Client(cluster, set_as_default=False)
    yield connected
    connected.close()


@pytest.fixture
def s3():
    """The URL of an empty bucket on a server of our own, and its `storage_options`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "test", "secret": "test", "endpoint_url": endpoint}
    bucket = f"test-{uuid.uuid4().hex}"
    s3fs.S3FileSystem(**options).mkdir(bucket)
    yield f"s3://{bucket}", options
    server.stop()
