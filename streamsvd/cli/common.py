"""Options and input handling that all commands share."""

import functools
import json
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import click

from streamsvd.cli.inputs import CommandInput, Needs, least_matrix
from streamsvd.cli.reading import Command as Command
from streamsvd.operators.base import Operator
from streamsvd.runtime import cluster
from streamsvd.runtime.credentials import concealed
from streamsvd.runtime.needs import Need, require_needs
from streamsvd.runtime.progress import keeping_lines
from streamsvd.runtime.scheduler import current_plan
from streamsvd.runtime.settings import config, configured_memory_limit
from streamsvd.solvers.krylov import BlockKrylov
from streamsvd.solvers.problem import Solver
from streamsvd.solvers.rsrsvd import RsRSVD
from streamsvd.storage.outputs import only_looking

_RANK_NAMES = ("k", "n_clusters", "n_components", "rank")

inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace outputs that exist.")
seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="For the random numbers."
)


def with_options(command: Command, *options: Callable[[Command], Command]) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def choice_option(flag: str, choices: Sequence[str], text: str) -> Callable[[Command], Command]:
    """An option whose default is the first of `choices`."""
    return click.option(
        flag, type=click.Choice(choices), default=choices[0], show_default=True, help=text
    )


def list_option(flag: str, text: str, metavar: str = "A,B,...") -> Callable[[Command], Command]:
    """Words between commas. The flag may be repeated."""

    def split(context: click.Context, option: click.Parameter, given: Iterable[str]) -> list[str]:
        return [word for words in given for word in words.split(",") if word]

    return click.option(flag, metavar=metavar, multiple=True, callback=split, help=text)


def tol_option(default: float) -> Callable[[Command], Command]:
    text = "The relative residual to reach."
    return click.option("--tol", type=float, default=default, show_default=True, help=text)


def runtime_options(command: Command) -> Command:
    """Add the options that say where and within what limits a command runs, and apply them."""

    @functools.wraps(command)
    def configured(
        scheduler: str | None, dashboard: bool, quiet: bool, storage_options: Any, **options: Any
    ) -> Any:
        names = ("memory_limit", "scratch", "checkpoint", "threads")
        given = {name: value for name in names if (value := options.pop(name)) is not None}
        if storage_options is not None:
            given["storage_options"] = _json_object(storage_options)
        if quiet:
            given["progress"] = False
        meta = click.get_current_context().meta
        meta.update({"quiet": quiet, "dry run": options.pop("dry_run")})
        meta.setdefault("began", time.perf_counter())  # `main` sets it before the imports
        with ExitStack() as stack:
            stack.enter_context(config(**given))
            stack.enter_context(keeping_lines())
            if meta["dry run"]:
                stack.enter_context(only_looking())
            if threading.current_thread() is threading.main_thread():
                # A batch system ends jobs with SIGTERM; leaving by exception removes scratch.
                before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, before)
            if scheduler or dashboard:
                client = stack.enter_context(cluster.connect(scheduler, configured_memory_limit()))
                if dashboard:
                    click.echo(f"Dashboard: {client.dashboard_link}", err=True)
                if not scheduler:
                    client.run(_leave_interrupts_to_the_command)
            return command(**options)

    return with_options(
        configured,
        click.option("--memory-limit", metavar="SIZE", help="Bound on peak memory, such as 2GB."),
        click.option("--scratch", metavar="FOLDER", help="Where to put what does not fit."),
        click.option(
            "--checkpoint", metavar="FOLDER", help="Record progress there, and resume from it."
        ),
        click.option(
            "--threads", type=click.IntRange(1), help="Tasks at once. [default: one for each core]"
        ),
        click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
        click.option(
            "--dashboard",
            is_flag=True,
            help="Run on a local cluster, and print its dashboard's link.",
        ),
        click.option("--storage-options", metavar="JSON", help="fsspec options for URLs."),
        click.option(
            "--dry-run",
            is_flag=True,
            help="Print the memory and disk that the work needs, and stop.",
        ),
        click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary."),
    )


