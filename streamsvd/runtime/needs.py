"""What each stage of a job will take, so that the whole job is refused before any of it runs."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from streamsvd.errors import ResourceError
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.scratch import require_space, scratch_place
from streamsvd.runtime.settings import format_size

# A number takes this many times its bytes when it is spelled out.
_TEXT_GROWTH = 2.5


@dataclass(frozen=True)
class Need:
    """The memory and disk that one stage needs, in bytes. See `require_needs`.

    Attributes
    ----------
    stage
        Its name in a plan, which reads after "The".
    memory
        What must be in memory at once.
    panels
        The tall arrays that are alive at its peak, which go to scratch if they do not fit.
    written, output
        The numbers that it saves, and where. Without a place, it saves nothing.
    advice
        A way to make it smaller, for its refusal.
    """

    stage: str
    memory: float = 0
    panels: float = 0
    written: float = 0
    output: str | os.PathLike[str] | None = None
    advice: str = ""

    def beside(self, panels: float) -> "Need":
        """The same stage, while the `panels` of an earlier one are kept."""
        return replace(self, panels=self.panels + panels) if self.panels else self

    @property
    def scratch(self) -> float:
        return max(self.panels - current_plan().panel_room, 0)


def require_needs(needs: Iterable[Need]) -> dict[str, str]:
    """Refuse stages that cannot run one after another, or else describe each."""
    facts, filled = {}, Counter[object]()
    for need in needs:
        try:
            sizes = _checked_sizes(need, filled)
        except ResourceError as error:
            raise ResourceError(f"{error} {need.advice}".strip()) from None
        if shown := [f"{format_size(size)} of {what}" for what, size in sizes.items() if size]:
            facts[need.stage] = "about " + ", ".join(shown)
    return facts


def _checked_sizes(need: Need, filled: Counter[object]) -> dict[str, float]:
    """Its output is added to `filled`, which has the bytes that earlier ones put on each disk."""
    purpose, sizes = f"The {need.stage}", {"memory": need.memory, "scratch": need.scratch}
    current_plan().require(need.memory, purpose)
    spilled = Counter({scratch_place().disk(): int(need.scratch)} if need.scratch else {})
    if need.output is not None:
        place = Location.of(need.output)
        is_text = place.url.lower().endswith((".csv", ".tsv"))
        sizes["output"] = need.written * (_TEXT_GROWTH if is_text else 1)
        filled[place.disk()] += int(sizes["output"])
        require_space((filled + spilled)[place.disk()], purpose, place)
    if need.scratch:
        require_space((filled + spilled)[scratch_place().disk()], purpose)
    sizes["memory"] += need.panels - need.scratch
    return sizes
