"""What a model knows of each row, or of each column, of its matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Panel, Record


class Counts(NamedTuple):
    """Observed entries in each row, or each column, and a summary of those that have any."""

    panel: Panel
    nonempty: int
    fewest: float
    most: float

    @classmethod
    def of(cls, panel: Panel) -> "Counts":
        def summary(counts: Array) -> list[tuple[int, float, float]]:
            some = counts[counts > 0]
            return [(len(some), some.min(), some.max())] if len(some) else []

        nonempty, fewest, most = zip(*engine.reduce_rows("survey", summary, panel), strict=True)
        return cls(panel, sum(nonempty), float(min(fewest)), float(max(most)))


@dataclass(frozen=True)
class Side:
    """The rows, or the columns, of a fitted model.

    Attributes
    ----------
    panels
        ``factors``, whose inner product with the other side's is the model's score; ``counts``
        of observed entries; and whatever else the model keeps.
    unseen
        One row of each of those, for an id that the fit did not meet.
    """

    ids: Panel
    panels: Mapping[str, Panel]
    unseen: Mapping[str, Array]

    def __len__(self) -> int:
        return self.ids.shape[0]

    def take(self, name: str, positions: Array) -> Array:
        """Rows of one panel. Position -1 stands for an unseen id."""
        rows = engine.take_rows(self.panels[name], np.maximum(positions, 0))
        rows[positions < 0] = self.unseen[name]
        return rows

    def above(self, other: "Side") -> "Side":
        panels = {key: engine.stack(panel, other.panels[key]) for key, panel in self.panels.items()}
        return Side(engine.stack(self.ids, other.ids), panels, self.unseen)

    def as_record(self, name: str) -> tuple[dict[str, Any], dict[str, Panel]]:
        """The facts and the panels under which it is saved."""
        panels = {f"{name}/{key}": panel for key, panel in self.panels.items()}
        return {f"unseen_{name}": self.unseen}, {f"{name}_ids": self.ids} | panels

    @classmethod
    def from_record(cls, name: str, record: Record) -> "Side":
        unseen = {key: np.array(row) for key, row in record.facts[f"unseen_{name}"].items()}
        panels = {key: record.panels[f"{name}/{key}"] for key in unseen}
        return cls(record.panels[f"{name}_ids"], panels, unseen)
