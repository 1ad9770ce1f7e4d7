"""A job's progress: a line for each stage, on which nothing runs backwards."""

import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from numba.core import event

from streamsvd.runtime.dashboard import DashboardBar
from streamsvd.runtime.settings import setting

if TYPE_CHECKING:
    from distributed import Client
    from tqdm import tqdm

# Unless progress was asked for, a stage is only worth showing to someone who is waiting for it.
_SECONDS_UNSEEN = 0.4
_SECONDS_BETWEEN_DRAWS = 0.2
_WITH_BAR = "{desc:30} {bar:10}{percentage:4.0f}% [{elapsed}{postfix}]"
_WITHOUT_BAR = "{desc:46} [{elapsed}{postfix}]"


@dataclass
class Stage:
    """A part of a job as a user would name it. `share` is how much is done, if that is known."""

    words: str
    measured_by: str | None = None
    share: float | None = None
    passes: float = 0
    residual: float = math.inf
    began: float = field(default_factory=time.time)

    def reach(self, share: float) -> None:
        self.share = max(self.share or 0, min(share, 1))

    def note(self) -> str:
        passes = [f"{round(self.passes, 1):g} passes"] if self.passes else []
        return ", ".join(passes + [f"residual {self.residual:.0e}"] * (self.residual < math.inf))


_stage: ContextVar[Stage | None] = ContextVar("streamsvd_stage", default=None)
_watcher: "ContextVar[Progress | None]" = ContextVar("streamsvd_watcher", default=None)
_keeps_lines = ContextVar("streamsvd_keeps_lines", default=False)


@contextmanager
def stage(words: str, measured_by: str | None = None) -> Iterator[Stage]:
    """Name what a block or a function does, unless it is part of a stage that has a name.

    The stage has a bar if its work is one `run`, whose name is `measured_by`.
    """
    own = Stage(words, measured_by, 0 if measured_by else None)
    with ExitStack() as stack:
        if _stage.get() is None:
            stack.callback(_stage.reset, _stage.set(own))
            if (watcher := _watcher.get()) is not None:
                watcher.turn_to(own)
        yield own
        if own.share is not None:
            own.reach(1)


@contextmanager
def keeping_lines() -> Iterator[None]:
    """Leave the lines of finished stages on the screen, as a command does."""
    token = _keeps_lines.set(True)
    try:
        yield
    finally:
        _keeps_lines.reset(token)


class Progress:
    """Counts a job's tasks. A thread draws them, so that the clock also runs between tasks."""

    def __init__(self, job: str, client: "Client | None" = None, in_task: bool = False) -> None:
        self._client = client
        self._solve: Stage | None = None
        self._dashboard: DashboardBar | None = None
        self._planned_passes: int | None = None
        self._passes = self._passes_before_stage = 0
        self._stage = _stage.get() or Stage(f"Running {job}")
        self._lines = _StageLines() if _is_wanted() and not in_task else None
        if self._lines is not None:
            self._watching = _watcher.set(self)
            self._lines.show(self._stage)

    def turn_to(self, following: Stage) -> None:
        # Two pieces of work with one name and no measure look like one.
        if following.words != self._stage.words or following.share is not None:
            self._count_passes()
            self._stage, self._passes_before_stage = following, self._passes
            if self._lines is not None:
                self._lines.show(following)

    def start(self, name: str, tasks: int, passes: int) -> None:
        """A `run` begins. It is a pass if the job's count of `passes` has grown."""
        if (solve := self._solve) is not None:
            if self._planned_passes:
                solve.reach((self._passes - self._passes_before_solve) / self._planned_passes)
            if self._dashboard is not None:
                self._dashboard.show(solve.share or 0)
        self._is_pass, self._passes = passes > self._passes, max(passes, self._passes)
        self._is_measure = name == self._stage.measured_by
        self._tasks, self._done = tasks, 0
        self._count_passes(unread=self._is_pass)

    def advance(self) -> None:
        self._done += 1
        if self._is_pass:
            self._count_passes(unread=1 - self._done / self._tasks)
        if self._is_measure:
            self._stage.reach(self._done / self._tasks)

    @contextmanager
    def solving(self, words: str, planned_passes: int | None) -> Iterator[None]:
        """A stage that `converge` measures. The dashboard shows it even within another stage."""
        self._planned_passes, self._passes_before_solve = planned_passes, self._passes
        self._dashboard = None if self._client is None else DashboardBar(self._client)
        try:
            with stage(words, "convergence") as self._solve:
                yield
        finally:
            self._solve = self._dashboard = None

    def converge(self, residual: float, tolerance: float) -> None:
        """Residuals fall by about the same factor in each pass, so their digits give the share."""
        if self._solve is not None:
            self._solve.residual = min(self._solve.residual, residual)
            if not self._planned_passes and tolerance < 1:
                self._solve.reach(math.log(max(residual, tolerance), tolerance))

    def close(self) -> None:
        if self._lines is not None:
            _watcher.reset(self._watching)
            self._count_passes()
            self._lines.close()

    def _count_passes(self, unread: float = 0) -> None:
        made = self._passes - self._passes_before_stage - unread
        self._stage.passes = max(self._stage.passes, made)


class _StageLines:
    def __init__(self) -> None:
        self._unseen = 0 if setting("progress") else _SECONDS_UNSEEN
        self._keeps_lines = _keeps_lines.get()
        self._rounds = Counter[str]()
        self._stage: Stage | None = None
        self._line: tqdm | None = None
        self._lock, self._closed = threading.RLock(), threading.Event()
        threading.Thread(target=self._keep_drawing, name="streamsvd-progress", daemon=True).start()

    def show(self, following: Stage | None) -> None:
        with self._lock:
            if self._line is not None:
                self._draw()
                self._line.close()
            self._stage, self._line = following, None
            self._draw()

    def close(self) -> None:
        self._closed.set()
        self.show(None)

    def _keep_drawing(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_DRAWS):
            with self._lock:
                self._draw()

    def _draw(self) -> None:
        if (shown := self._stage) is None or time.time() < shown.began + self._unseen:
            return
        if self._line is None:
            from tqdm import tqdm

            self._rounds[shown.words] += 1
            count = self._rounds[shown.words]
            self._line = tqdm(
                desc=shown.words + f", round {count}" * (count > 1),
                total=100,
                leave=self._keeps_lines,
                bar_format=_WITHOUT_BAR if shown.share is None else _WITH_BAR,
            )
            self._line.start_t = shown.began
        self._line.n = int(100 * (shown.share or 0))
        self._line.set_postfix_str(shown.note())


def _is_wanted() -> bool:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return watched if setting("progress") is None else bool(setting("progress"))


class _CompilingNotice(event.Listener):  # type: ignore[misc]
    """Explains, once, the seconds that a first run spends. Cached kernels raise no event."""

    given = False

    def on_start(self, compiling: event.Event) -> None:
        # A user's function has no module if it was made by exec, as SymPy's are.
        ours = (compiling.data["dispatcher"].py_func.__module__ or "").startswith("streamsvd.")
        if ours and not self.given and _is_wanted():
            from tqdm import tqdm

            self.given = True
            tqdm.write("Compiling for this machine. Later runs will reuse the result.", sys.stderr)

    def on_end(self, compiled: event.Event) -> None:
        pass


event.register("numba:compile", _CompilingNotice())
