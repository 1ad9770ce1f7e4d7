"""The plan: what the memory limit leaves for data, and how that is shared out."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import psutil
from dask.system import CPU_COUNT

from streamsvd.errors import ResourceError
from streamsvd.runtime.family import pool_size
from streamsvd.runtime.machine import enclosing_worker, granted_memory
from streamsvd.runtime.memory import pool, return_freed_memory
from streamsvd.runtime.settings import configured_memory_limit, format_size, setting

# What the interpreter usually grows to. What it takes beyond that is the plan's `overrun`.
_LIBRARIES = 300_000_000
_WORKER_LIBRARIES = 380_000_000
_MARGIN = 60_000_000
_LEAST_FOR_A_THREAD = 96 << 20
# For a process that has grown, as by compiling kernels, since its first job.
_LEAST_TO_GO_ON = 48 << 20
_WORTH_RETURNING = 8 << 20
_MOST_FOR_A_BLOCK = 64 << 20
_TASKS_A_WORKER = 4  # enough that a slow task does not leave the others idle for long
_SUMS_A_WORKER = 16 << 20  # a worker takes fewer tasks rather than hold more of their sums
_SAFE_SHARE = 0.7
_WORKER_SHARE = 0.75  # Dask pauses a worker at 80% of its limit


@dataclass(frozen=True)
class Plan:
    """How much each process may hold, and how many tasks run at once.

    Attributes
    ----------
    memory_limit
        Bound on the resident bytes of each process that runs tasks.
    workspace
        Bytes of that which are left for data.
    threads
        Tasks at once in each such process.
    workers
        Tasks at once in all.
    on_cluster
        Whether tasks run in other processes, so that panels must be in shared scratch.
    result_bytes
        The calling process's own workspace, which bounds results returned as NumPy arrays.
    one_machine
        Whether every task is sure to run on the calling machine.
    own_limit
        On a cluster, the calling process's own `memory_limit`.
    """

    memory_limit: int
    workspace: int
    threads: int
    workers: int
    on_cluster: bool
    result_bytes: int
    one_machine: bool = True
    own_limit: int = 0

    @cached_property
    def task_bytes(self) -> int:
        """Working memory of an ordinary task: a power of two, so that it seldom varies."""
        return min(1 << int(math.log2(max(self.workspace / 4 / self.threads, 1))), 1 << 28)

    @property
    def overrun(self) -> int:
        """What imports, compiled kernels and plain arrays have taken out of the workspace.

        No plan can foresee these, so they are measured between stages.
        """
        excess = pool.outside + _MARGIN // 2 + self.workspace - self.memory_limit
        return 0 if self.on_cluster else max(excess, 0)

    @property
    def buffer_bytes(self) -> int:
        """What ordinary tasks leave for panels, a held operand and cached tiles."""
        planned = self.workspace - self.threads * self.task_bytes
        return max(planned - self.overrun, planned // 16)

    @property
    def free_bytes(self) -> int:
        """The workspace less the panels now in memory: the most that all threads may use."""
        taken = 0 if self.on_cluster else pool.pinned + self.overrun
        return max(self.workspace - taken, self.workspace // 4)

    @property
    def sort_bytes(self) -> int:
        """What one task of an ingest may use. Allocators and the caller keep the rest."""
        return int(0.6 * self.free_bytes / self.threads)

    @property
    def part_bytes(self) -> int:
        """The size in memory of the parts in which an ingest saves what it has parsed."""
        return min(self.sort_bytes // 16, 1 << 23)

    @property
    def panel_room(self) -> int:
        """About how many bytes of a job's panels stay in memory."""
        return 0 if self.on_cluster else int(self.buffer_bytes / 1.5)

    @property
    def local_room(self) -> int:
        """What the calling process may still take for plain arrays."""
        return self.result_bytes - pool.pinned

    def count_tasks(self, most: float = math.inf) -> int:
        """How many tasks to cut a stage into, if it has work for `most`."""
        return int(min(_TASKS_A_WORKER * self.workers, most))

    def at_once(self, size: float) -> float:
        """What a process holds while each of its running tasks holds `size` bytes."""
        return self.threads * size

    def spare_a_task(self, shared: float) -> float:
        """What each task may hold beyond an ordinary one's memory, beside what they all share."""
        return (_SAFE_SHARE * self.free_bytes - shared) / self.threads - self.task_bytes

    def bytes_of_sums(self, size: float, most_tasks: float = math.inf) -> float:
        """What a stage holds to add up sums of `size`: one a task, and two more if it runs."""
        tasks = self.count_tasks(most_tasks)
        return (tasks + 2 * min(self.threads, tasks)) * size

    def bytes_of_blocks(self, further: float, most_tasks: float = math.inf) -> float:
        """What the running tasks of a pass over a table hold: a block each, and `further` bytes."""
        return min(self.threads, most_tasks) * (min(self.task_bytes, _MOST_FOR_A_BLOCK) + further)

    def count_summing_tasks(self, size: int, further: float) -> int:
        """How many tasks of a pass over a table can each keep sums of `size`: at least one.

        `further` is as for `bytes_of_blocks`. If memory is short, some threads stay idle.
        """
        own, turns = self._own, min(max(_SUMS_A_WORKER // max(size, 1), 1), _TASKS_A_WORKER)

        def have_room(tasks: int) -> bool:
            blocks = self.bytes_of_blocks(further, tasks)
            if not self.on_cluster:
                return own._has_room(tasks * size + blocks)
            on_worker = 2 * size * min(tasks, turns * self.threads) + blocks  # a copy travels
            return self.allows(on_worker) and own._has_room(2 * size * tasks)

        return next(filter(have_room, (turns * self.workers, *range(self.workers, 1, -1))), 1)

    def holds_sums(self, size: float) -> bool:
        """Whether a stage can add up sums of `size` beside the panels now in memory."""
        return self.bytes_of_sums(size) <= min(self.free_bytes, self.result_bytes)

    def holds_locally(self, size: float) -> bool:
        """Whether the calling process can take `size` bytes, and as many again to work on them."""
        return 2 * size <= self.local_room

    def share(self, total: float, least: float, most: float = math.inf, rounds: int = 1) -> int:
        """A task's part of `total` if each worker takes `rounds` tasks, from `least` to `most`."""
        return int(min(max(total // (rounds * self.workers) + 1, least), most))

    def items_a_task(self, size: float, least: int = 1) -> int:
        """How many things of `size` bytes one task may hold at once."""
        return max(int(self.task_bytes // max(size, 1)), least)

    def holds_panel(self, size: int) -> bool:
        """Whether a new panel stays in memory. Room remains to hold one more like it."""
        pinned = pool.pinned + size
        return not self.on_cluster and pinned + max(size, pinned // 2) <= self.buffer_bytes

    def allows(self, size: float) -> bool:
        """Whether `require` would."""
        return size <= max(self.workspace, _LEAST_FOR_A_THREAD)

    def allows_locally(self, size: float) -> bool:
        """Whether `require_locally` would."""
        return size + pool.pinned <= max(self.result_bytes, _LEAST_FOR_A_THREAD)

    def require(self, size: float, purpose: str) -> None:
        """Refuse work that needs `size` bytes at once, if they are not there."""
        if not self.allows(size):
            _refuse(purpose, self.memory_limit - self.workspace + size, self.memory_limit)

    def require_for_each_task(self, size: float, purpose: str) -> None:
        """`require`, for work of which every running task needs `size` bytes."""
        self.require(self.at_once(size), purpose)

    def require_locally(self, size: float, purpose: str) -> None:
        """`require`, for memory that the calling process is about to take. Caches give way."""
        own = local_plan() if self.on_cluster else self
        own.require(size + pool.pinned, purpose)
        pool.shrink_to(own.buffer_bytes - size)

    def require_more(self, size: float, purpose: str) -> None:
        """`require_locally`, beside the plain arrays that the process is measured to hold."""
        if not (own := self._own)._has_room(size):
            needed = own.memory_limit - own.workspace + size + pool.pinned + own.overrun
            _refuse(purpose, needed, own.memory_limit)

    def _has_room(self, size: float) -> bool:
        """For `size` bytes more in this process. If so, caches give way to them."""
        pool.measure_outside()
        if not self.allows_locally(size + self.overrun):
            return_freed_memory()
            pool.measure_outside()
        if has_room := self.allows_locally(size + self.overrun):
            pool.shrink_to(self.workspace - self.overrun - size)
            pool.outside += int(size)  # so that caches leave it free until it is next measured
        return has_room

    @property
    def _own(self) -> "Plan":
        """The calling process's part of the plan, as it was when the job began."""
        limit = self.own_limit or self.memory_limit
        return replace(self, memory_limit=limit, workspace=self.result_bytes, on_cluster=False)

    def facts(self) -> dict[str, str]:
        """For a plan that is shown to the user."""
        where = "worker threads" if self.on_cluster else "threads"
        return {where: str(self.workers), "memory limit": format_size(self.memory_limit)}

    def measure(self) -> None:
        """Bring `overrun` up to date. No task may be running."""
        before = pool.outside
        if (
            pool.measure_outside() > before + _WORTH_RETURNING
            and 16 * self.overrun > self.workspace
        ):
            return_freed_memory()
            pool.measure_outside()


def local_plan() -> Plan:
    limit, workspace = _own_workspace()
    least = max(_LIBRARIES + _MARGIN + _LEAST_FOR_A_THREAD, limit - workspace + _LEAST_TO_GO_ON)
    if limit < least:
        _refuse("Any job", least, limit)
    worker = enclosing_worker()
    cores = max(CPU_COUNT // pool_size(), 1) if worker is None else worker.state.nthreads
    threads = min(setting("threads", cores), max(workspace // _LEAST_FOR_A_THREAD, 1))
    workspace = setting("workspace", workspace)  # lets tests spill small data
    return Plan(limit, workspace, threads, threads, False, workspace)


def cluster_plan(workers: list[tuple[int, int]], one_machine: bool) -> Plan:
    """The plan for workers given as (threads, memory limit or 0). The smallest one rules."""
    own_limit, own_workspace = _own_workspace()
    limit = min(int(_WORKER_SHARE * size) or own_limit // len(workers) for _, size in workers)
    limit = min(limit, configured_memory_limit() or limit)
    threads = max(count for count, _ in workers)
    needed = _WORKER_LIBRARIES + threads * _LEAST_FOR_A_THREAD
    if limit < needed:
        raise ResourceError(
            f"Workers with {threads} thread(s) need a memory limit of at least "
            f"{format_size(needed / _WORKER_SHARE)} each, of which {format_size(needed)} is "
            f"used; only {format_size(limit)} is usable now. Give them more memory or fewer "
            "threads."
        )
    workspace = setting("workspace", limit - _WORKER_LIBRARIES)
    total = sum(count for count, _ in workers)
    own_workspace = setting("workspace", own_workspace)
    return Plan(limit, workspace, threads, total, True, own_workspace, one_machine, own_limit)


def _own_workspace() -> tuple[int, int]:
    limit = configured_memory_limit()
    if pool.measure_outside() > max(_LIBRARIES, (limit or math.inf) / 4):
        return_freed_memory()
        pool.measure_outside()
    resident, spoken_for = pool.outside + pool.resident, max(pool.outside, _LIBRARIES) + _MARGIN
    # A crowded machine gets the smallest plan; only a limit that was set refuses small jobs.
    least = spoken_for + _LEAST_FOR_A_THREAD
    if limit is None:
        free = min(psutil.virtual_memory().available, granted_memory() - resident)
        limit = max(int(resident + _SAFE_SHARE * free / pool_size()), least)
    if (worker := enclosing_worker()) is not None and worker.memory_manager.memory_limit:
        limit = min(limit, max(int(_WORKER_SHARE * worker.memory_manager.memory_limit), least))
    return limit, limit - spoken_for


def _refuse(purpose: str, needed: float, limit: int) -> None:
    raise ResourceError(
        f"{purpose} needs a memory limit of at least {format_size(needed * 1.01)} here, "
        f"counting what the process already holds, but the limit is {format_size(limit)}. "
        "Raise `memory_limit`."
    )
