"""The commands ``complete`` and ``pca``."""

import importlib.util
from pathlib import Path
from typing import Any

import click
import numpy as np

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.inputs import CommandInput
from streamsvd.cli.reading import reading_options
from streamsvd.engine import (
    Ids,
    InputError,
    Location,
    MemoryArray,
    Operator,
    Panel,
    Solver,
    Store,
    Table,
)

_LISTED = 8
_PICTURES = (".png", ".pdf", ".svg")


@click.command()
@common.inputs_argument
@click.option("-k", "--rank", type=common.Rank("auto"), default="auto", show_default=True)
@click.option("-o", "--output", metavar="MODEL.zarr", help="Save the model.")
@click.option("--recommendations", metavar="FILE", help="Write every row's best unseen columns.")
@click.option("-n", type=click.IntRange(1), default=10, help="Recommendations for each row [10].")
@click.option("--pairs", metavar="FILE", help="A table that starts with row and column ids.")
@click.option("--predictions", metavar="FILE", help="Write estimates and intervals for --pairs.")
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    help="Of the intervals [0.95].",
)
@common.choice_option(
    "--kind", ["rating", "mean"], "Intervals for a new rating, or for the true entry."
)
@common.choice_option(
    "--method", ["variational", "one-shot"], "one-shot is Algorithm 3 of the thesis."
)
@click.option("--plot", metavar="PICTURE", help="Draw the intervals' calibration.")
@reading_options
@common.solving_options
def complete(
    inputs: tuple[str, ...],
    rank: Any,
    output: str | None,
    recommendations: str | None,
    n: int,
    pairs: str | None,
    predictions: str | None,
    level: float,
    kind: Any,
    method: Any,
    plot: str | None,
    overwrite: bool,
    solver: Solver | None,
    seed: int,
    **reading: Any,
) -> None:
    """Estimate the missing entries of a matrix, such as ratings.

    INPUT is a weighted edge list (rows, columns and values; bipartite unless --undirected or
    --directed is given), a matrix file, or a model that -o saved. FILEs end in .csv, .tsv,
    .parquet or .zarr.
    """
    from ..completion import MatrixCompletion, saving

    if (pairs is None) != (predictions is None):
        raise click.UsageError("--pairs and --predictions go together.")
    if output and not output.lower().endswith(".zarr"):
        raise click.UsageError(
            "-o saves the model, and ends in .zarr. For a table, use --recommendations, or --pairs "
            "with --predictions."
        )
    outputs = {"model": output, "recommendations": recommendations, "predictions": predictions}
    _check_outputs(outputs, plot, overwrite, *inputs, *filter(None, [pairs]))
    with engine.job("complete"):
        wanted = _read_pairs(pairs, reading) if pairs else None
        place = Location.of(inputs[0])
        if len(inputs) == 1 and engine.is_store(place) and Store(place).kind == saving.FORMAT.kind:
            common.end_if_dry_run(lambda: {"model": inputs[0], "passes": "none"})
            model = MatrixCompletion.load(inputs[0])
        else:
            A = common.load_input(
                inputs, **({} if "directed" in reading else {"bipartite": True}) | reading
            )
            model = MatrixCompletion(rank, method=method, solver=solver, random_state=seed).fit(A)
        if output:
            model.save(output, overwrite=overwrite)
        if recommendations:
            model.write_recommendations(recommendations, n, overwrite=overwrite)
        if predictions and wanted:
            lower, upper = model.predict_interval(*wanted, level=level, kind=kind)
            columns = {"row": wanted[0], "column": wanted[1], "estimate": model.predict(*wanted)}
            columns |= {"lower": lower, "upper": upper}
            engine.write_columns(
                predictions, {name: MemoryArray(columns[name]) for name in columns}
            )
        if plot:
            model.plot_calibration().figure.savefig(plot)
    shape = "{:,} x {:,}".format(*model.shape_) + ", symmetric" * model.symmetric_
    facts = {"matrix": f"{shape}, {model.n_observed_:,} observed", "rank": model.rank_}
    facts |= {"passes": model.n_passes_, "validation": model.validation_ or "too few entries"}
    common.say(common.aligned(facts | _written(outputs | {"plot": plot})))


