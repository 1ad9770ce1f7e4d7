"""Errors and warnings in the words of a command: ``weight=2`` becomes ``--weight 2``.

`streamsvd.errors` says how a message must name arguments for this to work.
"""

import re
import shlex
from ast import literal_eval

import click

#: Advice whose wording on the command line is more than a flag for an argument.
PHRASES = {
    r"missing='drop'": "--drop-missing",
    r"`plot_overlap\(\)`": "--plot",
    r"`diagnostics_`": "--output",
    r"\bpropensity_model\b": "propensity",
    r" in streamsvd\.config": "",
    r"\buse read_table\b": "use table=True",
    r"(?<=ead it with )read_edgelist\(\.\.\., (.*?)\)(?=\.)": r"the command ingest and \1",
    r"\b(use|with) read_edgelist(?:\(\S*\))?": r"\1 the command ingest",
    r"\buse PCA or MatrixCompletion": "use the command pca or complete",
    r"\buse svd or SpectralEmbedding": "use the command svd or embed",
    r"\bRsRSVD\b": "solver='rs-rsvd'",
    r"\bBlockKrylov\b": "solver='block-krylov'",
    r"\ba GaussianCopula": "a gaussian copula",
    r"\bGaussianCopula\(0\)": "gaussian:0",
}

_SPELLED_OUT = {"\t": "tab", None: "none"}
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_VALUE = rf"{_QUOTED}|\[(?:{_QUOTED})(?:, (?:{_QUOTED}))*\]|\[\.\.\.\]|True|False|None|[-+\d.e]*\d|"
# Indented lines and quotations show the user's data or Python code, and stay as they are.
_VERBATIM = rf"(?m:^    .*)|(?<!\w)(?:{_QUOTED})"
_NAMING = re.compile(
    rf"{_VERBATIM}"
    rf"|(?<![^\s(])(?P<name>[a-z][a-z_]*)=(?P<value>{_VALUE})"
    rf"(?P<others>(?:, '\w+')* or '\w+')?(?=[.,:;)]*(?:\s|$))(?P<joined>, (?=\w+=))?"
    r"|`(?P<either>\w+)` or `(?P<other>\w+)`"
    r"|`(?P<marked>[\w.()]+)`"
    r"|\A(?P<first>[a-z_]+)(?= must | is | does not | could not |, unless )"
)
# Stands where a message names what the command lacks, until that advice has been cut out.
_LACKING = "\N{OBJECT REPLACEMENT CHARACTER}"
_IN_SENTENCE = r"(?:(?![.?] )[^\n])"
_NEEDLESS = [
    rf" \([^()\n]*{_LACKING}[^()\n]*\)",
    rf"(?:, or|;) (?:(?!, or |; ){_IN_SENTENCE})*{_LACKING}{_IN_SENTENCE}*(?=\.(?:\s|$))",
    rf"(?:(?<=\.) |\n){_IN_SENTENCE}*{_LACKING}{_IN_SENTENCE}*(?:\.(?= )|(?m:$))",
]


def in_words_of(command: click.Command, message: str) -> str:
    """`message` with the flags of `command`, and without advice that it has no flags for."""
    for phrase, wording in PHRASES.items():
        message = _outside_quotations(phrase, wording, message)
    options = _options_by_name(command)
    message = _NAMING.sub(lambda found: _respelled(found, options), message)
    for advice in _NEEDLESS:
        message = re.sub(advice, "", message)
    return message.replace(_LACKING, "")


def _outside_quotations(phrase: str, wording: str, message: str) -> str:
    def replaced(found: re.Match[str]) -> str:
        return found[0] if found["verbatim"] else found.expand(wording)

    return re.sub(rf"{phrase}|(?P<verbatim>{_VERBATIM})", replaced, message)


def _options_by_name(command: click.Command) -> dict[str, click.Option]:
    """Under the name of the argument that each sets, and under its own."""
    options = [option for option in command.params if isinstance(option, click.Option)]
    spelled = {flag.strip("-").replace("-", "_"): one for one in options for flag in one.opts}
    return spelled | {str(option.name): option for option in options}


def _respelled(found: re.Match[str], options: dict[str, click.Option]) -> str:
    if first := found["first"]:
        return options[first].opts[-1] if first in options else first
    if not (names := list(filter(None, found.group("name", "marked", "either", "other")))):
        return found[0]
    if not (known := [options[name] for name in names if name in options]):
        return _LACKING + found[0]
    if not found["name"]:
        return " or ".join(option.opts[-1] for option in known)
    if (words := _with_value(known[0], found["value"])) is None:
        return _LACKING + found[0]
    return words + (found["others"] or "").replace("'", "") + " " * bool(found["joined"])


def _with_value(option: click.Option, value: str) -> str | None:
    """None if no flag says that."""
    flag = option.opts[-1]
    if value == "False":
        return next(iter(option.secondary_opts), None)
    if value in ("", "True", "[...]"):
        return flag
    try:
        given = literal_eval(value)
    except (SyntaxError, ValueError):  # digits and dots that are no number, as in a file's name
        return None
    values = given if isinstance(given, list) else [given]
    return " ".join(f"{flag} {_SPELLED_OUT.get(one) or shlex.quote(str(one))}" for one in values)
