"""The command line."""

import importlib
import time
import warnings
from importlib.metadata import entry_points
from typing import Any

import click

from streamsvd import __version__
from streamsvd.cli.help import TOPICS, write_section
from streamsvd.cli.wording import in_words_of
from streamsvd.errors import StreamSVDError, clear_of_progress
from streamsvd.runtime.credentials import concealed

_OWN_COMMANDS = ("info", "ingest", "svd")


class _Commands(click.Group):
    """Imports a command only when it is used. The estimators add theirs through entry points."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_OWN_COMMANDS, *entry_points(group="streamsvd.commands").names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name in _OWN_COMMANDS:
            return getattr(importlib.import_module("streamsvd.cli.commands"), cmd_name)
        found = entry_points(group="streamsvd.commands", name=cmd_name)
        return found[cmd_name].load() if found else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, list[tuple[str, str]]] = {topic: [] for topic in TOPICS}
        for name in self.list_commands(ctx):
            command = self.get_command(ctx, name)
            rows = topics.setdefault(getattr(command, "topic", "Other commands"), [])
            rows.append((name.ljust(len("recommend")), command.get_short_help_str()))
        for topic, rows in topics.items():
            write_section(formatter, topic, rows)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.meta["began"] = time.perf_counter()

        def worded(problem: Exception | str) -> str:
            if isinstance(problem, OSError) and problem.strerror and problem.filename:
                return concealed(f"{problem.filename}: {problem.strerror}.")
            command = self.get_command(ctx, ctx.invoked_subcommand or "") or self
            return concealed(in_words_of(command, str(problem)))

        def show_warning(message: Warning | str, *_: object, **__: object) -> None:
            with clear_of_progress():
                click.echo(f"Warning: {worded(message)}", err=True)

        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (StreamSVDError, OSError, ImportError) as error:
                raise click.ClickException(worded(error)) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Each command reads text files as they are. For its common options and examples, run: "
    "streamsvd COMMAND -h",
)
@click.version_option(__version__)
def main() -> None:
    """Singular vectors, communities, completion, PCA and causal effects, beyond memory."""
