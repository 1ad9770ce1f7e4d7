"""The active `distributed.Client`: its workers, what they can see, and its loss."""

import logging
import socket
import sys
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from streamsvd.errors import ResourceError, warn
from streamsvd.runtime.location import Location
from streamsvd.runtime.machine import enclosing_worker
from streamsvd.runtime.plan import Plan, cluster_plan
from streamsvd.runtime.scratch import Scratch
from streamsvd.runtime.shipping import Sealed, pack

_QUIET_WAIT = 10.0
_LOST = (
    "The connection to the Dask scheduler was lost. Run this again when the cluster is back; "
    "with a checkpoint folder, it continues from where it was."
)
_seen_by_workers: weakref.WeakKeyDictionary[Any, set[Location]] = weakref.WeakKeyDictionary()
_on_this_machine: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def active_client() -> Any:
    if "distributed" not in sys.modules:
        return None
    if enclosing_worker() is not None:
        return None  # inside someone's task, ours could wait for ever for its thread
    try:
        client = sys.modules["distributed"].Client.current()
    except ValueError:
        return None
    return client if client.status == "running" else None


def plan_for(client: Any) -> Plan:
    while not (workers := _workers(client)):
        _await_a_worker(client)
    sizes = [(info["nthreads"], info["memory_limit"] or 0) for info in workers.values()]
    if client not in _on_this_machine:
        # No other machine can join workers on loopback; the client itself may be tunnelled in.
        loopback = all(info["host"] == "127.0.0.1" for info in workers.values())
        names = client.run(socket.gethostname, on_error="return").values() if loopback else []
        _on_this_machine[client] = set(names) == {socket.gethostname()}
    return cluster_plan(sizes, _on_this_machine[client])


def _await_a_worker(client: Any) -> None:
    """An adaptive cluster starts workers only for tasks, and a batch queue may take hours."""
    summons = client.submit(int, key=f"wait-{uuid.uuid4().hex}")
    try:
        summons.result(timeout=_QUIET_WAIT)
    except TimeoutError:
        warn("The Dask cluster has no workers yet. The job starts when one joins.")
        summons.result()


@contextmanager
def explaining_losses(client: Any) -> Iterator[None]:
    """Dask reports a lost scheduler in many ways, depending on what the client was doing."""
    from distributed import KilledWorker

    try:
        yield
    except KilledWorker as error:
        raise ResourceError(
            f"Several workers died while running the task {error.task}, the last of them "
            f"{error.last_worker.address}. Their logs say why; most often, they need more memory."
        ) from None
    except Exception:
        require_connected(client)
        raise


def require_connected(client: Any) -> None:
    stream = client.scheduler_comm
    if client.status != "running" or stream is None or stream.closed():
        raise ResourceError(_LOST) from None


def require_visible(location: Location, what: str) -> None:
    """Refuse an existing file that the active client's workers cannot see."""
    client = active_client()
    if client is None or location in _seen_by_workers.setdefault(client, set()):
        return
    answers = client.run(Sealed(pack(location.exists), "check"), on_error="return")
    blind = [worker for worker, seen in answers.items() if seen is False]
    if blind:
        raise ResourceError(
            f"Worker {blind[0]} cannot see {what} ({location}). Put it on a filesystem that "
            "every worker mounts at the same path, or on object storage such as s3://. For "
            "scratch files, set `scratch` in streamsvd.config."
        )
    if answers:  # an adaptive cluster may have no workers just now
        _seen_by_workers[client].add(location)


def require_shared_scratch(client: Any, place: Location) -> None:
    if place not in _seen_by_workers.setdefault(client, set()):
        with Scratch("probe") as folder:
            (folder / "probe").write(b"seen")
            require_visible(folder / "probe", "the scratch folder")
        _seen_by_workers[client].add(place)


@contextmanager
def job_span(name: str) -> Iterator[None]:
    from distributed import span

    with span(name):
        yield


@contextmanager
def connect(address: str | None, memory_limit: int | None) -> Iterator[Any]:
    """A client of the scheduler at `address` or, without one, of a new cluster on loopback."""
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        target = address or stack.enter_context(
            LocalCluster(
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",  # the default listens on every interface
                worker_dashboard_address="127.0.0.1:0",
                memory_limit=memory_limit or "auto",
            )
        )
        # The client logs tracebacks of what `explaining_losses` says in a sentence.
        for logger in map(logging.getLogger, ["distributed.client", "distributed.batched"]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        client = stack.enter_context(Client(target))
        with explaining_losses(client):
            yield client


def _workers(client: Any) -> dict[str, Any]:
    workers: dict[str, Any] = client.scheduler_info(n_workers=-1)["workers"]
    return workers
