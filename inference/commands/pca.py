"""The command ``pca``."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click
import numpy as np

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.inputs import CommandInput, Needs, require_rank
from streamsvd.cli.outputs import check_outputs, save_plot
from streamsvd.cli.reading import TABLE_OPTIONS, table_options
from streamsvd.cli.summary import summarise, what_was_read
from streamsvd.engine import (
    Array,
    Ids,
    InputError,
    MemoryArray,
    Need,
    Operator,
    Panel,
    Source,
    Table,
)

from ..lowrank.names import only_name
from .entries import ROW_NAMES

_LISTED = 8
_MEAN_BINS = 20


@explained_command(
    topic="Matrices, tables and ratings",
    short_help="Find the principal components of a table, gaps and all.",
    common="-k --output --loadings --plot --id --drop --standardize --memory-limit --overwrite",
    groups={
        "More outputs": "--color --score",
        "Preparing the data": "--recode --transpose --row-sum --variable --log1p --clip --absent",
        "Method": "--no-center --method --diagonal",
    },
    examples={
        "Write three scores for each person": "survey.csv -k 3 -o scores.csv --id person "
        "--standardize",
        "Keep 90% of the variance, and write each feature's loadings": "survey.csv -k 0.9 "
        "--drop person,age --loadings loadings.csv",
    },
)
@common.inputs_argument
@click.option(
    "-k",
    "n_components",
    type=click.FloatRange(0, min_open=True),
    default=2,
    metavar="N",
    show_default=True,
    help="How many components, or the share of variance to explain.",
)
@click.option("-o", "--output", metavar="FILE", help="Write each sample's scores: pc_0, pc_1, ...")
@click.option("--loadings", metavar="FILE", help="Write each feature's mean, scale and loadings.")
@click.option("--plot", metavar="PICTURE", help="Draw the explained variance, scores and loadings.")
@click.option(
    "--id", "id_column", metavar="COLUMN", help="A table's column that names the samples."
)
@click.option("--color", metavar="COLUMN", help="A table's column that colours the plot.")
@common.list_option("--drop", "A table's columns to leave out.")
@common.list_option("--recode", "Numbers for the words in text columns.", "WORD=N,...")
@click.option("--transpose", is_flag=True, help="Samples are the columns.")
@click.option(
    "--row-sum", type=click.FloatRange(0, min_open=True), help="Scale samples to this sum."
)
@click.option(
    "--variable",
    type=click.IntRange(1),
    metavar="N",
    help="Keep the N features of counts that vary most for their mean, after --row-sum.",
)
@click.option("--log1p", is_flag=True, help="Take log(1 + x), after --row-sum.")
@click.option("--standardize", is_flag=True, help="Give each feature unit variance.")
@click.option(
    "--clip",
    type=click.FloatRange(0, min_open=True),
    help="Pull in values beyond this many standard deviations.",
)
@click.option("--no-center", is_flag=True, help="A truncated SVD of the data as it is, as for LSA.")
@click.option("--score", is_flag=True, help="Report the samples' mean log-likelihood.")
@common.choice_option("--method", ["centered", "hollow"], "hollow is Algorithm 4 of the thesis.")
@common.choice_option(
    "--diagonal", ["observed", "imputed"], "imputed is HeteroPCA, for unequal noise."
)
@common.choice_option(
    "--absent", ["zero", "missing"], "What an entry that a sparse matrix lacks is."
)
@table_options
@common.solving_options
def pca(
    inputs: tuple[str, ...],
    n_components: float,
    output: str | None,
    loadings: str | None,
    plot: str | None,
    id_column: str | None,
    color: str | None,
    drop: list[str],
    recode: list[str],
    transpose: bool,
    row_sum: float | None,
    variable: int | None,
    log1p: bool,
    no_center: bool,
    score: bool,
    overwrite: bool,
    seed: int,
    **options: Any,
) -> None:
    """Find the principal components of data that may have gaps.

    INPUT is a CSV or Parquet table, whose numeric columns are the features, or a matrix file or
    store. FILEs end in .csv, .tsv, .parquet or .zarr.
    """
    from ..pca import PCA, TruncatedSVD
    from ..pca.features import BYTES_A_FEATURE
    from ..pca.narrow import NARROW

    reading = {name: options.pop(name) for name in TABLE_OPTIONS if name in options}
    reading.pop("table", None)  # rows are never taken for edges here
    outputs = {"scores": output, "loadings": loadings}
    check_outputs(outputs, plot, overwrite, *inputs)
    if transpose and (id_column or color):
        raise click.UsageError("--id and --color describe a table's rows, so not with --transpose.")
    if n_components > 1 and not n_components.is_integer():
        raise click.UsageError(f"-k must be a whole number or a share below 1, not {n_components}.")
    count = int(n_components) if n_components.is_integer() else n_components
    model: PCA | TruncatedSVD = PCA(count, random_state=seed, **options)
    if no_center:
        shared = {name: options.pop(name) for name in ("solver", "tol") if name in options}
        defaults = PCA().get_params()
        changed = [name for name in options if options[name] != defaults[name]] + ["score"] * score
        if changed or not isinstance(count, int):
            wrong = f"--{changed[0]}" if changed else "a share for -k"
            raise click.UsageError(f"--no-center does not go with {wrong}.")
        model = TruncatedSVD(count, random_state=seed, **shared)
    settings = model._settings() if isinstance(model, PCA) else None

    def needs(A: Operator) -> Iterator[Need]:
        A = A.T if transpose else A
        yield Need("summary of the features", BYTES_A_FEATURE * A.shape[1])
        k, samples = count if isinstance(count, int) else "auto", A.shape[0]
        if variable and variable < A.shape[1]:
            A = Operator(Source((samples, variable), A.dtype, A.traits))
        require_rank(count, A)
        if settings and A.shape != (count, count):  # which stands in for a shape not yet known
            settings.require_shape(*A.shape)
        if A.shape[1] > NARROW or not A.traits.dense:  # or else the covariances are formed
            yield engine.solve_need(A, k, model.solver)
        scores = engine.vectors_need(A, k, output, slice(1))
        yield replace(scores, panels=scores.written if output or plot else 0)
        yield engine.vectors_need(A, k, loadings, slice(1, 2))

    with engine.job("pca") as running:
        named = [name for name in (id_column, color) if name]
        A, labels, read = _open_samples(inputs, named, drop, recode, reading, needs)
        facts = {}
        if isinstance(A, Table) and not transpose:
            facts["features"] = common.abridged(A.col_ids, _LISTED)
        A = A.T if transpose else A
        if row_sum:
            A = A.scale(rows=_row_factors(A, row_sum))
        if variable:
            A = A[:, _most_variable(A, variable)]
            facts["features"] = common.abridged(A.col_ids, _LISTED)
        A = A.map(np.log1p) if log1p else A
        if output:
            ids = MemoryArray(labels[id_column]) if id_column else A.row_labels
            engine.write_columns(output, {"id": ids, "pc": engine.as_panel(model.fit_transform(A))})
        else:
            model.fit(A)
        if loadings:
            columns = {"mean": model.mean_, "scale": model.scale_} if isinstance(model, PCA) else {}
            columns["pc"] = model.components_.T
            panels = {name: engine.as_panel(column) for name, column in columns.items()}
            engine.write_columns(loadings, {"feature": A.col_labels} | panels)
        if plot:
            two = model.n_components_ > 1
            axes = engine.axes_or_new(ncols=2 + two, figsize=(5.2 * (2 + two), 4.8))
            model.plot_explained_variance(axes[0])
            if two:
                model.plot_scores(A, labels.get(color), ax=axes[1])
            save_plot(model.plot_loadings(ax=axes[-1]).figure, plot)
        if score:
            facts["log-likelihood"] = f"{model.score(A):.6g} a sample"
    ratios = model.explained_variance_ratio_
    gaps = 1 - model.n_observed_.mean() / A.shape[0] if isinstance(model, PCA) else 0
    facts = {
        "data": f"{A.shape[0]:,} samples x {A.shape[1]:,} features, {gaps:.1%} missing"
    } | facts
    shares = common.abridged((f"pc_{at}: {ratio:.1%}" for at, ratio in enumerate(ratios)), 6)
    facts["explained"] = f"{shares} ({ratios.sum():.1%} in all)"
    if id_column:
        read["ids"] = f"from the column {id_column}"
    summarise(read, facts, outputs | {"plot": plot}, running.passes)


def _open_samples(
    inputs: tuple[str, ...],
    named: list[str],
    dropped: list[str],
    recode: list[str],
    reading: dict[str, Any],
    needs: Needs,
) -> tuple[Operator, dict[Any, Any], dict[str, str]]:
    """The data; the table's columns `named`, which are no features; and what to say was read."""
    first = CommandInput([inputs[0]], {"key": reading["key"]} if "key" in reading else {})
    # Opening a large sparse file sorts it, which must not happen twice.
    opened = first.load() if first.in_place else None
    if first.format == "mtx" or not isinstance(opened, Table | None):
        if named or dropped or recode or len(inputs) > 1:
            raise click.UsageError(
                "--id, --color, --drop, --recode and several INPUTs need tables."
            )
        if opened is None or set(reading) - {"key"}:
            opened = common.load_input(inputs, needs=needs, **reading)
        else:
            common.require_plan(opened.facts(), needs(opened))
        return opened, {}, what_was_read(inputs, opened)
    table = engine.read_table(
        inputs[0] if len(inputs) == 1 else list(inputs),
        text=named + dropped + reading.pop("text", []),
        **reading,
    )
    left_out = engine.require_columns(named + dropped, table.columns)
    A = table[[name for name in table.columns if name not in left_out]]
    if recode:
        A = A.recode(dict(pair.rpartition("=")[::2] for pair in recode))
    if not A.shape[1]:
        raise InputError(
            "The table has no column of numbers to use. If its words stand for numbers, say which "
            "with --recode, as in --recode yes=1,no=0."
        )
    first_column = A.columns[0]
    if A.kinds[first_column] != "text" and only_name(ROW_NAMES, [first_column]) is not None:
        engine.warn(
            f"Column {first_column!r} is taken for a feature. If it names the samples, pass "
            f"--id {shlex.quote(first_column)}."
        )
    labels = {name: Ids.plain(table[name].to_frame().iloc[:, 0]).array for name in named}
    common.require_plan(A.facts(), needs(A))
    return A, labels, what_was_read(inputs, A, ignored=dropped)


def _most_variable(A: Operator, count: int) -> Array:
    """Which columns are most dispersed beside those of a like mean, as Seurat chooses genes."""
    import pandas as pd

    mean = pd.Series(np.asarray(A.mean(axis=0)))
    if (mean < 0).any():
        raise InputError("--variable is for counts, but some features have a negative mean.")
    ratios = np.asarray(A.var(axis=0)) / mean
    dispersion = np.log(ratios.where(ratios > 0))
    alike = dispersion.groupby(pd.cut(np.log1p(mean), _MEAN_BINS), observed=True)
    excess = ((dispersion - alike.transform("mean")) / alike.transform("std")).fillna(1)
    return np.asarray(excess.where(ratios > 0).rank(ascending=False, method="first") <= count)


def _row_factors(A: Operator, total: float) -> Panel:
    return engine.map_rows("scale", lambda sums: total / np.where(sums == 0, 1, sums), A.row_sums())
