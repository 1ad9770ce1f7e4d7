"""The files that a command writes: checked before the work, and listed after it."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from streamsvd.cli import common
from streamsvd.errors import InputError
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.storage.export import output_file

_PICTURES = (".png", ".pdf", ".svg")


def check_outputs(
    outputs: dict[str, str | None],
    plot: str | None,
    overwrite: bool,
    *sources: str,
    stores: Mapping[str, str] | None = None,
) -> None:
    """`stores` are further outputs, such as a saved fit, with the kind of each."""
    named = [name for name in outputs.values() if name]
    if plot and not plot.lower().endswith(_PICTURES):
        raise InputError(f"{Location.of(plot)} must end in {', '.join(_PICTURES)}.")
    common.check_outputs(named, overwrite, sources, pictures=[plot] if plot else [], stores=stores)
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib: install streamsvd's 'plot' extra.")


@stage("Drawing the plot")
def save_plot(figure: Any, name: str) -> None:
    with output_file(Location.of(name)) as file:
        figure.savefig(file, format=name.rpartition(".")[2].lower())