def solving_options(command: Command) -> Command:
    """Add the options of every command that solves, with `runtime_options`.

    The command receives ``overwrite``, ``solver`` (None by default) and ``seed``.
    """

    @functools.wraps(command)
    def with_solver(
        solver: str | None, power: int | None, sketches: int | None, width: int | None, **rest: Any
    ) -> Any:
        chosen: Solver | None = None
        if solver == "rs-rsvd":
            chosen = RsRSVD(power, sketches, width)
        elif power is not None or sketches is not None:
            raise click.UsageError("--power and --sketches go with --solver rs-rsvd.")
        elif solver or width:
            chosen = BlockKrylov(width)
        click.get_current_context().meta["solver"] = chosen
        return command(solver=chosen, **rest)

    solvers = click.Choice(["block-krylov", "rs-rsvd"], case_sensitive=False)
    return with_options(
        with_solver,
        overwrite_option,
        click.option(
            "--solver",
            type=solvers,
            help="rs-rsvd is the thesis's randomized solver. [default: block-krylov]",
        ),
        click.option(
            "--power", type=click.IntRange(0), help="A fixed number of power steps for rs-rsvd."
        ),
        click.option(
            "--sketches", type=click.IntRange(1), help="How many random sketches rs-rsvd draws."
        ),
        click.option("--width", type=click.IntRange(1), help="Columns in a block or sketch."),
        seed_option,
        runtime_options,
    )


class Rank(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A whole number, or one of some words such as ``auto``."""

    def __init__(self, *words: str) -> None:
        self.words = words or ("auto",)
        self.name = "|".join(["N", *self.words])

    def convert(self, value: Any, param: Any, ctx: Any) -> int | str:
        text = str(value).lower()
        if text not in self.words and not (text.isdecimal() and int(text) > 0):
            self.fail(f"{value!r} is not a positive integer or {' or '.join(self.words)}.")
        return text if text in self.words else int(text)


def load_input(
    sources: str | tuple[str, ...],
    table: bool = False,
    needs: Needs | None = None,
    **reading: Any,
) -> Operator:
    """Open INPUT: a store, an array, a Matrix Market file, or edge lists read with `reading`.

    With `table`, it is rows of numbers. `needs` gives the command's stages for a matrix, which
    are refused here if they cannot run. Under ``--dry-run`` this prints the plan, and the command
    ends. Without `needs` it ends only before an ingest, and leaves the rest to `end_if_dry_run`.
    """
    context = click.get_current_context()
    found = CommandInput([sources] if isinstance(sources, str) else list(sources), reading, table)
    k = next((context.params[name] for name in _RANK_NAMES if name in context.params), None)
    k = int(k) if isinstance(k, float) and k.is_integer() else k  # it might have been a share
    if found.is_ingested:
        require_needs(needs(least_matrix(k)) if needs else [])
        end_if_dry_run(lambda: found.ingest_plan(k, needs))
    elif needs is not None:
        end_if_dry_run(lambda: found.plan(k, context.meta.get("solver"), needs))
    A = found.load()
    if needs is not None:
        require_needs(needs(A))
    return A


def require_plan(facts: Mapping[str, str], needs: Iterable[Need]) -> None:
    """`load_input`'s plan, for a command that opens its own input, which `facts` describe."""
    stages = require_needs(needs)
    end_if_dry_run(lambda: {**facts, **current_plan().facts(), **stages})


def end_if_dry_run(plan: Callable[[], Mapping[str, str]]) -> None:
    context = click.get_current_context()
    if context.meta.get("dry run"):
        click.echo(concealed(aligned(plan())))
        context.exit()


def say(text: str) -> None:
    """Print part of a summary, unless ``--quiet`` was given."""
    if not click.get_current_context().meta.get("quiet"):
        click.echo(concealed(text))


def aligned(facts: Mapping[str, object], width: int = 0) -> str:
    width = max([width, *map(len, facts)])
    return "\n".join(f"{name:{width}}  {value}" for name, value in facts.items())


def abridged(items: Iterable[object], most: int, style: str = "") -> str:
    shown = [format(item, style) for item in items]
    return "  ".join(shown if len(shown) <= most else [*shown[: most - 2], "...", shown[-1]])


def _leave_interrupts_to_the_command() -> None:
    """Ctrl-C reaches local workers too, and each would print a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _json_object(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):  # the text is not echoed, as it may hold a secret
        raise click.UsageError('--storage-options must be a JSON object, such as {"anon": true}.')
    return options
