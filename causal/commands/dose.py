"""The command ``dose``."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import save_plot
from streamsvd.engine import InputError

from .shared import (
    COLUMN_FLAGS,
    StudyOptions,
    as_level,
    column_option,
    study_options,
)

if TYPE_CHECKING:
    from ..rlearner.surface import Effects, Measure

_MOST_STRATA_TOGETHER = 3


@explained_command(
    topic="Causal effects",
    short_help="Estimate how an outcome responds to a treatment's dose.",
    common="--outcome --treatment --reference --confounders --modifiers --output --plot",
    groups={
        "Columns": COLUMN_FLAGS,
        "Estimates": "--grid --slope --strength --level --uniform --save",
        "Model": "--intervals --sieve --stratify --nuisance-intervals --sample-size",
    },
    examples={
        "Compare each price with 2, adjusting for income": "sales.csv --outcome sold "
        "--treatment price --reference 2 --confounders income",
        "Write a curve for each brand, with errors clustered by week": "sales.csv --outcome sold "
        "--treatment price --reference 2 --confounders income --modifiers brand --cluster week "
        "--output curves.csv",
    },
)
@column_option("--outcome", "What the treatment may change.")
@column_option("--treatment", "The dose: a number, or a category.")
@click.option("--reference", metavar="DOSE", required=True, help="The dose to compare with.")
@common.list_option("--modifiers", "Columns that the effect may vary with.")
@common.list_option("--confounders", "Further columns to adjust for.")
@click.option(
    "--intervals",
    "n_intervals",
    type=click.IntRange(1),
    metavar="N",
    help="Spline intervals on each axis. [default: tuned]",
)
@common.choice_option(
    "--sieve", ["auto", "tensor", "additive", "pairwise"], "How modifiers combine."
)
@click.option(
    "--stratify/--no-stratify",
    default=True,
    help="Whether each level of a categorical modifier is fitted apart. [default: it is]",
)
@click.option(
    "--nuisance-intervals",
    type=click.IntRange(1),
    metavar="N",
    help="Spline intervals for each confounder. [default: by the number of rows]",
)
@common.list_option(
    "--grid", "Doses to report. [default: a few to print, about 100 to write]", "T1,T2,..."
)
@click.option("--slope", is_flag=True, help="Report and draw slopes in the dose, not effects.")
@click.option(
    "--strength",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="SHARE",
    help="Bound the effects under a hidden confounder that explains this share of the "
    "remaining variance of the outcome and of the treatment.",
)
@study_options
def dose(
    reference: str,
    grid: list[str],
    slope: bool,
    strength: float | None,
    level: float,
    uniform: bool,
    **options: Any,
) -> None:
    """Estimate how an outcome responds to the dose of a treatment.

    TABLE is CSV or Parquet, with a row for each unit. The estimates are curves for typical values
    of the modifiers, from the R-learner. FILE ends in .csv, .tsv, .parquet or .zarr.
    """
    from ..reporting import OverlapWarning
    from ..rlearner import joint, saving, sensitivity, typical
    from ..rlearner.estimator import RLearner

    roles = ["outcome", "treatment", "modifiers", "confounders"]
    study = StudyOptions.take(options, saving.FORMAT.kind, roles)
    engine.require_level(level)
    confounder = None if strength is None else sensitivity.Confounder.of(strength)
    with engine.job("dose") as running:
        table, treatment = study.open_table(), study.columns["treatment"]
        if slope and (
            table.kinds[treatment] == "text" or treatment in study.columns["categorical"]
        ):
            raise InputError(f"--slope needs a numeric dose, but {treatment!r} is categorical.")
        doses = [as_level(table, treatment, text, "A dose of --grid") for text in grid] or None
        base = as_level(table, treatment, reference, "--reference")
        model = RLearner(base, **study.settings, **options)
        fit = partial(model.fit, table, **study.columns)
        study.end_if_dry_run(table, fit)
        effects = fit()._fitted()
        passes = running.passes  # the questions below read no data
        if study.save:
            model.save(study.save, overwrite=study.overwrite)
        curves = typical.typical_curves(effects, doses, "slope" if slope else "effect")
        each = joint.level_of_band(effects, curves, level) if uniform else level
        estimates = typical.estimates_at(effects, curves, each)
        if doses and (unknown := int(estimates.estimate.isna().sum())):
            engine.warn(
                f"{unknown:,} of {len(estimates):,} estimates are missing, as their dose of --grid "
                f"is beyond the fitted values of {treatment!r}.",
                OverlapWarning,
            )
        study.write(estimates)
        shown = typical.typical_estimates(effects, doses, curves.measure, each)
        kind = f"{'uniform' if uniform else 'pointwise'} {100 * level:g}% intervals"
        tables = {f"{'Slopes' if slope else 'Effects'} at typical values, with {kind}": shown}
        tables["Tests"] = model.tests().reset_index()
        if confounder is not None:
            if uniform and slope:
                each = joint.level_of_band(effects, replace(curves, measure="effect"), level)
            bounds = partial(sensitivity.row_bounds, effects, confounder=confounder, level=each)
            caption = f"Effects under a hidden confounder of strength {strength:g}, with {kind}"
            tables[caption] = typical.at_typical_values(effects, bounds, doses)
        if study.plot:
            _draw(effects, curves.measure, level, uniform, study.plot)
    study.report(table, model.summary(level), tables, passes)


def _draw(effects: "Effects", measure: "Measure", level: float, uniform: bool, name: str) -> None:
    from ..rlearner import plots

    if (count := len(effects.surfaces)) <= _MOST_STRATA_TOGETHER:
        ax, last = engine.axes_or_new(ncols=2, figsize=(13, 5), width_ratios=[3, 2])
    else:
        columns = math.ceil(math.sqrt(count + 1))
        rows = math.ceil((count + 1) / columns)
        axes = engine.axes_or_new(nrows=rows, ncols=columns, figsize=(3.6 * columns, 2.8 * rows))
        ax, last = axes.flat[:count], axes.flat[count]
        for spare in axes.flat[count + 1 :]:
            spare.remove()
    plots.curves(effects, None, measure, level, uniform, ax)
    save_plot(plots.overlap(effects, None, {}, last).figure, name)
