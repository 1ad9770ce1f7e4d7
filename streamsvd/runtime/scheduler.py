"""Jobs and their tasks: flat Dask graphs, on threads or on the active client."""

import math
import sys
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import count
from os import getpid
from typing import Any, TypeVar

import dask
import numpy as np
from dask.local import get_async
from dask.task_spec import Task
from threadpoolctl import ThreadpoolController

from streamsvd.runtime import cluster
from streamsvd.runtime.credentials import concealing
from streamsvd.runtime.dispatch import Dispatcher
from streamsvd.runtime.interrupts import remembering_interrupts
from streamsvd.runtime.machine import enclosing_worker
from streamsvd.runtime.memory import pool, return_freed_memory, reusing_freed_memory
from streamsvd.runtime.plan import Plan, local_plan
from streamsvd.runtime.progress import Progress
from streamsvd.runtime.scratch import Scratch, scratch_place
from streamsvd.runtime.settings import configured_memory_limit
from streamsvd.runtime.shipping import Lent
from streamsvd.runtime.turns import Turns

Item = TypeVar("Item")
Result = TypeVar("Result")
_SECONDS_BETWEEN_MEASURES = 0.005
_THIS_PROCESS = uuid.uuid4().hex


@dataclass
class Job:
    """One call by a user, with everything that it calls in turn."""

    name: str
    plan: Plan
    client: Any
    progress: Progress
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    passes: int = 0
    stages: Iterator[int] = field(default_factory=count)
    #: The number of the pass under way, or 0. Until it ends, `passes` also counts those within it.
    open_pass: int = 0
    checkpoints: Counter[str] = field(default_factory=Counter)
    spare_files: list[tuple[int, Scratch]] = field(default_factory=list)
    #: Working copies of operators, which last as long as the job.
    copies: dict[object, Any] = field(default_factory=dict)
    interrupts: list[BaseException] = field(default_factory=list)
    #: What is left when the job ends, with its error if it fails.
    exits: ExitStack = field(default_factory=ExitStack)
    #: Whether a journal's step is under way, within which nothing has a checkpoint of its own.
    in_step: bool = False
    finished: bool = False
    measured_at: float = -math.inf

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self.client, self.plan.one_machine)

    def new_stage(self) -> str:
        """A name that no other stage of any job has."""
        return f"{self.token}-{next(self.stages)}"

    def measure(self) -> None:
        """`Plan.measure`, unless that was done so lately that little memory can have been taken."""
        if (now := time.monotonic()) - self.measured_at > _SECONDS_BETWEEN_MEASURES:
            self.plan.measure()
            self.measured_at = now

    def finish(self) -> None:
        self.finished = True
        self.copies.clear()
        self.spare_files.clear()
        self.progress.close()


@dataclass(frozen=True)
class _TaskSetting:
    plan: Plan
    job: str
    stage: str
    buffer_bytes: int
    #: The process that started the job.
    origin: str = _THIS_PROCESS


_job: ContextVar[Job | None] = ContextVar("streamsvd_job", default=None)
_task: ContextVar[_TaskSetting | None] = ContextVar("streamsvd_task", default=None)
_turns = ContextVar("streamsvd_turns", default=Turns())  # noqa: B039, one for all threads
_shared: dict[str, Any] = {}
_shared_lock = threading.Lock()
_cancelled: set[str] = set()
_blas_lock = threading.Lock()


