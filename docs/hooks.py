"""The parts of the reference that are built from the source. `mkdocs.yml` names this file twice."""

import re
from itertools import groupby
from pathlib import Path

import click
import griffe

import streamsvd
from streamsvd.cli import main

HELP_WIDTH = 88


def on_page_markdown(markdown, **_):
    for marker, write in {"commands": command_help, "engine": engine_names}.items():
        if (comment := f"<!-- {marker} -->") in markdown:
            markdown = markdown.replace(comment, write())
    return markdown


def command_help():
    top = main.make_context("streamsvd", [], resilient_parsing=True, terminal_width=HELP_WIDTH)
    contexts = [top] + [
        click.Context(main.get_command(top, name), top, name) for name in main.list_commands(top)
    ]
    return "\n\n".join(
        f"## {context.command_path}\n\n```text\n{context.get_help()}\n```" for context in contexts
    )


def engine_names():
    """A section for each commented group of imports. Users' names link to their own entries."""
    path = Path(streamsvd.__file__).with_name("engine.py")
    code = path.read_text()
    titles = {
        number: found[1]
        for number, line in enumerate(code.splitlines(), 1)
        if (found := re.fullmatch(r"# ([A-Z].*)", line))
    }

    def title_of(alias):
        return titles[max(number for number in titles if number < alias.alias_lineno)]

    parts = []
    imports = [
        member for member in griffe.visit("engine", path, code).members.values() if member.is_alias
    ]
    for title, aliases in groupby(imports, title_of):
        names = sorted((alias.name for alias in aliases), key=str.lower)
        parts.append(f"## {title}")
        if links := [f"[`{name}`][streamsvd.{name}]" for name in names if name in dir(streamsvd)]:
            parts.append(f"These are the same as in `streamsvd`: {', '.join(links)}.")
        parts += [f"::: streamsvd.engine.{name}" for name in names if name not in dir(streamsvd)]
    return "\n\n".join(parts)


class AsInstalled(griffe.Extension):
    """`inference` and `causal` lie beside `streamsvd` in a checkout, and are installed in it."""

    def on_package(self, *, pkg, loader, **_):
        if pkg.name == "streamsvd":
            for name in ("inference", "causal"):
                pkg.set_member(name, griffe.Alias(name, loader.load(name)))


class ParametersAsWritten(griffe.Extension):
    """griffe would repeat the text of ``source, target`` for each name, and show ``Any``."""

    def on_object(self, *, obj, **_):
        for section in obj.docstring.parsed if obj.docstring else []:
            if section.kind is griffe.DocstringSectionKind.parameters:
                groups = groupby(section.value, lambda parameter: parameter.description)
                section.value = [as_one(*group) for _, group in groups]


def as_one(first, *others):
    """Defaults are left to the signature, since griffe takes the first of any choices for one."""
    names = ", ".join(parameter.name for parameter in (first, *others))
    kind = None if others or str(first.annotation) == "Any" else first.annotation
    return griffe.DocstringParameter(names, description=first.description, annotation=kind)
