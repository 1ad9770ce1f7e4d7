"""One progress bar for a job, which names the stage and the pass."""

import sys
import time
from typing import Any

from numba.core import event

from streamsvd.runtime.settings import setting


def _is_wanted() -> bool:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return watched if setting("progress") is None else bool(setting("progress"))


class _CompilingNotice(event.Listener):  # type: ignore[misc]
    """Explains, once, the seconds that a first run spends. Cached kernels raise no event."""

    given = False

    def on_start(self, compiling: event.Event) -> None:
        ours = compiling.data["dispatcher"].py_func.__module__.startswith("streamsvd.")
        if ours and not self.given and _is_wanted():
            from tqdm import tqdm

            self.given = True
            tqdm.write("Compiling for this machine. Later runs will reuse the result.", sys.stderr)

    def on_end(self, compiled: event.Event) -> None:
        pass


event.register("numba:compile", _CompilingNotice())


class Progress:
    def __init__(self, job: str) -> None:
        wanted = setting("progress")
        self._enabled = _is_wanted()
        # Unless it was asked for, a bar is only worth showing to someone who is waiting.
        self._shown_from = time.monotonic() + (0 if wanted else 0.5)
        self._job = job
        self._bar: Any = None
        self.note = ""

    def start(self, stage: str, tasks: int, passes: int) -> None:
        self._label = f"{self._job}: {stage}" + (f", pass {passes}" if passes else "")
        self._tasks, self._done = tasks, 0
        self._draw()

    def advance(self) -> None:
        self._done += 1
        self._draw()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self) -> None:
        if not self._enabled or time.monotonic() < self._shown_from:
            return
        if self._bar is None:
            from tqdm import tqdm

            layout = "{desc:36} {bar:20} {n_fmt}/{total_fmt} tasks [{elapsed}{postfix}]"
            self._bar = tqdm(
                desc=self._label, total=self._tasks, leave=False, bar_format=layout, miniters=0
            )
        self._bar.desc, self._bar.total, self._bar.n = self._label, self._tasks, self._done
        self._bar.set_postfix_str(self.note, refresh=False)
        self._bar.update(0)