@click.command()
@common.inputs_argument
@click.option(
    "-k",
    "n_components",
    type=click.FloatRange(0, min_open=True),
    default=2,
    metavar="N",
    help="Components, or the share of variance to explain [2].",
)
@click.option("-o", "--output", metavar="FILE", help="Write each sample's scores.")
@click.option("--loadings", metavar="FILE", help="Write each feature's mean, scale and loadings.")
@click.option("--plot", metavar="PICTURE", help="Draw the explained variance and the scores.")
@click.option(
    "--id", "id_column", metavar="COLUMN", help="A table's column that names the samples."
)
@click.option("--color", metavar="COLUMN", help="A table's column that colours the plot.")
@click.option("--drop", metavar="A,B,...", default="", help="A table's columns to leave out.")
@click.option("--missing", metavar="TEXT", multiple=True, help="One more spelling of a gap.")
@click.option("--recode", metavar="WORD=N,...", help="Numbers for the words in text columns.")
@click.option("--transpose", is_flag=True, help="Samples are the columns.")
@click.option(
    "--row-sum", type=click.FloatRange(0, min_open=True), help="Scale samples to this sum."
)
@click.option("--log1p", is_flag=True, help="Take log(1 + x), after --row-sum.")
@click.option("--standardize", is_flag=True, help="Give each feature unit variance.")
@common.choice_option("--method", ["centered", "hollow"], "hollow is Algorithm 4 of the thesis.")
@common.choice_option(
    "--diagonal", ["observed", "imputed"], "imputed is HeteroPCA, for unequal noise."
)
@common.choice_option(
    "--absent", ["zero", "missing"], "What an entry that a sparse matrix lacks is."
)
@common.solving_options
def pca(
    inputs: tuple[str, ...],
    n_components: float,
    output: str | None,
    loadings: str | None,
    plot: str | None,
    id_column: str | None,
    color: str | None,
    drop: str,
    missing: tuple[str, ...],
    recode: str | None,
    transpose: bool,
    row_sum: float | None,
    log1p: bool,
    overwrite: bool,
    seed: int,
    **options: Any,
) -> None:
    """Find the principal components of data that may have gaps.

    INPUT is a CSV or Parquet table, whose numeric columns are the features, or a matrix file or
    store. FILEs end in .csv, .tsv, .parquet or .zarr.
    """
    from ..pca import PCA

    outputs = {"scores": output, "loadings": loadings}
    _check_outputs(outputs, plot, overwrite, *inputs)
    if transpose and (id_column or color):
        raise click.UsageError("--id and --color describe a table's rows, so not with --transpose.")
    count = int(n_components) if n_components.is_integer() else n_components
    with engine.job("pca"):
        named = [name for name in (id_column, color) if name]
        A, labels, facts = _open_samples(
            inputs, named, list(filter(None, drop.split(","))), missing, recode
        )
        A = A.T if transpose else A
        if row_sum:
            A = A.scale(rows=_row_factors(A, row_sum))
        A = A.map(np.log1p) if log1p else A
        model = PCA(count, random_state=seed, **options)
        if output:
            ids = MemoryArray(labels[id_column]) if id_column else A.row_labels
            engine.write_columns(output, {"id": ids, "pc": engine.as_panel(model.fit_transform(A))})
        else:
            model.fit(A)
        if loadings:
            columns = {"mean": model.mean_, "scale": model.scale_, "pc": model.components_.T}
            panels = {name: engine.as_panel(column) for name, column in columns.items()}
            engine.write_columns(loadings, {"feature": A.col_labels} | panels)
        if plot:
            shown = min(model.n_components_, 2)
            axes = np.atleast_1d(engine.axes_or_new(ncols=shown, figsize=(5.5 * shown, 4.2)))
            model.plot_explained_variance(axes[0])
            if shown == 2:
                model.plot_scores(A, labels.get(color), ax=axes[1])
            axes[0].figure.savefig(plot)
    ratios, gaps = model.explained_variance_ratio_, 1 - model.n_observed_.mean() / A.shape[0]
    facts = {
        "data": f"{A.shape[0]:,} samples x {A.shape[1]:,} features, {gaps:.1%} missing"
    } | facts
    facts["explained"] = f"{common.abridged(ratios, _LISTED, '.1%')} ({ratios.sum():.1%} in all)"
    facts["passes"] = str(model.n_passes_)
    common.say(common.aligned(facts | _written(outputs | {"plot": plot})))


def _check_outputs(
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


def _read_pairs(path: str, reading: dict[str, Any]) -> tuple[Any, Any]:
    """The columns that hold the training ids' names, or else the first two."""
    names = engine.read_table(path).columns
    if len(names) < 2:
        raise InputError(f"{path} needs a column of row ids and a column of column ids.")
    given = reading.get("source"), reading.get("target")
    chosen = [str(name) for name in given] if set(given) <= set(names) else list(names[:2])
    frame = engine.read_table(path, columns=chosen, text=chosen).to_frame()
    return Ids.plain(frame[chosen[0]]).array, Ids.plain(frame[chosen[1]]).array


def _open_samples(
    inputs: tuple[str, ...],
    named: list[str],
    dropped: list[str],
    missing: tuple[str, ...],
    recode: str | None,
) -> tuple[Operator, dict[Any, Any], dict[str, str]]:
    """The data; the table's columns `named`, which are no features; and what to say of them."""
    first = CommandInput([inputs[0]], {})
    if first.format == "mtx" or (first.in_place and not isinstance(first.load(), Table)):
        if named or dropped or missing or recode or len(inputs) > 1:
            raise click.UsageError(
                "--id, --color, --drop, --missing, --recode and several INPUTs need tables."
            )
        return common.load_input(inputs), {}, {}
    table = engine.read_table(
        inputs[0] if len(inputs) == 1 else list(inputs), text=named + dropped, missing=missing
    )
    A = table[[name for name in table.columns if name not in named + dropped]]
    if recode:
        A = A.recode(dict(pair.rpartition("=")[::2] for pair in recode.split(",")))
    common.end_if_dry_run(A.facts)
    frame = table[list(dict.fromkeys(named))].to_frame() if named else {}
    facts = {"features": common.abridged(A.col_ids, _LISTED)}
    if text := [name for name in A.columns if A.kinds[name] == "text"]:
        facts["ignored text"] = common.abridged(text, _LISTED)
    return A, {name: Ids.plain(frame[name]).array for name in named}, facts


def _row_factors(A: Operator, total: float) -> Panel:
    return engine.map_rows("scale", lambda sums: total / np.where(sums == 0, 1, sums), A.row_sums())


def _written(outputs: dict[str, str | None]) -> dict[str, str]:
    named = {what: name for what, name in outputs.items() if name}
    return named or {"output": "none: give -o to keep the result"}
