"""What a solve will cost, known before it runs."""

from dataclasses import dataclass
from typing import Any

from streamsvd.checks import require_count
from streamsvd.display import Described
from streamsvd.operators.base import Operator
from streamsvd.readers.opening import as_operator
from streamsvd.runtime.needs import Need
from streamsvd.runtime.plan import Plan
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.scratch import require_space, scratch_place
from streamsvd.runtime.settings import format_size
from streamsvd.solvers.krylov import BlockKrylov
from streamsvd.solvers.problem import Solver
from streamsvd.solvers.rank import CANDIDATES


@dataclass(frozen=True)
class SolvePlan(Described):
    """The passes, memory and scratch disk of a solve. Sizes are in bytes.

    Attributes
    ----------
    passes
        Exact for a fixed power; otherwise None, as it depends on the spectrum.
    width
        Columns in each product.
    panel_bytes
        All the tall panels that are alive at the peak.
    memory_limit, memory_bytes
        The bound on each process, and the part of the panels that stays in memory.
    scratch_bytes
        The part of the panels that goes to scratch.
    small_bytes
        The projected problem, which has to fit in memory.
    """

    passes: int | None
    width: int
    panel_bytes: int
    memory_bytes: int
    scratch_bytes: int
    small_bytes: int
    resources: Plan

    @property
    def memory_limit(self) -> int:
        return self.resources.memory_limit

    def require(self) -> None:
        """Raise `ResourceError` if the solve cannot fit."""
        self.resources.require(self.small_bytes, f"A solve {self.width} columns wide")
        if self.scratch_bytes:
            require_space(self.scratch_bytes, "This solve")

    def facts(self) -> dict[str, str]:
        return {
            "passes": str(self.passes or "until the tolerance is met (about 10 with a clear gap)"),
            "columns a pass": str(self.width),
            **self.resources.facts(),
            "panels in memory": format_size(self.memory_bytes),
            "panels in scratch": f"{format_size(self.scratch_bytes)} in {scratch_place()}",
        }

    def __str__(self) -> str:
        return "\n".join(f"{name:18} {value}" for name, value in self.facts().items())


def plan(A: Any, k: int, *, solver: Solver | None = None, symmetric: bool = False) -> SolvePlan:
    """The plan for ``svd(A, k)``, or with `symmetric` for ``eigh(A, k)``, without running it.

    It reflects the current settings and cluster. Work that cannot fit raises `ResourceError`.
    """
    require_count("k", k, 1)
    planned = estimate(as_operator(A), k, solver or BlockKrylov(), symmetric)
    planned.require()
    return planned


def solve_need(A: Operator, k: int | str, solver: Solver | None) -> Need:
    """The solve as one stage of a longer job. `k` may be a word such as ``"auto"``."""
    count = min(k if isinstance(k, int) else CANDIDATES, *A.shape)
    planned = estimate(A, max(count, 1), solver or BlockKrylov())
    return Need("solve", planned.small_bytes, planned.panel_bytes)


def vectors_need(A: Operator, k: int | str, output: str | None, sides: slice = slice(2)) -> Need:
    """Writing the ids and `k` numbers for each of the rows, the columns or both."""
    size = sum(list(A.shape)[sides]) * (8 + A.dtype.itemsize * (k if isinstance(k, int) else 1))
    return Need(f"output of {' and '.join(('rows', 'columns')[sides])}", 0, 0, size, output)


def estimate(A: Operator, k: int, solver: Solver, symmetric: bool = False) -> SolvePlan:
    resources = current_plan()
    width, kept = solver.footprint(A, k)
    short, long = sorted(A.shape)
    panels = A.dtype.itemsize * (short * kept + long * max(width, 3 * k))
    in_memory = 0
    if resources.holds_panel(A.dtype.itemsize * short * width):
        in_memory = min(panels, resources.panel_room)
    power = getattr(solver, "power", None)
    passes = None if power is None else power + 1 if symmetric else 2 * power + 2
    small = 40 * min(kept if isinstance(solver, BlockKrylov) else width, short) ** 2
    return SolvePlan(passes, width, panels, in_memory, panels - in_memory, small, resources)
