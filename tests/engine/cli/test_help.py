"""Every command groups its options, and its examples run and end in a summary of one shape."""

import re
import shlex
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib import pyplot

import streamsvd as ss
from streamsvd.cli import main
from streamsvd.cli.summary import duration

NAMES = main.list_commands(click.Context(main))


def run(line):
    outcome = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


def facts(summary):
    return dict(re.findall(r"(?m)^(\w+(?: \w+)*)  +(.*)$", summary))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """What the examples read."""
    monkeypatch.chdir(tmp_path)
    rng, n = np.random.default_rng(0), 300
    ss.datasets.BlockModel(300, 9000, 6, tail=None).write("edges.txt")
    Path("new-edges.txt").write_text("0\t300\n")
    user, film = np.nonzero(rng.random((30, 20)) < 0.6)
    ratings = pd.DataFrame({"user": user, "film": [f"f{at}" for at in film]})
    ratings["rating"] = (3 + (-1) ** (user + film) + rng.normal(0, 0.3, len(user))).round(1)
    ratings.assign(day="Monday").to_csv("ratings.csv", index=False)
    ratings[["user", "film"]][:3].to_csv("wanted.csv", index=False)
    answers = rng.normal(size=(60, 1)) + rng.normal(0, 0.3, (60, 5))
    survey = pd.DataFrame(answers, columns=["age", "q1", "q2", "q3", "q4"])
    survey.insert(0, "person", [f"p{at}" for at in range(60)])
    survey.to_csv("answers.csv", index=False)
    survey.assign(q1=survey.q1.mask(survey.index % 9 == 1)).to_csv("survey.csv", index=False)
    x, noise, arm = rng.normal(size=n), rng.normal(size=n), rng.integers(2, size=n)
    sales = {"price": rng.uniform(1, 3, n), "income": x, "sold": x + noise}
    sales |= {"brand": np.where(arm, "a", "b"), "week": np.arange(n) % 50}
    pd.DataFrame(sales).to_csv("sales.csv", index=False)
    trial = {"age": x, "trained": arm, "search": 3 + arm + noise, "mood": rng.normal(size=n)}
    pd.DataFrame(trial).to_csv("trial.csv", index=False)
    yield
    pyplot.close("all")


def test_the_top_level_says_what_each_command_is_for():
    text = run("--help")
    assert "Other commands" not in text and "..." not in text.partition("\n")[2]
    assert sorted(re.findall(r"(?m)^  (\w+)  +[A-Z]", text)) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_every_option_is_explained_under_a_heading_and_the_common_ones_come_first(name):
    command = main.get_command(click.Context(main), name)
    options = [option for option in command.params if isinstance(option, click.Option)]
    full, brief = run(f"{name} --help"), run(f"{name} -h")
    assert all(option.help and option.opts[-1] in full for option in options)
    assert "Other options" not in full and "RANGE" not in full
    assert re.findall(r"(?m)^(\w[\w ]+):$", brief) == ["Common options", "Examples"]
    assert full.startswith(brief.partition("Examples:")[0])
    assert all(option.opts[-1] in brief for option in options if option.required)
    flags = {flag for option in options for flag in option.opts}
    assert set(command.groups[0][1].split()) <= flags


@pytest.mark.parametrize("name", NAMES)
def test_the_examples_run_as_printed_and_say_what_they_did(name, files):
    if name == "info":
        run("ingest edges.txt graph.zarr")
    printed = run(f"{name} -h").partition("Examples:")[2].replace("\\\n", "")
    examples = re.findall(r"(?m)^  streamsvd (.*)$", printed)
    assert examples
    for example in examples:
        before = set(Path().iterdir())
        lines = run(example).splitlines()[3 if name == "demo" else 0 :]
        assert lines[0].startswith("read  ") and lines[-2].startswith("wrote  ")
        assert re.match(r"took  +\d.* s", lines[-1])
        wrote = {line.split()[1] for line in lines if line.startswith("wrote  ")}
        assert {path.name for path in set(Path().iterdir()) - before} <= wrote


def test_a_summary_counts_what_was_read(files):
    Path("e.csv").write_text("source,target,note\na,b,x\nb,c,x\nc,a,x\nb,a,x\nc,c,x\nd,e,x\n")
    said = facts(run("cluster e.csv -k 1 --largest-component"))
    assert said["graph"] == "undirected, 5 nodes, 4 edges"
    assert said["graph used"] == "undirected, 3 nodes"
    assert said["ids"] == "text, from the columns source and target"
    assert said["also"] == "1 loop, 1 repeat merged"
    assert said["ignored columns"] == "note"

    said = facts(run(line := "ingest ratings.csv r.zarr --bipartite --weight rating"))
    assert said["matrix"] == f"30 rows x 20 columns, {len(pd.read_csv('ratings.csv'))} entries"
    assert said["ids"].startswith("integers for rows, text for columns")
    assert facts(run(line))["wrote"] == "nothing"

    pd.read_csv("survey.csv").assign(town="Ely").to_csv("towns.csv", index=False)
    said = facts(run("complete towns.csv -k 1"))
    assert (said["ids"], said["ignored columns"]) == ("from the column person", "town")


def test_pca_names_components_as_its_files_do(files):
    said = facts(run("pca survey.csv --drop age -o scores.csv --plot plot.svg"))
    assert said["ignored columns"] == "person, age"
    names = list(pd.read_csv("scores.csv"))[1:]
    assert re.findall(r"pc_\d", said["explained"]) == names
    assert sorted(set(re.findall(r"<!-- (pc_\d)", Path("plot.svg").read_text()))) == names


@pytest.mark.filterwarnings("default")
def test_pca_notices_a_feature_that_is_named_like_ids(files):
    pd.read_csv("survey.csv").rename_axis("rownames").to_csv("numbered.csv")
    assert "pass --id rownames" in CliRunner().invoke(main, ["pca", "numbered.csv"]).stderr


@pytest.mark.parametrize(
    ("seconds", "words"), [(0.26, "0.3 s"), (59.97, "1 min 0 s"), (3725, "1 h 2 min")]
)
def test_durations(seconds, words):
    assert duration(seconds) == words
