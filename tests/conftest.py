import os
from pathlib import Path

import dask
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")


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
