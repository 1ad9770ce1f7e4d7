"""A command's help: options under headings, the common ones first, and then examples."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

#: The headings of the top-level help.
TOPICS = ("First steps", "Graphs", "Matrices, tables and ratings", "Causal effects", "Stores")
_COMMON, _OTHER = "Common options", "Other options"
# These follow a command's own groups, and hold the flags that those leave.
_SHARED_GROUPS = {
    "Reading edge lists": "--directed --bipartite --source --target --weight --duplicates "
    "--symmetrize --mixed-ids --dtype --skip-lines --skip-footer --comments --on-bad-lines",
    "Reading tables and arrays": "--table --text --numbers --missing --thousands --totals --key",
    "Reading any text file": "--sep --header --decimal --encoding",
    "Solver": "--tol --max-passes --solver --power --sketches --width",
    "Running": "--overwrite --seed --memory-limit --scratch --checkpoint --threads --scheduler "
    "--dashboard --storage-options --dry-run --quiet -h --help",
}
# For a terminal of 80 columns.
_WIDEST_FLAGS, _EXAMPLE_WIDTH = 28, 72


class ExplainedCommand(click.Command):
    """``--help`` lists every option, and ``-h`` only the `common` ones.

    Parameters
    ----------
    topic
        Its heading in the top-level help, from `TOPICS`.
    common, groups
        Flags between spaces: the common ones, and the command's others under their headings.
    examples
        What each does, and the words that follow the command's name.
    """

    def __init__(
        self,
        name: str,
        *,
        topic: str,
        common: str,
        examples: Mapping[str, str],
        groups: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(name, context_settings={"help_option_names": ["--help"]}, **settings)
        self.topic, self.examples = topic, examples
        self.groups = [(_COMMON, common), *(groups or {}).items(), *_SHARED_GROUPS.items()]
        brief = click.Option(
            ["-h"],
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=_help_briefly,
            help="Show the common options only.",
        )
        self.params.append(brief)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        left = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        sections: dict[str, list[click.Option]] = {}
        for heading, flags in self.groups:
            chosen = [option for flag in flags.split() for option in left if flag in option.opts]
            sections.setdefault(heading, []).extend(chosen)
            left = [option for option in left if option not in chosen]
        sections[_OTHER] = left
        for heading in [_COMMON] if ctx.meta.get("brief help") else sections:
            write_section(formatter, heading, [_row(option) for option in sections[heading]])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for number, (purpose, words) in enumerate(self.examples.items()):
                formatter.write("\n" * bool(number) + f"  # {purpose}\n")
                formatter.write(f"  {_wrapped(f'streamsvd {self.name} {words}')}\n")
        if ctx.meta.get("brief help"):
            formatter.write(f"\nFor every option, run: streamsvd {self.name} --help\n")


def explained_command(**settings: Any) -> Callable[[Callable[..., Any]], ExplainedCommand]:
    """A decorator that takes the arguments of `ExplainedCommand`."""
    return click.command(cls=ExplainedCommand, **settings)


def write_section(
    formatter: click.HelpFormatter, heading: str, rows: Iterable[tuple[str, str]]
) -> None:
    if listed := list(rows):
        with formatter.section(heading):
            formatter.write_dl(listed, col_max=_WIDEST_FLAGS)


def _help_briefly(context: click.Context, option: click.Parameter, asked: bool) -> None:
    if asked:
        context.meta["brief help"] = True
        click.echo(context.get_help())
        context.exit()


def _row(option: click.Option) -> tuple[str, str]:
    """Click's own would show ``INTEGER RANGE`` and ``[x>=1]``."""
    flags = " / ".join([", ".join(option.opts), *option.secondary_opts])
    text = option.help or ""
    if option.required:
        text += " [required]"
    elif option.show_default:
        text += f" [default: {option.default}]"
    return (
        flags if option.is_flag else f"{flags} {option.metavar or _value_name(option.type)}",
        text,
    )


def _value_name(kind: "click.ParamType[Any]") -> str:
    if isinstance(kind, click.Choice):
        return "|".join(kind.choices)
    return {"integer": "N", "float": "X", "text": "TEXT"}.get(kind.name.split()[0], kind.name)


def _wrapped(line: str) -> str:
    """For a shell, with each flag on the same line as its value."""
    glued = line.replace(" ", "\N{NO-BREAK SPACE}").replace("\N{NO-BREAK SPACE}--", " --")
    lines = textwrap.wrap(glued, _EXAMPLE_WIDTH, break_long_words=False, break_on_hyphens=False)
    return " \\\n      ".join(lines).replace("\N{NO-BREAK SPACE}", " ")
