"""The command ``pce``."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import save_plot
from streamsvd.engine import InputError

from ..pce.copulas import FAMILIES, Copula
from .shared import (
    COLUMN_FLAGS,
    StudyOptions,
    as_level,
    as_number,
    column_option,
    study_options,
)

if TYPE_CHECKING:
    import pandas as pd

    from ..pce.estimator import LocalPCE


@explained_command(
    topic="Causal effects",
    short_help="Estimate a treatment's effect within strata of an intermediate.",
    common="--outcome --treatment --intermediate --copula --covariates --stratum --output --plot",
    groups={
        "Columns": f"--treated {COLUMN_FLAGS}",
        "Estimates": "--contrast --level --uniform --save",
        "Model": "--bandwidth --nuisances --propensity --bootstrap --sample-size",
    },
    examples={
        "Estimate the effect on those whose search would rise from 3 to 4": "trial.csv "
        "--outcome mood --treatment trained --intermediate search --covariates age "
        "--copula gaussian:0.5 --stratum 4,3 --output effects.csv",
    },
)
@column_option("--outcome", "What the treatment may change.")
@column_option("--treatment", "The arm: one of two values.")
@click.option("--treated", metavar="VALUE", help="The treated arm's value. [default: 1]")
@column_option("--intermediate", "A continuous response that comes before the outcome.")
@common.list_option("--covariates", "Columns to adjust for.")
@click.option(
    "--copula",
    metavar="FAMILY:NUMBER",
    multiple=True,
    required=True,
    help="The assumed dependence of a unit's two potential intermediates, such as gaussian:0.5. "
    f"Repeat it to compare several. The families are {', '.join(FAMILIES)}.",
)
@click.option(
    "--bandwidth",
    metavar="WIDTH",
    default="localized",
    help="The window's width in the intermediate's units, or pointwise. "
    "[default: a quarter of its spread]",
)
@common.choice_option(
    "--nuisances", ["flexible", "by_arm", "pooled"], "The working models. The last two are linear."
)
@click.option(
    "--propensity",
    metavar="P|COLUMN",
    help="The known chance of treatment, or a column of them. [default: estimated]",
)
@click.option(
    "--bootstrap",
    "n_bootstrap",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Replicates for the standard errors. [default: none, as they are analytic]",
)
@click.option(
    "--stratum",
    metavar="M1,M0",
    multiple=True,
    help="The intermediate if treated and if not. Repeat it for each stratum. "
    "[default: a 9 x 9 grid]",
)
@click.option(
    "--contrast",
    metavar="M1,M0 M1,M0",
    nargs=2,
    multiple=True,
    help="The effect in one stratum less that in another. Both join those of --stratum.",
)
@study_options
def pce(
    treated: str | None,
    copula: tuple[str, ...],
    bandwidth: str,
    propensity: str | None,
    stratum: tuple[str, ...],
    contrast: tuple[tuple[str, str], ...],
    uniform: bool,
    **options: Any,
) -> None:
    """Estimate a treatment's effect within strata of an intermediate.

    TABLE is CSV or Parquet, with a row for each unit. A stratum holds the units whose intermediate
    would be near M1 if treated, and near M0 if not. FILE ends in .csv, .tsv, .parquet or .zarr.
    """
    import pandas as pd

    from ..pce import saving
    from ..pce.estimator import LocalPCE

    copulas = [*map(_copula, copula)]
    compared = [[_pair(text, "--contrast") for text in both] for both in contrast]
    strata = [_pair(text, "--stratum") for text in stratum]
    strata = [*dict.fromkeys(strata + [pair for both in compared for pair in both])]
    if bandwidth not in ("localized", "pointwise"):
        complaint = f"--bandwidth is {bandwidth!r}; give a number, localized or pointwise."
        options["bandwidth"] = as_number(bandwidth, complaint)
    roles = ["outcome", "treatment", "intermediate", "covariates"]
    study = StudyOptions.take(options, saving.FORMAT.kind, roles)
    with engine.job("pce") as running:
        table = study.open_table()
        arm = treated and as_level(table, study.columns["treatment"], treated, "--treated")
        if propensity is not None:
            complaint = f"--propensity is {propensity!r}, which is neither a column nor a number."
            is_column = propensity in table.columns
            options["propensity_model"] = (
                propensity if is_column else as_number(propensity, complaint)
            )
        settings: dict[str, Any] = {"bandwidth": bandwidth} | study.settings | options
        model = LocalPCE(copulas if len(copulas) > 1 else copulas[0], **settings)
        fit = partial(model.fit, table, strata=strata or None, treated=arm, **study.columns)
        study.end_if_dry_run(table, fit)
        fit()
        if study.save:
            model.save(study.save, overwrite=study.overwrite)
        effects, summary = model.effect(uniform=uniform), model.summary()
        study.write(effects.join(model.diagnostics_.drop(columns=effects, errors="ignore")))
        caption = "Effects, with intervals that cover all together" if uniform else "Effects"
        shown = summary.to_frame().assign(lower=effects.lower, upper=effects.upper)
        if not strata and len(few := _ends_and_middle(shown)) < len(shown):
            caption, shown = f"{caption} ({len(few)} of {len(shown)}; -o writes them all)", few
        tables = {caption: shown}
        if compared:
            tables["Contrasts"] = pd.concat([model.contrast(*both) for both in compared])
        if study.plot:
            _draw(model, uniform, study.plot)
    study.report(table, summary, tables, running.passes, also_used=propensity)


def _ends_and_middle(grid: "pd.DataFrame") -> "pd.DataFrame":
    """The rows at the lowest, the middle and the highest value of each of m1 and m0."""
    for name in "m1", "m0":
        values = sorted(set(grid[name]))
        grid = grid[grid[name].isin([values[0], values[len(values) // 2], values[-1]])]
    return grid


def _copula(text: str) -> Copula:
    family, _, parameter = text.lower().partition(":")
    complaint = f"--copula is {text!r}; give one such as gaussian:0.5, from {', '.join(FAMILIES)}."
    if family not in FAMILIES:
        raise InputError(complaint)
    number = as_number(parameter, complaint)
    try:
        return FAMILIES[family](number)
    except InputError as error:
        raise InputError(f"--copula {text}:{str(error).partition(':')[2]}") from None


def _pair(text: str, flag: str) -> tuple[float, float]:
    complaint = f"{flag} has {text!r}; give two numbers with a comma between, such as 4.5,3.5."
    m1, _, m0 = text.partition(",")
    return as_number(m1, complaint), as_number(m0, complaint)


def _draw(model: "LocalPCE", uniform: bool, name: str) -> None:
    """Those of the plots that the strata allow."""
    strata = model.effects_[["m1", "m0"]].drop_duplicates()
    panels: list[Callable[..., object]] = [
        partial(model.plot_associative, uniform=uniform),
        model.plot_overlap,
    ]
    if (strata.m1 == strata.m0).any():
        panels.insert(0, partial(model.plot_dissociative, uniform=uniform))
    if strata.nunique().min() > 1 and len(strata) == strata.nunique().prod():
        panels.insert(0, model.plot_surface)
    rows, columns = (2, 2) if len(panels) == 4 else (1, len(panels))
    axes = engine.axes_or_new(nrows=rows, ncols=columns, figsize=(5.6 * columns, 4.4 * rows))
    for draw, ax in zip(panels, axes.flat, strict=True):
        draw(ax=ax)
    save_plot(axes.flat[0].figure, name)
