"""A fit's summary, as text, as HTML and as a DataFrame."""

import html
from collections.abc import Mapping, Sequence
from typing import Self

import pandas as pd

_MOST_ROWS = 100


class Summary(str):
    """Text that a prompt shows as it prints, and that a notebook shows as tables.

    Attributes
    ----------
    heading : str
    facts : dict
        What was fitted, and to which rows.
    tables : dict
        DataFrames by their captions. The last holds the estimates.
    warnings : list of str
    """

    heading: str
    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]
    warnings: list[str]

    @classmethod
    def of(
        cls,
        heading: str,
        facts: Mapping[str, str],
        tables: Mapping[str, pd.DataFrame],
        warnings: Sequence[str],
    ) -> Self:
        parts = ["\n".join([heading, *(f"{name}: {fact}" for name, fact in facts.items())])]
        parts += [f"{caption}:\n{as_text(table)}" for caption, table in tables.items()]
        if warnings:
            parts.append("\n".join(f"Warning: {text}" for text in warnings))
        summary = cls("\n\n".join(parts))
        summary.heading, summary.facts = heading, dict(facts)
        summary.tables, summary.warnings = dict(tables), list(warnings)
        return summary

    def to_frame(self) -> pd.DataFrame:
        """The estimates, unrounded and with every row."""
        return [*self.tables.values()][-1].copy()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        facts = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{html.escape(fact)}</td></tr>"
            for name, fact in self.facts.items()
        )
        parts = [f"<p><b>{html.escape(self.heading)}</b></p>", f"<table>{facts}</table>"]
        for caption, table in self.tables.items():
            shown = table.to_html(index=False, float_format=_rounded, max_rows=_MOST_ROWS, border=0)
            parts += [f"<p>{html.escape(caption)}</p>", shown]
        parts += [f"<p><b>Warning:</b> {html.escape(text)}</p>" for text in self.warnings]
        # These classes keep a notebook from typesetting what lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_text(table: pd.DataFrame) -> str:
    return str(table.to_string(index=False, float_format=_rounded, max_rows=_MOST_ROWS))


def _rounded(number: float) -> str:
    """Four digits, but no exponent for a year, an income or a code."""
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e9 else f"{number:.4g}"
