"""The text and notebook forms of operators, results and plans."""

import html
from abc import ABC, abstractmethod


class Described(ABC):
    """Shows its facts as a line of text, or as a table in a notebook."""

    @abstractmethod
    def facts(self) -> dict[str, str]: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(f'{k} {v}' for k, v in self.facts().items())}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{html.escape(value)}</td></tr>"
            for name, value in self.facts().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"