@contextmanager
def job(name: str) -> Iterator[Job]:
    """Fix the plan, the scheduler and the progress bar, unless an enclosing job has.

    Wrap every public entry point in this, as a ``with`` block or a decorator.
    """
    if (enclosing := _job.get()) is not None:
        yield enclosing
        return
    task = _task.get()
    client = None if task else cluster.active_client()
    with ExitStack() as stack:
        stack.enter_context(concealing())
        if client is not None:
            stack.enter_context(cluster.explaining_losses(client))
        elif task is None and (configured_memory_limit() or enclosing_worker()):
            stack.enter_context(_turns.get().take())  # each call plans for the whole limit
        plan = task.plan if task else _new_plan(client)
        started = Job(name, plan, client, Progress(name, client, in_task=task is not None))
        stack.callback(_job.reset, _job.set(started))
        stack.callback(started.finish)
        if task is None:
            started.interrupts = stack.enter_context(remembering_interrupts())
            stack.enter_context(_one_blas_thread())
            pool.capacity = plan.result_bytes if plan.on_cluster else plan.buffer_bytes
            pool.job = started.token
            pool.shrink_to(pool.capacity)
            stack.callback(pool.keep_spares, min(pool.capacity // 8, 1 << 30))
        if client is not None:
            cluster.require_shared_scratch(client, scratch_place())
            stack.enter_context(cluster.job_span(name))
        with started.exits:
            yield started


def current_plan() -> Plan:
    """The plan of the running job or task, or the one that a job would get now."""
    if (running := _job.get() or _task.get()) is not None:
        return running.plan
    return _new_plan(cluster.active_client())


def _new_plan(client: Any) -> Plan:
    return local_plan() if client is None else cluster.plan_for(client)


def run(
    name: str,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    task_bytes: int | None = None,
    local: bool = False,
    brief: bool = False,
) -> list[Result]:
    """Call `function` on every item in parallel, and return the results in order.

    A task may run twice, or in another process: it must write only whole files of its own, and
    return something small. `name` is one word, which labels the tasks on the dashboard. A task
    that needs more than the plan's `task_bytes` says so, and caches give way to it. With `local`,
    tasks run in this process even under a client. Tasks that are `brief` take about a millisecond,
    so if there is a thread for each, they start without a graph.
    """
    with job(name) as running:
        if running.interrupts:
            raise running.interrupts.pop()
        if (outer := _task.get()) is not None:
            return _run_nested(replace(outer, stage=running.new_stage()), function, items)
        remote = running.client is not None and not local
        setting = _stage_setting(running, task_bytes, remote)
        task = partial(_run_task, setting, function)
        progress = running.progress
        progress.start(name, len(items), running.open_pass or running.passes)
        try:
            if remote:
                return running.dispatcher.run(name, task, items, progress.advance)
            if len(items) <= 1:
                return [task(item) for item in items]
            if brief and len(items) <= running.plan.threads:
                return _run_at_once(task, items, running.plan.threads)
            return _run_on_threads(name, task, items, setting, progress.advance)
        finally:
            _shared.pop(setting.stage, None)
            running.measure()  # only now have the stage's new panels become resident


def run_on_chunks(
    name: str,
    function: Callable[[Any, int], Result],
    collection: Any,
    *,
    chunk_bytes: int = 0,
    first_only: bool = False,
) -> list[Result]:
    """`run` for a Dask array or frame: ``function(chunk, number)``, in order. Counts one pass.

    Dask computes the collection's own graph, which may hold shuffles or persisted chunks. With
    `first_only` there is one call, which is no pass.
    """
    with job(name) as running, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dask annotations")  # the job's span may be lost
        plan, setting = running.plan, _stage_setting(running, None, running.client is not None)
        delayed = collection.to_delayed()
        chunks = list(getattr(delayed, "flat", delayed))[: 1 if first_only else None]
        label = f"{name}-{setting.stage}"
        call = dask.delayed(Lent(partial(_run_task, setting, function)), name=label, pure=False)
        tasks = [call(chunk, at, dask_key_name=(label, at)) for at, chunk in enumerate(chunks)]
        running.passes += not first_only
        if running.client is not None:
            return list(dask.compute(*tasks, scheduler=running.client))
        plan.require(2 * chunk_bytes, "A chunk of this Dask array (rechunk it)")
        threads = min(max(plan.free_bytes // max(4 * chunk_bytes, 1), 1), plan.threads)
        # Threads of their own, because a task of the user's graph may itself start a job.
        with ThreadPoolExecutor(threads, "streamsvd", _turns.set, (Turns(),)) as executor:
            results = dask.compute(*tasks, scheduler="threads", pool=executor)
        return_freed_memory()
        return list(results)


def stop_if_cancelled() -> None:
    """Inside a long task: give up if another task has failed, or the user pressed Ctrl-C."""
    if (task := _task.get()) is not None and task.stage in _cancelled:
        raise CancelledError


def shared_in_process(make: Callable[[], Result]) -> Result:
    """Inside a task: one value for all the tasks of this `run` that share the process."""
    task = _task.get()
    assert task is not None
    with _shared_lock:
        if task.stage not in _shared:
            _shared[task.stage] = make()
        value: Result = _shared[task.stage]
        return value


def _stage_setting(running: Job, task_bytes: int | None, remote: bool) -> _TaskSetting:
    plan = running.plan
    reserved = plan.threads * max(task_bytes or 0, plan.task_bytes)
    workspace = plan.workspace if remote else plan.result_bytes
    return _TaskSetting(
        plan, running.token, running.new_stage(), workspace - reserved - plan.overrun
    )


def _run_task(setting: _TaskSetting, function: Callable[..., Result], *arguments: Any) -> Result:
    if setting.plan.on_cluster:  # a worker is not told when a stage ends
        with _shared_lock:
            for stage in set(_shared) - {setting.stage}:
                del _shared[stage]
    if pool.capacity != setting.buffer_bytes:
        pool.capacity = setting.buffer_bytes
        pool.shrink_to(pool.capacity)
    pool.job, pool.slack = setting.job, setting.plan.threads * setting.plan.task_bytes // 2
    token = _task.set(setting)
    try:
        # Callers check their totals and raise; a warning from each block would only be noise.
        with concealing(), np.errstate(over="ignore", invalid="ignore"):
            # A nanny sets its variables in the client too, whose allocator never saw them.
            if not setting.plan.on_cluster or setting.origin == _THIS_PROCESS:
                return function(*arguments)
            with reusing_freed_memory(setting.plan.task_bytes // 2):
                return function(*arguments)
    finally:
        _task.reset(token)


def _run_nested(
    setting: _TaskSetting, function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    token = _task.set(setting)
    try:
        return [function(item) for item in items]
    finally:
        _task.reset(token)
        _shared.pop(setting.stage, None)


def _run_at_once(
    task: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """The caller takes the first item, which spares it two waits for a thread to wake."""
    others = [_executor(threads, getpid()).submit(task, item) for item in items[1:]]
    try:
        return [task(items[0]), *(other.result() for other in others)]
    except BaseException:
        wait(others)
        raise


def _run_on_threads(
    name: str,
    task: Callable[[Item], Result],
    items: Sequence[Item],
    setting: _TaskSetting,
    advance: Callable[[], None],
) -> list[Result]:
    # Dask starts the last key first, and files are best read from the front.
    keys = [(name, len(items) - index) for index in range(len(items))]
    graph = {key: Task(key, partial(task, item)) for key, item in zip(keys, items, strict=True)}
    started: list[Future[Any]] = []
    threads = setting.plan.threads

    def submit(*arguments: Any) -> Future[Any]:
        started.append(_executor(threads, getpid()).submit(*arguments))
        return started[-1]

    callbacks = [(None, None, None, lambda *_: advance(), None)]
    try:
        return list(get_async(submit, threads, graph, keys, callbacks=callbacks, chunksize=1))
    finally:
        # After a failure or Ctrl-C, no task may still be writing while its files are removed.
        _cancelled.add(setting.stage)
        wait(started)
        _cancelled.remove(setting.stage)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Dask supplies the threads; idle BLAS threads would spin against them.

    The limit is the whole process's, so of overlapping jobs only the first sets and restores it.
    """
    with ExitStack() as stack:
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(_blas(len(sys.modules)).limit(limits=1, user_api="blas"))
        yield


@cache
def _executor(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="streamsvd")


@lru_cache(maxsize=1)
def _blas(modules_loaded: int) -> Any:
    """Finding the BLAS libraries takes milliseconds, and only an import can add one."""
    return ThreadpoolController()
