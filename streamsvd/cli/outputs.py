"""The files that a command writes: checked before the work, and its plot."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from streamsvd.errors import InputError
from streamsvd.readers.text.files import find_files
from streamsvd.runtime.location import Location
from streamsvd.runtime.progress import stage
from streamsvd.runtime.settings import setting
from streamsvd.storage.export import output_file, require_output
from streamsvd.storage.outputs import require_apart, require_file_place
from streamsvd.storage.placing import require_writable

_PICTURES = (".png", ".pdf", ".svg")


def check_outputs(
    outputs: Mapping[str, str | None],
    plot: str | None,
    overwrite: bool,
    *sources: str | None,
    stores: Mapping[str, str] | None = None,
    require: Callable[[Location, bool], object] = require_output,
) -> None:
    """Refuse, before any work, outputs that coincide, would destroy `sources`, or fail `require`.

    `stores` are further outputs, such as a saved fit, with the kind of each.
    """
    if plot and not plot.lower().endswith(_PICTURES):
        raise InputError(f"{Location.of(plot)} must end in {', '.join(_PICTURES)}.")
    targets = [Location.of(output) for output in outputs.values() if output is not None]
    pictures = [Location.of(plot)] if plot else []
    folders = [(Location.of(store), kind) for store, kind in (stores or {}).items()]
    _require_sources_spared(
        targets + pictures + [folder for folder, _ in folders], list(filter(None, sources))
    )
    for target in targets:
        require(target, overwrite)
    for picture in pictures:
        require_file_place(picture.for_writing(), overwrite)
    for folder, kind in folders:
        require_writable(folder, overwrite, kind)
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib: install streamsvd's 'plot' extra.")


def _require_sources_spared(outputs: Sequence[Location], sources: Sequence[str]) -> None:
    places = *sources, setting("scratch"), setting("checkpoint")
    kept = [Location.of(place) for place in places if place is not None]
    if any(output.exists() for output in outputs):
        for source in sources:
            with suppress(InputError):  # a store has no such files, and the reader reports the rest
                kept += [file.location for file in find_files(source)]
    require_apart(outputs, kept)


@stage("Drawing the plot")
def save_plot(figure: Any, name: str) -> None:
    with output_file(Location.of(name)) as file:
        figure.savefig(file, format=name.rpartition(".")[2].lower())
