"""The questions that a fitted `RLearner` answers, and its plots."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine

from ..base import CausalEstimator
from ..data.rows import Level, Names, as_names
from . import hypotheses, joint, plots, queries, segments, sensitivity, typical
from .queries import Question
from .surface import Effects


class EffectAnswers(CausalEstimator):
    """The methods of `RLearner` that need only its fitted `Effects`."""

    _effects: Effects

    def effect(
        self,
        x: Any = None,
        t: Any = None,
        *,
        grid: Any = None,
        level: float = 0.95,
        uniform: bool = False,
    ) -> Any:
        """Effects with intervals, from the undersmoothed fit, in one pass over `x`.

        Parameters
        ----------
        x
            Any table with the modifiers, or a dict of them. Not needed without modifiers.
        t
            One dose for all rows, an array with one for each, or a column's name. By default, the
            treatment's own column.
        grid
            Doses to evaluate at every row. The result then starts with ``row``, the row's
            modifiers, and ``t``.
        level
            Coverage of the intervals.
        uniform
            Whether all the intervals returned cover together at `level`, and not each alone. This
            takes one more pass.

        Returns
        -------
        DataFrame
            ``estimate, se, lower, upper, outside``; a Dask frame if it is too large for memory.
            ``outside`` marks values beyond the fitted data, which have no estimate, and doses
            that hardly any similar row received.
        """
        return self._estimates(Question(x, t, grid), level, uniform)

    def slope(
        self,
        x: Any = None,
        t: Any = None,
        *,
        grid: Any = None,
        log_dose: bool = False,
        level: float = 0.95,
        uniform: bool = False,
    ) -> Any:
        """As `effect`, for its derivative in the dose, or with `log_dose` in the dose's logarithm.

        If the outcome is a logarithm, the slope is an elasticity where the dose is one too, and
        otherwise with `log_dose`.
        """
        question = Question(x, t, grid, "log slope" if log_dose else "slope")
        return self._estimates(question, level, uniform)

    def covariance(self, x: Any = None, t: Any = None, *, grid: Any = None) -> pd.DataFrame:
        """The covariance of the estimates that `effect` gives, indexed both ways as they are."""
        return joint.covariance_of_rows(self._fitted(), Question(x, t, grid))

    def predict(self, x: Any = None, t: Any = None, *, grid: Any = None) -> Any:
        """As `effect`, but only ``estimate, outside``, from the smoother fit that predicts best."""
        return queries.row_predictions(self._fitted(), Question(x, t, grid))

    def average_effect(
        self,
        x: Any = None,
        t: Any = None,
        *,
        grid: Any = None,
        by: Names = (),
        sampled: bool = False,
        level: float = 0.95,
        uniform: bool = False,
    ) -> pd.DataFrame:
        """The mean of `effect` over the rows of `x`, or over each segment of the columns `by`.

        Standard errors count the fit's error, with its correlations. They are for these very
        rows, or with `sampled` for a population that the rows were drawn from. ``rows`` is the
        number averaged, and ``rows_outside`` the number that lack similar rows. One pass.

        If `x` has the fit's column of weights, the mean is weighted. After a fit with clusters,
        `sampled` needs their column too.
        """
        effects, question = self._fitted(level), Question(x, t, grid)
        return segments.average_effects(effects, question, as_names(by), level, sampled, uniform)

    def average_slope(
        self,
        x: Any = None,
        t: Any = None,
        *,
        grid: Any = None,
        log_dose: bool = False,
        by: Names = (),
        sampled: bool = False,
        level: float = 0.95,
        uniform: bool = False,
    ) -> pd.DataFrame:
        """As `average_effect`, for `slope`. By default, each row is at its own dose."""
        effects = self._fitted(level)
        question = Question(x, t, grid, "log slope" if log_dose else "slope")
        return segments.average_effects(effects, question, as_names(by), level, sampled, uniform)

    def tests(self) -> pd.DataFrame:
        """Test that there is no effect, that it is linear in the dose, and that it is one for all.

        Returns
        -------
        DataFrame
            The rows ``"no effect"``, ``"linear"`` and ``"no heterogeneity"``, less any that the
            fit cannot depart from. ``statistic`` is the largest t among a number of smooth
            ``contrasts``, and ``p_value`` allows for that number.
        """
        return hypotheses.hypothesis_tests(self._fitted())

    def sensitivity(
        self,
        x: Any = None,
        t: Any = None,
        *,
        grid: Any = None,
        strength: float | tuple[float, float] = 0.02,
        average: bool = False,
        level: float = 0.95,
    ) -> Any:
        """Bounds on effects, if a confounder of a stated strength was left out.

        Parameters
        ----------
        x, t, grid, level
            As for `effect`. With none of the first three, the effects are those of the summary.
        strength
            The share of the outcome's remaining variance that the confounder explains, and the
            same of the treatment's: one number for both, or a pair.
        average
            Whether to bound `average_effect`, and not each row's effect.

        Returns
        -------
        DataFrame
            As from `effect`, with ``bias``, the most that such a confounder could move the
            estimate. ``lower`` and ``upper`` are widened by it. ``robustness`` is the least
            strength that could explain the whole estimate.
        """
        effects, confounder = self._fitted(level), sensitivity.Confounder.of(strength)
        if average:
            return sensitivity.average_bounds(effects, Question(x, t, grid), confounder, level)
        if x is None and t is None and grid is None:
            bounds = partial(sensitivity.row_bounds, effects, confounder=confounder, level=level)
            return typical.at_typical_values(effects, bounds)
        return sensitivity.row_bounds(effects, Question(x, t, grid), confounder, level)

    def best_dose(
        self, x: Any = None, *, grid: Any = None, maximize: bool = True, level: float = 0.95
    ) -> Any:
        """For each row, the dose ``t`` with the best predicted outcome, and `effect` there.

        Candidates are `grid`, by default about 100 doses from the 1st to the 99th percentile, less
        those that hardly any similar row received. The interval ignores that the dose was chosen.
        """
        return queries.best_doses(self._fitted(level), x, grid, 1 if maximize else -1, level)

    def plot_curves(
        self,
        x: Any = None,
        *,
        slope: bool = False,
        level: float = 0.95,
        uniform: bool = False,
        ax: Any = None,
    ) -> Any:
        """Plot a dose curve with its band for each row of `x`; by default, for typical rows.

        With `slope` the curves are its derivatives, and with `uniform` the bands cover together.
        `ax` may be several axes, one for each stratum.
        """
        return plots.curves(
            self._fitted(level), x, "slope" if slope else "effect", level, uniform, ax
        )

    def plot_surface(
        self, modifier: str | None = None, at: Mapping[str, Level] | None = None, ax: Any = None
    ) -> Any:
        """Map the predicted effect over the dose and one modifier, holding the others `at`."""
        return plots.surface(self._fitted(), modifier, at or {}, ax)

    def plot_overlap(
        self, modifier: str | None = None, at: Mapping[str, Level] | None = None, ax: Any = None
    ) -> Any:
        """Map the rows by dose and one modifier, in the stratum `at` (by default the largest)."""
        return plots.overlap(self._fitted(), modifier, at or {}, ax)

    def _estimates(self, question: Question, level: float, uniform: bool) -> Any:
        effects = self._fitted(level)
        if uniform:
            level = joint.level_of_band(effects, question, level)
        return queries.row_effects(effects, question, level)

    def _fitted(self, level: float = 0.95) -> Effects:
        """The fit, once it is known to exist and `level` to be valid."""
        check_is_fitted(self)
        engine.require_level(level)
        return self._effects
