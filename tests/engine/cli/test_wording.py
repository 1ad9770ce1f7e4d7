"""Messages name arguments in Python, and flags on the command line."""

import ast
import re
from functools import cache
from pathlib import Path

import click
import pytest

from streamsvd.cli import main
from streamsvd.cli.wording import PHRASES, in_words_of

ROOT = Path(__file__).parents[3]
# The commands that can show the messages of a folder. The longest match counts.
SHOWN_BY = {
    "streamsvd": "svd cluster pca complete dose",
    "streamsvd/ingest": "ingest cluster recommend",
    "streamsvd/ingest/appending": "ingest",
    "streamsvd/readers/edges": "ingest cluster recommend",
    "streamsvd/readers/edges/history": "ingest",
    "streamsvd/solvers": "svd cluster embed",
    "inference": "complete recommend",
    "inference/commands/graphs": "cluster embed",
    "inference/commands/pca": "pca",
    "inference/completion": "complete",
    "inference/graphs": "cluster embed",
    "inference/graphs/clustering": "cluster",
    "inference/graphs/embedding": "embed",
    "inference/pca": "pca",
    "causal": "dose pce",
    "causal/pce": "pce",
    "causal/rlearner": "dose",
}
# Files, and the starts of messages, that no command reaches.
PYTHON_ONLY_FILES = (
    r"streamsvd/(datasets|operators/(base|labels|lazy/|scipy_sparse)|solvers/starts)",
    r"streamsvd/readers/(stacking|arrays/sparse)",
    r"inference/(.*/estimator|completion/newcomers|graphs/power)",
    r"causal/(data/learners|rlearner/(laws|plots|segments))",
)
PYTHON_ONLY_MESSAGES = (
    *("7 needs the matrix's entries", "A 7 is not a matrix", "append=True needs store="),
    *("This pickle refers", "This data is in scratch files", "solver must be"),
    *("sampling_rate goes", "start must be a fitted", "This table (write_", "row_ids[7]"),
    *("Choose GaussianCopula", "copula is 7", "7(7): the parameter", "method='thesis' is for"),
    *("outcome_model is", "treatment_model", "treatment_law is", "Give treatment_law"),
    *("Precomputed predictions", "The treatment 7 is categorical, so", "This fit was saved by"),
)
# Strings that are no messages, and the names of formats and libraries.
NO_MESSAGE = re.compile(r"networkx\.|other, weight in|<div|[a-z_ ]+$")
PROPER_NAMES = re.compile(r"SciPy|NetCDF|DataFrame|MatrixMarket|scipy\.sparse\.save_npz")
PYTHON = re.compile(r"\w=|`|\b[a-z]+_\w*|\w\((?!s\))|streamsvd\.\w|\b[A-Z][a-z]+[A-Z]\w+")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]+")


@cache
def command(name):
    return main.get_command(click.Context(main), name)


def texts(node):
    """The strings below `node`, other than docstrings, with something in each placeholder."""
    if isinstance(node, ast.JoinedStr):
        text = "".join(
            part.value if isinstance(part, ast.Constant) else "7" for part in node.values
        )
        yield re.sub(r"(?<=True)7", "", re.sub(r"7(?=[=`])", "threads", text))
    elif isinstance(node, ast.Constant):
        yield from [node.value] * isinstance(node.value, str)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


@pytest.fixture(scope="module")
def messages():
    """Each file's strings that have two words in a row."""
    return [
        (path.relative_to(ROOT).as_posix(), text)
        for folder in ("streamsvd", "inference", "causal")
        for path in sorted((ROOT / folder).rglob("*.py"))
        if path.name != "wording.py" and "kernels" not in path.parts
        for text in texts(ast.parse(path.read_text("utf-8")))
        if re.search(r"[a-zA-Z`] [a-z`]", text)
    ]


def is_command(file):
    return "/commands/" in file or "/cli/" in file


def test_no_message_of_the_library_names_a_flag(messages):
    assert not [
        (file, text) for file, text in messages if FLAG.search(text) and not is_command(file)
    ]


def test_no_message_of_a_command_speaks_python(messages):
    faults = []
    for file, text in messages:
        python_only = re.match("|".join(PYTHON_ONLY_FILES), file)
        if python_only or text.startswith(PYTHON_ONLY_MESSAGES):
            continue
        if is_command(file) or NO_MESSAGE.match(text) or not PYTHON.search(text):
            continue
        for name in SHOWN_BY[max(filter(file.startswith, SHOWN_BY), key=len)].split():
            shown = in_words_of(command(name), text)
            flags = {flag for one in command(name).params for flag in one.opts + one.secondary_opts}
            # A sentence may send the user to Python, if it says so.
            plain = [part for part in re.split(r"(?<=\.)\s", shown) if "Python" not in part]
            plain = PROPER_NAMES.sub("", re.sub(r"--nuisances \w+", "", " ".join(plain)))
            if PYTHON.search(plain) or set(FLAG.findall(shown)) - flags:
                faults.append(f"{file}, in {name}: {shown}")
                break
    assert not faults, "\n".join(faults)


def test_every_phrase_and_exception_is_in_use(messages):
    files, everything = ("\n".join(column) for column in zip(*messages, strict=True))
    assert not [phrase for phrase in PHRASES if not re.search(phrase, everything)]
    assert not [start for start in PYTHON_ONLY_MESSAGES if start not in everything]
    assert not [file for file in PYTHON_ONLY_FILES if not re.search(file, files)]


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("svd", "Pass weight=None, header=False.", "Pass --weight none --no-header."),
        ("svd", r"Pass sep='\t' or sep=';'.", "Pass --sep tab or --sep ';'."),
        ("svd", "Pass text=['a b', 'c'].", "Pass --text 'a b' --text c."),
        ("svd", "Pass duplicates='last', 'max' or 'sum'.", "Pass --duplicates last, max or sum."),
        ("svd", "k must be 2.", "-k must be 2."),
        ("cluster", "start could not be read.", "--start could not be read."),
        ("cluster", "n_components=9 is too many.", "--dimensions 9 is too many."),
        ("embed", "n_components=9 is too many.", "-k 9 is too many."),
        ("svd", "Slow. Raise `max_passes` or `tol`.", "Slow. Raise --max-passes or --tol."),
        ("cluster", "Slow. Raise `max_passes` or `tol`.", "Slow. Raise --tol."),
        ("pca", "Slow. Raise `max_passes` or `tol`.", "Slow."),
        ("pca", "Odd. See `rows_`. Raise `k`.", "Odd. Raise -k."),
        ("pca", "Odd. Lower `k`, or raise `tol`. Or stop.", "Odd. Lower -k. Or stop."),
        ("pca", "Odd.\nPass directed=True.\nOr stop.", "Odd.\nOr stop."),
        ("embed", "Odd. Raise `power` (see `advise_power`).", "Odd. Raise --power."),
    ],
)
def test_advice_takes_the_flags_of_the_command(name, message, expected):
    assert in_words_of(command(name), message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Odd. /data/weight=2/k=3.csv has no column 'sep=1', 'use read_table' or '`k`'.",
        "Odd. The columns are memory_limit, max_passes and tol.",
        "Odd.\n    a weight=2 `k` use read_table\nStop.",
    ],
)
def test_the_users_own_words_stay(message):
    assert in_words_of(command("svd"), message) == message
