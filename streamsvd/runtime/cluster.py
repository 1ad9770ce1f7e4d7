"""Running tasks on the workers of a `distributed.Client`."""

import logging
import pickle
import socket
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from streamsvd.errors import ResourceError, warn
from streamsvd.runtime.location import Location
from streamsvd.runtime.machine import enclosing_worker
from streamsvd.runtime.plan import Plan, cluster_plan
from streamsvd.runtime.scratch import Scratch, scratch_place
from streamsvd.runtime.shipping import Parcel, pack

_LARGEST_IN_GRAPH = 1 << 20
_PATIENCE = 2.0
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
        if _is_connected(client):
            raise
        raise ResourceError(_LOST) from None


def _is_connected(client: Any) -> bool:
    stream = client.scheduler_comm
    return client.status == "running" and stream is not None and not stream.closed()


def require_visible(location: Location, what: str) -> None:
    """Refuse an existing file that the active client's workers cannot see."""
    client = active_client()
    if client is None or location in _seen_by_workers.setdefault(client, set()):
        return
    answers = client.run(_Sealed(pack(location.exists), "check"), on_error="return")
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


def run_on_workers(
    client: Any,
    name: str,
    function: Callable[[Any], Any],
    items: Sequence[Any],
    advance: Callable[[], None],
) -> list[Any]:
    from distributed import span

    with ExitStack() as cleanup:
        if scratch_place().is_local:
            function = _AtMostOnce(function, cleanup.enter_context(Scratch("finished")))
            items = list(enumerate(items))
        parcel = pack(function)
        if len(parcel.payload) * len(items) > _LARGEST_IN_GRAPH:
            file = cleanup.enter_context(Scratch("task")) / "function"
            file.write(parcel.payload)
            parcel = pack(_Stored(file, parcel.credentials))
        sealed, token = _Sealed(parcel, name), uuid.uuid4().hex
        futures: dict[int, Any] = {}
        cleanup.callback(lambda: futures and client.cancel(list(futures.values())))

        def submit(index: int, home: str | None) -> None:
            where = {"workers": [home], "allow_other_workers": True} if home else {}
            key = f"{name}-{token}-{index}" + ("" if home else "-0")
            with span(name):
                item = _Sealed(pack(items[index]), "item")
                futures[index] = client.submit(sealed, item, key=key, **where)
            futures[index].add_done_callback(lambda done: finished.put((index, done)))

        # The same share of the rows goes to the same worker, whose cache has its tiles.
        addresses, finished = sorted(client.nthreads()) or [None], SimpleQueue[tuple[int, Any]]()
        homes = {i: addresses[i * len(addresses) // len(items)] for i in range(len(items))}
        for index, home in homes.items():
            submit(index, home)
        results: list[Any] = [None] * len(items)
        while homes:
            try:
                index, future = finished.get(timeout=_PATIENCE)
            except Empty:
                if not _is_connected(client):
                    raise ResourceError(_LOST) from None
                for index in _stranded(client, homes, futures):
                    homes[index] = None
                    futures[index].cancel()
                    submit(index, None)
                continue
            if index in futures and future is futures[index]:
                results[index] = future.result()
                del homes[index], futures[index]
                advance()
        return results


def _stranded(client: Any, homes: dict[int, Any], futures: dict[int, Any]) -> list[int]:
    """Once no worker at all was there, Dask keeps a task waiting for its own, even if dead."""
    running = client.processing()
    keys = {key for held in running.values() for key in held}
    return [
        index
        for index, home in homes.items()
        if home and home not in running and futures[index].key not in keys
    ]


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
        logger = logging.getLogger("distributed.client")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        client = stack.enter_context(Client(target))
        with explaining_losses(client):
            yield client


class _Sealed:
    """A pickled value. Dask logs a failed task's arguments, and these may hold credentials."""

    def __init__(self, parcel: Parcel, name: str) -> None:
        self.parcel, self.__name__ = parcel, name

    def __repr__(self) -> str:
        return f"<{self.__name__}>"

    def __call__(self, *arguments: "_Sealed") -> Any:
        return self.parcel.open()(*(item.parcel.open() for item in arguments))


class _AtMostOnce:
    """Dask reruns a finished task if its worker dies, perhaps after the next stage has begun.

    By then the mapped files that it wrote may be in use, so the rerun only repeats its answer.
    """

    def __init__(self, function: Callable[[Any], Any], folder: Location) -> None:
        self.function, self.folder = function, folder

    def __call__(self, numbered: tuple[int, Any]) -> Any:
        index, item = numbered
        answer = self.folder / str(index)
        if answer.exists():
            return pickle.loads(answer.read())
        self.folder.names()  # raises if the stage is over
        result = self.function(item)
        answer.write(pack(result).payload)  # a rerun's own task brings the credentials
        return result


class _Stored:
    def __init__(self, file: Location, credentials: bytes) -> None:
        self.file, self.credentials = file, credentials

    def __call__(self, item: Any) -> Any:
        return Parcel(self.file.read(), self.credentials).open()(item)


def _workers(client: Any) -> dict[str, Any]:
    workers: dict[str, Any] = client.scheduler_info(n_workers=-1)["workers"]
    return workers
