"""Running a stage's tasks on the workers of a `distributed.Client`."""

import math
import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import dask
from dask.task_spec import Task

from streamsvd.runtime.cluster import require_connected
from streamsvd.runtime.location import Location
from streamsvd.runtime.scratch import Scratch, scratch_place
from streamsvd.runtime.shipping import Parcel, Sealed, pack

_LARGEST_IN_GRAPH = 1 << 20
_PATIENCE = 2.0
# The scheduler adds about 15 ms to a stage, which only a briefer one than this would notice.
_BRIEF_SECONDS = 0.2
_SECONDS_BETWEEN_LOOKS = 1.0


@dataclass
class _Tasks:
    name: str
    function: Sealed
    items: list[Sealed]
    #: The same share of the rows goes to the same worker, whose cache has its tiles.
    homes: list[str | None]
    advance: Callable[[], None]
    results: dict[int, Any] = field(default_factory=dict)

    def finish(self, index: int, result: Any) -> None:
        self.results[index] = result
        self.advance()

    def unfinished(self) -> list[int]:
        return [index for index in range(len(self.items)) if index not in self.results]


class Dispatcher:
    """Runs one job's stages through the scheduler.

    On one machine, a kind of stage that has proved brief goes straight to the workers, unless
    the scheduler is watched. Whatever fails or is declined on that way is left to the scheduler.
    """

    def __init__(self, client: Any, one_machine: bool) -> None:
        self._client, self._one_machine = client, one_machine
        self._seconds: dict[str, float] = {}
        self._looked_at, self._is_watched = -math.inf, False
        #: How many stages have lost a worker, whose task may yet wake and use their files.
        self.n_losses = 0

    def run(
        self,
        name: str,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        advance: Callable[[], None],
    ) -> list[Any]:
        began = time.monotonic()
        with ExitStack() as cleanup:
            if keeps_answers := scratch_place().is_local:
                function = _AtMostOnce(function, cleanup.enter_context(Scratch("finished")))
                items = list(enumerate(items))
            parcel = pack(function)
            if len(parcel.payload) * len(items) > _LARGEST_IN_GRAPH:
                file = cleanup.enter_context(Scratch("task")) / "function"
                file.write(parcel.payload)
                parcel = pack(_Stored(file, parcel.credentials))
            addresses = sorted(self._client.nthreads()) or [None]
            homes = [addresses[at * len(addresses) // len(items)] for at in range(len(items))]
            sealed = [Sealed(pack(item), "item") for item in items]
            stage = _Tasks(name, Sealed(parcel, name), sealed, homes, advance)
            if keeps_answers and self._may_go_straight(name):
                _run_straight(self._client, stage)
            if stage.unfinished():
                _run_scheduled(self._client, stage)
                self.n_losses += not {*addresses} <= {None, *self._client.nthreads()}
        self._seconds[name] = time.monotonic() - began
        return [stage.results[index] for index in range(len(items))]

    def _may_go_straight(self, name: str) -> bool:
        if not self._one_machine or self._seconds.get(name, math.inf) > _BRIEF_SECONDS:
            return False
        if time.monotonic() > self._looked_at + _SECONDS_BETWEEN_LOOKS:
            self._is_watched, self._looked_at = _is_watched(self._client), time.monotonic()
        return not self._is_watched


def _is_watched(client: Any) -> bool:
    """Whether something looks at the scheduler's tasks, and would take the cluster for idle."""

    def has_watcher(dask_scheduler: Any) -> bool:
        # The dashboard and performance reports add this plug-in when they are opened.
        return "task-stream" in dask_scheduler.plugins or bool(dask_scheduler.idle_timeout)

    is_adaptive = getattr(client.cluster, "_adaptive", None) is not None
    return is_adaptive or client.run_on_scheduler(has_watcher)


def _run_straight(client: Any, stage: _Tasks) -> None:
    """As ``client.run`` would, but over connections that stay open."""
    import asyncio

    async def ask(address: str) -> Any:
        own = {at: stage.items[at] for at, home in enumerate(stage.homes) if home == address}
        call = {"function": pickle.dumps(_run_here), "args": pickle.dumps((stage.function, own))}
        return await client.rpc(address).run(**call)

    loop, homes = client.loop.asyncio_loop, filter(None, set(stage.homes))
    asked = {asyncio.run_coroutine_threadsafe(ask(home), loop): home for home in homes}
    try:
        awaited = set(asked)
        while late := wait(awaited, _PATIENCE).not_done:
            require_connected(client)
            members = client.nthreads()  # one that has hung or gone may never answer
            awaited = {request for request in late if asked[request] in members}
    finally:
        for request in asked:
            request.cancel()
    for request in asked:
        if not request.cancelled() and not request.exception():
            for index, result in request.result().get("result", ()):
                stage.finish(index, pickle.loads(result))


async def _run_here(
    function: Sealed, items: dict[int, Sealed], dask_worker: Any
) -> list[tuple[int, bytes]]:
    """The results of the tasks that succeed, on the threads that run the worker's other tasks."""
    import asyncio

    def call(index: int) -> tuple[int, bytes]:
        return index, _pickled(function(items[index]))

    state = dask_worker.state
    if dask_worker.status.name != "running" or state.executing_count >= state.nthreads:
        return []  # it is short of memory, leaving or busy, and the scheduler may know a better one
    loop = asyncio.get_running_loop()
    calls = [loop.run_in_executor(dask_worker.executor, call, index) for index in items]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


def _run_scheduled(client: Any, stage: _Tasks) -> None:
    from distributed import span

    futures: dict[int, Any] = {}
    finished = SimpleQueue[tuple[int, Any]]()

    def submit(indices: list[int]) -> None:
        """In one message, since the client sends only one in every 10 ms."""
        token = uuid.uuid4().hex
        keys = {f"{stage.name}-{token}-{index}": index for index in indices}
        graph = {key: Task(key, stage.function, stage.items[at]) for key, at in keys.items()}
        homes = {key: [home] if (home := stage.homes[at]) else [] for key, at in keys.items()}
        with span(stage.name), dask.annotate(workers=homes.get, allow_other_workers=True):
            futures.update(zip(indices, client.get(graph, list(keys), sync=False), strict=True))
        for index in indices:
            futures[index].add_done_callback(lambda done, at=index: finished.put((at, done)))

    try:
        submit(stage.unfinished())
        while futures:
            try:
                index, future = finished.get(timeout=_PATIENCE)
            except Empty:
                require_connected(client)
                if stranded := _stranded(client, stage.homes, futures):
                    for index in stranded:
                        stage.homes[index] = None
                        futures[index].cancel()
                    submit(stranded)
                continue
            if index in futures and future is futures[index]:
                stage.finish(index, future.result())
                del futures[index]
    finally:
        if futures:
            client.cancel(list(futures.values()))


def _stranded(client: Any, homes: list[str | None], futures: dict[int, Any]) -> list[int]:
    """Once no worker at all was there, Dask keeps a task waiting for its own, even if dead."""
    running = client.processing()
    keys = {key for held in running.values() for key in held}
    return [
        index
        for index, future in futures.items()
        if homes[index] and homes[index] not in running and future.key not in keys
    ]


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
        answer.write(_pickled(result))
        return result


def _pickled(result: Any) -> bytes:
    """By value, as a worker's scratch would not last. Its reader has the credentials already."""
    return pack(result, substitute=False).payload


class _Stored:
    def __init__(self, file: Location, credentials: bytes) -> None:
        self.file, self.credentials = file, credentials

    def __call__(self, item: Any) -> Any:
        return Parcel(self.file.read(), self.credentials).open()(item)
