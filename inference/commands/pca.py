"""The command ``pca``."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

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

if TYPE_CHECKING:
    from ..pca import PCA, TruncatedSVD

# The names that fit on a line of the summary.
_LISTED = 8
# Features are compared within this many ranges of their means, as in Seurat.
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
    reading = {name: options.pop(name) for name in TABLE_OPTIONS if name in options}
    reading.pop("table", None)  # rows are never taken for edges here
    steps = _Preparation(*(options.pop(name) for name in _Preparation._fields))
    outputs = {"scores": output, "loadings": loadings}
    check_outputs(outputs, plot, overwrite, *inputs)
    if steps.transpose and (id_column or color):
        raise click.UsageError("--id and --color describe a table's rows, so not with --transpose.")
    model = _model(n_components, no_center, score, seed, options)
    needs = partial(_needs, model, steps, outputs, bool(plot))
    with engine.job("pca") as running:
        named = [name for name in (id_column, color) if name]
        A, labels, read = _open_samples(inputs, named, drop, recode, reading, needs)
        A, facts = steps.applied(A)
        if output:
            ids = MemoryArray(labels[id_column]) if id_column else A.row_labels
            engine.write_columns(output, {"id": ids, "pc": engine.as_panel(model.fit_transform(A))})
        else:
            model.fit(A)
        if loadings:
            engine.write_columns(loadings, {"feature": A.col_labels} | _loadings(model))
        if plot:
            save_plot(_figure(model, A, labels.get(color)), plot)
        if score:
            facts["log-likelihood"] = f"{model.score(A):.6g} a sample"
    if id_column:
        read["ids"] = f"from the column {id_column}"
    summarise(read, _findings(model, A, facts), outputs | {"plot": plot}, running.passes)


class _Preparation(NamedTuple):
    """What is done to the data before the fit, in this order."""

    transpose: bool
    row_sum: float | None
    variable: int | None
    log1p: bool

    def applied(self, A: Operator) -> tuple[Operator, dict[str, str]]:
        """The data, and what to say of its features."""
        has_names = isinstance(A, Table) and not self.transpose
        A = A.T if self.transpose else A
        if self.row_sum:
            A = A.scale(rows=_row_factors(A, self.row_sum))
        if self.variable:
            A = A[:, _most_variable(A, self.variable)]
        is_listed = has_names or self.variable
        facts = {"features": common.abridged(A.col_ids, _LISTED)} if is_listed else {}
        return A.map(np.log1p) if self.log1p else A, facts


def _model(
    n_components: float, no_center: bool, score: bool, seed: int, options: dict[str, Any]
) -> "PCA | TruncatedSVD":
    from ..pca import PCA, TruncatedSVD

    if n_components > 1 and not n_components.is_integer():
        raise click.UsageError(f"-k must be a whole number or a share below 1, not {n_components}.")
    count = int(n_components) if n_components.is_integer() else n_components
    if not no_center:
        model = PCA(count, random_state=seed, **options)
        model._settings()  # refuses options that do not go together, before anything is read
        return model
    solver, defaults = options.pop("solver"), PCA().get_params()
    changed = [name for name in options if options[name] != defaults[name]] + ["score"] * score
    if changed or not isinstance(count, int):
        wrong = f"--{changed[0]}" if changed else "a share for -k"
        raise click.UsageError(f"--no-center does not go with {wrong}.")
    return TruncatedSVD(count, random_state=seed, solver=solver)


def _needs(
    model: "PCA | TruncatedSVD",
    steps: _Preparation,
    outputs: dict[str, str | None],
    is_plotted: bool,
    A: Operator,
) -> Iterator[Need]:
    from ..pca import PCA
    from ..pca.features import BYTES_A_FEATURE
    from ..pca.narrow import NARROW

    A, count = A.T if steps.transpose else A, model.n_components
    yield Need("summary of the features", BYTES_A_FEATURE * A.shape[1])
    if steps.variable and steps.variable < A.shape[1]:
        A = Operator(Source((A.shape[0], steps.variable), A.dtype, A.traits))
    require_rank(count, A)
    if isinstance(model, PCA) and A.shape != (count, count):  # which stands for an unknown shape
        model._settings().require_shape(*A.shape)
    k = count if isinstance(count, int) else "auto"
    if A.shape[1] > NARROW or not A.traits.dense:  # or else the covariances are formed
        yield engine.solve_need(A, k, model.solver)
    scores = engine.vectors_need(A, k, outputs["scores"], slice(1))
    yield replace(scores, panels=scores.written if outputs["scores"] or is_plotted else 0)
    yield engine.vectors_need(A, k, outputs["loadings"], slice(1, 2))


def _loadings(model: "PCA | TruncatedSVD") -> dict[str, Panel]:
    columns = {"mean": model.mean_, "scale": model.scale_} if hasattr(model, "mean_") else {}
    columns["pc"] = model.components_.T
    return {name: engine.as_panel(column) for name, column in columns.items()}


def _figure(model: "PCA | TruncatedSVD", A: Operator, groups: Array | None) -> Any:
    """The explained variance, the scores if they span a plane, and the loadings."""
    count = 3 if model.n_components_ > 1 else 2
    axes = engine.axes_or_new(ncols=count, figsize=(5.2 * count, 4.8))
    model.plot_explained_variance(axes[0])
    if count == 3:
        model.plot_scores(A, groups, ax=axes[1])
    return model.plot_loadings(ax=axes[-1]).figure


def _findings(model: "PCA | TruncatedSVD", A: Operator, more: dict[str, str]) -> dict[str, str]:
    ratios = model.explained_variance_ratio_
    gaps = 1 - model.n_observed_.mean() / A.shape[0] if hasattr(model, "n_observed_") else 0
    shares = common.abridged((f"pc_{at}: {ratio:.1%}" for at, ratio in enumerate(ratios)), 6)
    return {
        "data": f"{A.shape[0]:,} samples x {A.shape[1]:,} features, {gaps:.1%} missing",
        **more,
        "explained": f"{shares} ({ratios.sum():.1%} in all)",
    }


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
