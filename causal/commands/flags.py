"""The estimators' errors and warnings, with their advice in terms of a command's flags."""

import functools
import re
import shlex
import warnings
from typing import Any

import click

from streamsvd.cli.common import Command
from streamsvd.engine import InputError, ResourceError

# Where a flag is not the parameter's name with hyphens.
_PHRASES = {
    "missing='drop'": "--drop-missing",
    "stratify=False": "--no-stratify",
    "see plot_overlap()": "see --plot",
    ", nuisance_interactions": "",
    " (see the balance columns of diagnostics_)": " (see the balance columns of --output)",
    "propensity_model": "--propensity",
}
_QUOTED = r"'[^'\n]*'"
# Such a word is a parameter, and no plain English, if it is given a value, if it starts a message
# about its value, or if it names a column's role.
_SPELLING = re.compile(
    "|".join(map(re.escape, _PHRASES))
    + rf"|(?<!\w){_QUOTED}"
    + rf"|(?<![\w-])(?P<assigned>[a-z_]+)=(?P<value>\[?{_QUOTED}\]?|-?[\d.]*\d|(?:\[\.\.\.\])?)"
    + r"|(?P<named>\b[a-z]+(?:_[a-z]+)+\b|^[a-z]+(?= is )|(?<=given as )\w+|(?<=and as )\w+)"
)


def in_flags(message: str) -> str:
    """`message` for the running command. What is in quotes is the user's, and stays as it is."""
    parameters = click.get_current_context().command.params
    flags = {one.name: one.opts[-1] for one in parameters if isinstance(one, click.Option)}

    def respell(found: re.Match[str]) -> str:
        if found[0] in _PHRASES:
            return _PHRASES[found[0]]
        if (flag := flags.get(found["assigned"] or found["named"])) is None:
            return found[0]
        value = (found["value"] or "").strip("[]").removeprefix("...")
        return f"{flag} {shlex.quote(value.strip(chr(39)))}" if value else flag

    return _SPELLING.sub(respell, message)


def naming_flags(command: Command) -> Command:
    """Put what `command` raises or warns of through `in_flags`."""

    @functools.wraps(command)
    def respelling(**options: Any) -> Any:
        with warnings.catch_warnings():
            show = warnings.showwarning
            warnings.showwarning = lambda message, *rest: show(in_flags(str(message)), *rest)
            try:
                return command(**options)
            except (InputError, ResourceError) as error:
                raise InputError(in_flags(str(error))) from None

    return respelling
