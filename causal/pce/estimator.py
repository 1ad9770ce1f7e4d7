"""Localized principal causal effects (thesis, chapter 3)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from streamsvd.checks import require_choice, require_count
from streamsvd.errors import InputError, warn
from streamsvd.kernels.spans import Array
from streamsvd.operators.table.table import Table
from streamsvd.panels.algebra import draw_seed
from streamsvd.readers.tables.reading import as_table
from streamsvd.runtime.scheduler import current_plan, job

from ..data.learners import is_learner
from ..data.rows import Columns, Folds, Level, Names, as_names
from ..data.survey import Survey, copies_of_sums
from ..reporting import BiasWarning, Summary, intervals, normal_quantile, rows_used
from . import plots as pce_plots
from .bootstrap import bootstrap_errors
from .copulas import Copula
from .diagnostics import concerns, diagnose
from .nuisances import Nuisances
from .setup import Arms
from .sums import Estimates, Sums, block_sums, estimate
from .windows import Windows

_MOST_NEWTON_PASSES = 8


class LocalPCE(BaseEstimator):  # type: ignore[misc]
    """The effect of a binary treatment among units whose intermediate would be near (m1, m0).

    m1 and m0 are the values that a continuous intermediate would take with and without the
    treatment. The estimate is consistent if the copula and the normal linear model of the
    intermediate are right, and either the propensity or the outcome model is. It also assumes no
    unmeasured confounding, overlap, and principal ignorability.

    `fit` takes two passes, and two more for the bootstrap. It holds the sample, and sums whose
    size does not depend on the number of rows.

    Parameters
    ----------
    copula : Copula or sequence of Copula
        The assumed dependence of the two potential intermediates given the covariates. Several
        are computed in the same passes, as a sensitivity analysis.
    bandwidth : float, "localized" or "pointwise"
        The kernel's standard deviation, in the intermediate's units. "localized" is a quarter of
        the intermediate's standard deviation; like a number, it gives intervals for the average
        effect over the kernel. "pointwise" is the residual standard deviation times ``n**-0.3``,
        which is small enough for intervals to cover the effect at the point itself.
    nuisances : "by_arm" or "pooled"
        Whether the linear models are fitted in each arm, or share slopes as in the thesis.
    propensity_model : scikit-learn estimator, str or float, optional
        A learner, a column of known or out-of-fold probabilities, or one known probability. The
        default is logistic regression.
    outcome_model : scikit-learn estimator, optional
        Fitted in each arm on the covariates and then the intermediate. The default is linear.
    n_bootstrap : int
        Poisson bootstrap replicates for the standard errors; 0 gives analytic ones.
    level : float
        Coverage of the intervals.
    n_folds, sample_size : int
        Learners are cross-fitted over `n_folds` on a uniform sample of about `sample_size` rows.
    missing : "raise" or "drop"
        Whether a row with a gap in a column in use is an error or is left out.
    random_state : int, Generator or None
        Seeds the sample, the folds and the bootstrap.

    Attributes
    ----------
    effects_ : DataFrame
        ``m1, m0, estimate, se, lower, upper``, after ``copula`` if a sequence was given. A stratum
        outside the data has NaN.
    diagnostics_ : DataFrame
        For the same rows: the window's real centre, each arm's effective rows and balance, and the
        ``reason`` for a missing estimate.
    overlap_ : DataFrame
        Rows of each arm in 100 bins of the propensity.
    estimand_ : "localized" or "pointwise"
    bandwidth_ : float
    nuisance_shift_ : float or None
        With learners fitted on a sample: how many standard errors the estimates move, at most,
        when they get a quarter of it.
    n_rows_, n_rows_dropped_, n_passes_ : int
    """

    def __init__(
        self,
        copula: Copula | Sequence[Copula],
        bandwidth: float | str = "localized",
        *,
        nuisances: str = "by_arm",
        propensity_model: Any = None,
        outcome_model: Any = None,
        n_bootstrap: int = 0,
        level: float = 0.95,
        n_folds: int = 5,
        sample_size: int = 200_000,
        missing: str = "raise",
        random_state: Any = 0,
    ) -> None:
        self.copula = copula
        self.bandwidth = bandwidth
        self.nuisances = nuisances
        self.propensity_model = propensity_model
        self.outcome_model = outcome_model
        self.n_bootstrap = n_bootstrap
        self.level = level
        self.n_folds = n_folds
        self.sample_size = sample_size
        self.missing = missing
        self.random_state = random_state

    def fit(
        self,
        table: Any,
        *,
        outcome: str,
        treatment: str,
        intermediate: str,
        covariates: Names = (),
        strata: ArrayLike | None = None,
        categorical: Names = (),
        treated: Level | None = None,
    ) -> Self:
        """Estimate the effect in each stratum.

        Parameters
        ----------
        table
            A pandas or Dask frame, Parquet or CSV files, Zarr, or a table from `read_table`.
        outcome, treatment, intermediate, covariates
            Column names. Text columns are categories.
        strata : array_like of shape (count, 2), optional
            Pairs (m1, m0), treated value first, in the intermediate's units. The default is a
            9 x 9 grid from its 10th to its 90th percentile.
        categorical
            Numeric covariates that are codes of categories.
        treated
            The treated arm's value, if the treatment is not coded 0 and 1.
        """
        outcome, treatment, intermediate = as_names([outcome, treatment, intermediate])
        copulas, pairs = self._checked_parameters(), _checked_strata(strata)
        given = [self.propensity_model] if isinstance(self.propensity_model, str) else []
        roles = {"outcome": [outcome], "treatment": [treatment], "intermediate": [intermediate]}
        roles |= {"covariates": as_names(covariates), "propensity_model": given}
        if not roles["covariates"] and is_learner(self.propensity_model):
            raise InputError("A learner for the propensity needs covariates.")
        with job("LocalPCE") as running:
            table, passes = as_table(table), running.passes
            numeric = ("outcome", "intermediate", "propensity_model")
            columns = Columns.of(
                table, roles, numeric=numeric, categorical=categorical, missing=self.missing
            )
            names = [*roles["covariates"], intermediate, outcome]
            folds = Folds(self.n_folds, draw_seed(self.random_state))
            advice = "The treatment must be binary: keep the rows of two arms."
            survey = Survey(columns, [treatment], 2, advice, folds.seed, self.sample_size, names)
            arms = Arms.of(survey.run(table), treatment, treated, names)
            if pairs is None:
                pairs = _default_strata(arms, intermediate)
            self._estimate(table, columns, arms, folds, copulas, pairs)
            self.n_passes_ = running.passes - passes
            self.n_rows_, self.n_rows_dropped_ = arms.count, table.shape[0] - arms.count
        self.outcome_, self.treatment_, self.intermediate_ = outcome, treatment, intermediate
        for message, category in self._concerns:
            warn(message, category)
        return self

    def summary(self) -> Summary:
        """The estimates, what they estimate, and every warning of the fit, as text."""
        check_is_fitted(self)
        target = {
            "localized": "the average effect over a window around each stratum, not at the point",
            "pointwise": "the effect at each point (m1, m0); the bandwidth shrinks with the rows",
        }[self.estimand_]
        errors = f"{self.n_bootstrap} bootstrap replicates" if self.n_bootstrap else "analytic"
        rows = self.diagnostics_[["effective_rows_1", "effective_rows_0"]].round().astype(int)
        shown = self.effects_.join(rows)
        if (self.diagnostics_.reason != "").any():
            shown = shown.join(self.diagnostics_.reason)
        lines = [
            f"{self.estimand_.capitalize()} principal causal effects of {self.treatment_} on "
            f"{self.outcome_}, by {self.intermediate_} if treated (m1) and if not (m0)",
            f"Estimand: {target}",
            f"Bandwidth: {self.bandwidth_:.4g}",
            f"Copula (assumed): {', '.join(map(str, self._checked_parameters()))}",
            f"Rows used: {rows_used(self.n_rows_, self.n_rows_ + self.n_rows_dropped_)}, "
            f"of which {self.overlap_.treated.sum():,} treated",
            f"Intervals: {100 * self.level:g}%, {errors}",
            "",
            shown.to_string(index=False, float_format="{:.4g}".format, max_rows=100),
            *(f"Warning: {message}" for message, _ in self._concerns),
        ]
        return Summary("\n".join(lines))

    def plot_surface(self, copula: Copula | None = None, ax: Any = None) -> Any:
        """Map the estimates over (m0, m1), for one copula (the first by default)."""
        check_is_fitted(self)
        return pce_plots.surface(self, copula, ax)

    def plot_dissociative(self, ax: Any = None) -> Any:
        """Plot the strata with m1 = m0, with intervals. A good surrogate has no effect there."""
        check_is_fitted(self)
        return pce_plots.dissociative(self, ax)

    def plot_associative(self, m0: float | None = None, ax: Any = None) -> Any:
        """Plot the strata that share `m0` (by default the commonest) along m1, with intervals."""
        check_is_fitted(self)
        return pce_plots.associative(self, m0, ax)

    def plot_overlap(self, ax: Any = None) -> Any:
        """Plot the distribution of the propensity in each arm."""
        check_is_fitted(self)
        return pce_plots.overlap(self, ax)

    def _estimate(
        self,
        table: Table,
        columns: Columns,
        arms: Arms,
        folds: Folds,
        copulas: list[Copula],
        pairs: Array,
    ) -> None:
        self._require_memory(arms.layout.width, len(copulas) * len(pairs), arms)
        built_in = arms.built_in(self.nuisances == "pooled", folds, self.propensity_model)
        centre, (unit, outcome_unit) = (
            arms.layout.standardized.centre[-2],
            arms.layout.standardized.scale[-2:],
        )
        bandwidth = self._scaled_bandwidth(arms, built_in, unit)
        scaled = np.ascontiguousarray((pairs[:, ::-1] - centre) / unit)
        windows = [arms.with_enough_nodes(Windows(scaled, bandwidth, c), built_in) for c in copulas]

        learns = is_learner(self.propensity_model) or self.outcome_model is not None
        fits = [
            arms.with_learners(built_in, self.propensity_model, self.outcome_model, share)
            for share in ([1, 0.25] if learns and arms.sampled else [1])
        ]
        sums, found = _sum_until_settled(table, columns, arms, windows, fits)
        se = found[0].se
        if self.n_bootstrap:
            fitted = replace(fits[0], alpha=fits[0].alpha + found[0].alpha_step)
            se = bootstrap_errors(table, columns, windows, fitted, self.n_bootstrap)

        labels: dict[str, Any] = dict(
            zip(("m1", "m0"), np.tile(pairs.T, len(copulas)), strict=True)
        )
        if not isinstance(self.copula, Copula):
            labels = {"copula": np.repeat([str(c) for c in copulas], len(pairs))} | labels
        spread = float(np.sqrt(np.prod(built_in.sds**2 + bandwidth**2)))
        diagnostics = diagnose(arms, found[0], pairs, spread)
        supported = np.array(diagnostics["reason"]) == ""
        units = np.where(supported, outcome_unit, np.nan)
        results = intervals(found[0].effect.ravel() * units, se.ravel() * units, self.level)
        self.effects_ = pd.DataFrame(labels | results)
        self.diagnostics_ = pd.DataFrame(labels | diagnostics)
        counts = dict(zip(("control", "treated"), sums["shares"].astype(int), strict=True))
        self.overlap_ = pd.DataFrame({"propensity": (np.arange(100) + 0.5) / 100} | counts)
        self.bandwidth_ = float(bandwidth * unit)
        self.estimand_ = "pointwise" if self.bandwidth == "pointwise" else "localized"
        self._concerns = concerns(labels | diagnostics, int(sums["extreme"][0]), arms.count)
        self._compare_with_smaller_sample(found, supported)

    def _compare_with_smaller_sample(self, found: list[Estimates], supported: Array) -> None:
        self.nuisance_shift_: float | None = None
        if len(found) > 1 and supported.any():
            moved = np.abs(found[1].effect - found[0].effect).ravel()[supported]
            self.nuisance_shift_ = float((moved / found[0].se.ravel()[supported]).max())
            if self.nuisance_shift_ > 1:
                message = (
                    f"Estimates move by up to {self.nuisance_shift_:.1f} standard errors when the "
                    "learners get a quarter of the sample. Raise sample_size, or improve them."
                )
                self._concerns.append((message, BiasWarning))

    def _scaled_bandwidth(self, arms: Arms, fitted: Nuisances, unit: float) -> float:
        if self.bandwidth == "pointwise":
            variance = np.average(fitted.sds**2, weights=[group.count for group in arms.groups])
            return float(np.sqrt(variance) * arms.count**-0.3)
        return 0.25 if self.bandwidth == "localized" else float(self.bandwidth) / float(unit)

    def _require_memory(self, width: int, cases: int, arms: Arms) -> None:
        plan = current_plan()
        sums = (5 * width + 4) ** 2 + cases * 20 * (width + 2)
        sums += self.n_bootstrap * (3 * (width + 2) ** 2 + 2 * cases)
        sample = 3 * (width + 2) * sum(len(group.sample) for group in arms.groups)
        plan.require(
            8 * max(copies_of_sums(arms.count) * sums, sample),
            f"A fit with {width - 1} covariate columns, {cases} strata and this sample_size",
        )

    def _checked_parameters(self) -> list[Copula]:
        copulas = list(self.copula) if isinstance(self.copula, Sequence) else [self.copula]
        if not copulas or not all(isinstance(copula, Copula) for copula in copulas):
            raise InputError(
                f"copula is {self.copula!r}; give one such as GaussianCopula(0.5), or a list."
            )
        width: Any = self.bandwidth
        if not (isinstance(width, Real) and 0 < float(width) < np.inf) and width not in (
            "localized",
            "pointwise",
        ):
            raise InputError(
                f"bandwidth is {width!r}; give a positive number, 'localized' or 'pointwise'."
            )
        require_choice("nuisances", self.nuisances, ("by_arm", "pooled"))
        require_count("n_bootstrap", self.n_bootstrap, 2 if self.n_bootstrap else 0)
        require_count("n_folds", self.n_folds, 2)
        require_count("sample_size", self.sample_size, 1)
        normal_quantile(self.level)
        given = self.propensity_model
        known = isinstance(given, str) or (isinstance(given, float) and 0 < given < 1)
        if not (given is None or known or is_learner(given)):
            raise InputError(
                f"propensity_model is {given!r}; give a scikit-learn estimator, a column's name "
                "or a probability strictly between 0 and 1."
            )
        if not (self.outcome_model is None or is_learner(self.outcome_model)):
            raise InputError(
                f"outcome_model is {self.outcome_model!r}; give a scikit-learn estimator. A column "
                "cannot serve, as the outcome is predicted at other values of the intermediate."
            )
        return copulas


def _sum_until_settled(
    table: Table, columns: Columns, arms: Arms, windows: list[Windows], fits: list[Nuisances]
) -> tuple[Sums, list[Estimates]]:
    """The last pass, repeated only if the sample's propensity was too far off to correct."""
    for _ in range(_MOST_NEWTON_PASSES):
        sums = table.fold_rows(
            "effects",
            partial(_all_sums, columns, windows, fits),
            columns.names,
            row_bytes=columns.row_bytes,
        )
        found = [estimate(*pair, arms.grams) for pair in zip(sums, fits, strict=True)]
        step = found[0].alpha_step
        largest = np.abs(step * arms.reach).max()  # the change in one row's logit
        if largest < 0.5:
            return sums[0], found
        fits[:] = [replace(fit, alpha=fit.alpha + step / max(1, largest / 4)) for fit in fits]
    raise arms.layout.separation(step)


def _all_sums(
    columns: Columns, windows: list[Windows], fits: list[Nuisances], block: Any, start: int
) -> tuple[Sums, ...]:
    return tuple(block_sums(columns, windows, fit, block, start) for fit in fits)


def _checked_strata(strata: ArrayLike | None) -> Array | None:
    if strata is None:
        return None
    if isinstance(strata, pd.DataFrame) and {"m1", "m0"} <= set(strata.columns):
        strata = strata[["m1", "m0"]]
    try:
        pairs = np.array(strata, float, ndmin=2)
    except (TypeError, ValueError):
        pairs = np.empty(0)
    if pairs.shape[1:] != (2,) or not pairs.size or not np.isfinite(pairs).all():
        raise InputError(f"strata must be pairs (m1, m0) of finite numbers, not {strata!r}.")
    return pairs


def _default_strata(arms: Arms, intermediate: str) -> Array:
    ends = [np.quantile(group.sample[intermediate], [0.1, 0.9]) for group in arms.groups]
    low, high = np.average(ends, axis=0, weights=[group.count for group in arms.groups])
    values = np.linspace(low, high, 9)
    return np.array([(m1, m0) for m1 in values for m0 in values])
