"""The files that a command writes: checked before the work, and listed after it."""

import importlib.util
from pathlib import Path

from streamsvd.cli import common
from streamsvd.engine import (
    InputError,
)

_PICTURES = (".png", ".pdf", ".svg")


def check_outputs(
    outputs: dict[str, str | None], plot: str | None, overwrite: bool, *sources: str
) -> None:
    common.check_outputs([name for name in outputs.values() if name], overwrite, sources)
    if plot:
        if not plot.lower().endswith(_PICTURES) or not Path(plot).parent.is_dir():
            raise InputError(f"{plot} must end in {', '.join(_PICTURES)}, in a folder that exists.")
        if Path(plot).exists() and not overwrite:
            raise InputError(f"{plot} exists. Pass --overwrite to replace it.")
        if importlib.util.find_spec("matplotlib") is None:
            raise InputError("--plot needs matplotlib: install streamsvd's 'plot' extra.")


def written(outputs: dict[str, str | None]) -> dict[str, str]:
    named = {what: name for what, name in outputs.items() if name}
    return named or {"output": "none: give -o to keep the result"}
