"""Localized principal causal effects (thesis, chapter 3)."""

from collections.abc import Sequence
from typing import Any, Self

import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import InputError, Record

from ..base import CausalEstimator
from ..data.learners import is_learner
from ..data.rows import Level, Names, as_names
from ..data.study import Study
from ..summaries import Summary
from . import joint, plots, saving
from .copulas import Copula
from .fit import PrincipalEffects, fit_effects
from .settings import PCESettings
from .setup import Arms


class LocalPCE(CausalEstimator):
    """The effect of a binary treatment among units whose intermediate would be near (m1, m0).

    m1 and m0 are the values that a continuous intermediate would take with and without the
    treatment. The estimate is consistent if the copula and the model of the intermediate are
    right, and either the propensity or the outcome model is. It also assumes no unmeasured
    confounding, overlap, and principal ignorability.

    `fit` takes two passes, and a third to fit flexible models to a table larger than the sample.
    The bootstrap of linear models takes two more. It holds the sample, and sums whose size does
    not depend on the number of rows.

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
    nuisances : "flexible", "by_arm" or "pooled"
        "flexible" adds what the sample shows a need for: curves, rules and indices of the
        covariates, a transform of the intermediate and of its noise, and a spread that varies.
        The others are linear and normal: fitted by arm, or with shared slopes as in the thesis.
    propensity_model : scikit-learn estimator, str or float, optional
        A learner, a column of known or out-of-fold probabilities, or one known probability. The
        default is a logistic regression.
    outcome_model : scikit-learn estimator, optional
        Fitted in each arm on the covariates and then the intermediate, in place of least squares.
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
        For the same rows: the window's real centre, each arm's effective rows and balance, the
        ``reason`` for a missing estimate, and the check that an estimate ``failed``.
    models_ : DataFrame
        For each arm: the intermediate's transform and noise, and the terms added to linear models.
    overlap_ : DataFrame
        Rows of each arm in 100 bins of the propensity.
    estimand_ : "localized" or "pointwise"
    bandwidth_ : float
    nuisance_shift_ : float or None
        With learners fitted on a sample: how many standard errors the estimates move, at most,
        when they get a quarter of it.
    n_rows_, n_rows_dropped_, n_passes_ : int
    """

    _FORMAT = saving.FORMAT

    def __init__(
        self,
        copula: Copula | Sequence[Copula],
        bandwidth: float | str = "localized",
        *,
        nuisances: str = "flexible",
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
        continuous: Names = (),
        cluster: str | None = None,
        weights: str | None = None,
    ) -> Self:
        """Estimate the effect in each stratum.

        Parameters
        ----------
        table
            A pandas or Dask frame, Parquet or CSV files, Zarr, or a table from `read_table`.
        outcome, treatment, intermediate, covariates
            Column names. Text columns are categories. Up to two covariates may have more than 500
            levels; the means of their levels then stand for them.
        strata : array_like of shape (count, 2), optional
            Pairs (m1, m0), treated value first, in the intermediate's units. The default is a
            9 x 9 grid from its 10th to its 90th percentile.
        categorical
            Numeric covariates that are codes of categories.
        treated
            The treated arm's value, if the treatment is not coded 0 and 1.
        continuous
            Columns of integers that are amounts, although they look like ids.
        cluster
            A column whose values name groups of rows that may depend on each other.
        weights
            A column of sampling weights, such as a survey's.
        """
        outcome, treatment, intermediate = as_names([outcome, treatment, intermediate])
        settings = PCESettings.of(self)
        pairs = None if strata is None else joint.checked_strata(strata)
        given = [self.propensity_model] if isinstance(self.propensity_model, str) else []
        roles = {"outcome": [outcome], "treatment": [treatment], "intermediate": [intermediate]}
        roles |= {"covariates": as_names(covariates), "propensity_model": given}
        if not roles["covariates"] and is_learner(self.propensity_model):
            raise InputError("A learner for the propensity needs covariates.")
        with self._reading(table) as table:
            numeric = ("outcome", "intermediate", "propensity_model")
            study = Study.of(
                table,
                roles,
                settings,
                numeric=numeric,
                categorical=categorical,
                continuous=continuous,
                cluster=cluster,
                weights=weights,
                asked=(pairs, treated),
            )
            arms = Arms.of(study, settings, roles, treated)
            pairs = arms.default_strata() if pairs is None else pairs
            fit, concerns = fit_effects(study, arms, pairs)
        return self._holding(fit)._conclude(table, arms.count, concerns)

    def _holding(self, fit: PrincipalEffects) -> Self:
        self._fit, self.models_, self.nuisance_shift_ = fit, fit.models, fit.nuisance_shift
        self.effects_, self.diagnostics_, self.overlap_ = fit.effects, fit.diagnostics, fit.overlap
        self.estimand_, self.bandwidth_ = fit.estimand, fit.bandwidth
        self.outcome_, self.treatment_ = fit.outcome, fit.treatment
        self.intermediate_ = fit.intermediate
        return self

    def effect(
        self, strata: ArrayLike | None = None, *, level: float | None = None, uniform: bool = False
    ) -> pd.DataFrame:
        """The rows of `effects_` for some of the fitted `strata`, by default all.

        With `uniform`, each copula's intervals cover together, and not each alone. `level` is by
        default the fit's.
        """
        return joint.effects_at(self._fitted(), strata, self._level(level), uniform)

    def contrast(
        self, first: ArrayLike, second: ArrayLike, *, level: float | None = None
    ) -> pd.DataFrame:
        """The effect in the fitted stratum `first`, a pair (m1, m0), less that in `second`.

        Either may be a list of strata. The standard error counts the estimates' correlation.

        Returns
        -------
        DataFrame
            ``m1, m0, less_m1, less_m0, estimate, se, lower, upper, p_value``, for each copula.
        """
        return joint.contrasts(self._fitted(), first, second, self._level(level))

    def summary(self) -> Summary:
        """The estimates, what they estimate, and every warning of the fit.

        It prints as text, is a table in a notebook, and has ``to_frame()``.
        """
        fit = self._fitted()
        target = {
            "localized": "the average effect over a window around each stratum, not at the point",
            "pointwise": "the effect at each point (m1, m0); the bandwidth shrinks with the rows",
        }[self.estimand_]
        count = fit.n_bootstrap
        errors = f"{count} bootstrap replicates" if count else "analytic"
        rows = self.diagnostics_[["effective_rows_1", "effective_rows_0"]].round().astype(int)
        shown = self.effects_.join(rows)
        if (self.diagnostics_.reason != "").any():
            shown = shown.join(self.diagnostics_.reason)
        if (self.diagnostics_.failed != "").any():
            shown = shown.join(self.diagnostics_.failed)
        title = (
            f"{self.estimand_.capitalize()} principal causal effects of {self.treatment_} on "
            f"{self.outcome_}, by {self.intermediate_} if treated (m1) and if not (m0)"
        )
        facts = {
            "Estimand": target,
            "Bandwidth": f"{self.bandwidth_:.4g}",
            "Copula (assumed)": ", ".join(map(str, fit.copulas)),
            "Rows used": f"{self._rows_used()}, of which {self.overlap_.treated.sum():,} treated",
            "Intervals": f"{100 * fit.level:g}%, {errors}",
        }
        facts |= self._clusters(fit.degrees_of_freedom, fit.cluster)
        return Summary.of(title, facts, {"Models": self.models_, "Effects": shown}, self._warnings)

    def plot_surface(self, copula: Copula | None = None, ax: Any = None) -> Any:
        """Map the estimates over (m0, m1), for one copula (the first by default)."""
        return plots.surface(self._fitted(), copula, ax)

    def plot_dissociative(self, ax: Any = None, *, uniform: bool = False) -> Any:
        """Plot the strata with m1 = m0, with intervals. A good surrogate has no effect there."""
        return plots.dissociative(self._fitted(), uniform, ax)

    def plot_associative(
        self, m0: float | None = None, ax: Any = None, *, uniform: bool = False
    ) -> Any:
        """Plot the strata that share `m0` (by default the commonest) along m1, with intervals."""
        return plots.associative(self._fitted(), m0, uniform, ax)

    def plot_overlap(self, ax: Any = None) -> Any:
        """Plot the distribution of the propensity in each arm."""
        return plots.overlap(self._fitted(), ax)

    def _as_record(self) -> Record:
        fit = self._fitted()
        copula = fit.copulas if "copula" in fit.effects else fit.copulas[0]
        state = {
            "parameters": self._plain_parameters() | {"copula": copula},
            "fit": saving.packed(fit),
            "warnings": self._warnings,
            "counts": [self.n_rows_, self.n_rows_dropped_, self.n_passes_],
        }
        return Record(state=state)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        state = record.state
        model = cls(**state["parameters"])._holding(saving.unpacked(state["fit"]))
        model.n_rows_, model.n_rows_dropped_, model.n_passes_ = state["counts"]
        model._warnings = state["warnings"]
        return model

    def _rows_left_out(self) -> dict[str, int]:
        used = int(self.overlap_[["control", "treated"]].to_numpy().sum())
        return super()._rows_left_out() | {"in a level with one arm": self.n_rows_ - used}

    def _level(self, level: float | None) -> float:
        level = self._fitted().level if level is None else level
        engine.require_level(level)
        return level

    def _fitted(self) -> PrincipalEffects:
        check_is_fitted(self)
        return self._fit
