"""The R-learner for a continuous treatment (thesis, chapter 4)."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from streamsvd.engine import Record

from ..data.rows import Level, Names, as_names, describe_group, show
from ..data.study import Study
from ..data.survey import survey
from ..reporting import once_for_each_cause
from ..summaries import Summary
from . import saving, typical
from .answers import EffectAnswers
from .fit import fit_strata
from .settings import RLearnerSettings, Roles
from .surface import Effects

_MOST_STRATA = 50


class RLearner(EffectAnswers):
    """The effect of dose t against a reference dose, as a function of covariates x.

    It assumes that the modifiers and confounders hold every common cause of the treatment and the
    outcome, and that each dose asked about can occur at each x.

    `fit` takes four passes, or three if no nuisance is the built-in regression. Weights may add one
    and clusters two. Fixed effects work on a sorted copy in scratch. It holds the sample, and sums
    whose size depends on the bases and not on the number of rows.

    Parameters
    ----------
    reference : float or str
        The dose, or level, with which every other is compared.
    method : "limit" or "thesis"
        "limit" is the R-loss with no penalty and a sandwich variance. "thesis" is Algorithm 5 with
        its Tikhonov penalty, 4 to 6 splines an axis chosen by GCV, and Algorithm 6's variance.
    sieve : "auto", "tensor", "additive" or "pairwise"
        How modifiers combine. "auto" is a tensor product for up to two, and additive beyond.
    n_intervals : int or (int, int), optional
        Spline intervals for the modifiers and the dose. By default GCV chooses them.
    knots : "auto", "uniform" or dict
        "auto" spaces knots equally but discounts thin tails. A dict fixes those of some columns.
    undersmooth : bool
        Whether intervals come from a finer basis than the chosen one, as their coverage needs.
    rho : float, optional
        The penalty. By default there is none for "limit", and GCV chooses it for "thesis".
    outcome_model, treatment_model : scikit-learn estimator or column name(s), optional
        Models of E[Y | x] and of the mean of each function of the dose, or columns of their
        out-of-fold predictions. The default is a spline regression on all the rows.
    treatment_law : distribution, callable, "beta" or "normal", optional
        In place of `treatment_model`: a frozen ``scipy.stats`` distribution, a function from a
        DataFrame of rows to one, or a family to fit with a linear index.
    nuisance_intervals : int, optional
        Spline intervals for each covariate in the built-in regression; by default about
        ``rows**0.2``.
    nuisance_interactions : bool
        Whether that regression adds the products of two or three covariates that the sample shows.
    nuisance_features : bool
        Whether it also learns rules (thresholds on one or more covariates) and indices (weighted
        sums of them) from the sample. It does not without interactions, or for "thesis".
    average : "population" or "weighted"
        Where there is no modifier: whether the curve is the average over the population, or
        weights each unit by how much its dose varies. "thesis" always weights.
    stratify : bool
        Whether each level of a categorical modifier is fitted apart, or gets an indicator.
    n_folds : int, optional
        Cross-fitting folds. By default there are 5, but below 20,000 rows the built-in regression
        is one fit to all rows, which no seed affects.
    sample_size : int
        About how many rows set the knots, choose the regression's terms and train any learners.
    missing : "raise" or "drop"
        Whether a row with a gap in a column in use is an error or is left out.
    random_state : int, Generator or None
        Seeds the sample and the folds.

    Attributes
    ----------
    tuning_ : DataFrame
        For each stratum: its rows, those set aside as isolated extremes, the bases, the penalty,
        the columns learned, the terms for an effect that varies with the predicted dose, and
        ``nuisance_shift``, the standard errors by which poorer nuisances move the effect.
    n_rows_, n_rows_dropped_, n_passes_ : int
        Complete rows, rows with missing values or a weight of 0, and passes over the table.
    """

    _FORMAT = saving.FORMAT

    def __init__(
        self,
        reference: Level,
        *,
        method: str = "limit",
        sieve: str = "auto",
        n_intervals: int | tuple[int, int] | None = None,
        knots: str | Mapping[str, Sequence[float]] = "auto",
        undersmooth: bool = True,
        rho: float | None = None,
        outcome_model: Any = None,
        treatment_model: Any = None,
        treatment_law: Any = None,
        nuisance_intervals: int | None = None,
        nuisance_interactions: bool = True,
        nuisance_features: bool = True,
        average: str = "population",
        stratify: bool = True,
        n_folds: int | None = None,
        sample_size: int = 200_000,
        missing: str = "raise",
        random_state: Any = 0,
    ) -> None:
        self.reference = reference
        self.method = method
        self.sieve = sieve
        self.n_intervals = n_intervals
        self.knots = knots
        self.undersmooth = undersmooth
        self.rho = rho
        self.outcome_model = outcome_model
        self.treatment_model = treatment_model
        self.treatment_law = treatment_law
        self.nuisance_intervals = nuisance_intervals
        self.nuisance_interactions = nuisance_interactions
        self.nuisance_features = nuisance_features
        self.average = average
        self.stratify = stratify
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
        modifiers: Names = (),
        confounders: Names = (),
        categorical: Names = (),
        fold: str | None = None,
        continuous: Names = (),
        cluster: str | None = None,
        weights: str | None = None,
    ) -> Self:
        """Estimate the effect surface.

        Parameters
        ----------
        table
            A pandas or Dask frame, Parquet or CSV files, Zarr, or a table from `read_table`.
        outcome, treatment
            Column names. The treatment may be continuous, binary or categorical.
        modifiers
            Columns that the effect may vary with; none gives a plain dose-response curve.
        confounders
            Further columns to adjust for. Modifiers are always adjusted for. One or two categorical
            ones may have any number of levels, and are absorbed as fixed effects.
        categorical
            Numeric columns that are codes of categories. Text columns always are categories.
        fold
            A column that assigns the cross-fitting folds, in place of random ones.
        continuous
            Columns of integers that are amounts, although they look like ids.
        cluster
            A column whose values name groups of rows that may depend on each other.
        weights
            A column of sampling weights, such as a survey's.
        """
        settings = RLearnerSettings.of(self)
        outcome, treatment = as_names([outcome, treatment])
        given = {"outcome": [outcome], "treatment": [treatment], "modifiers": as_names(modifiers)}
        given["confounders"] = [n for n in as_names(confounders) if n not in given["modifiers"]]
        given |= {"fold": as_names(fold)} | settings.precomputed
        numeric, coded = ("outcome", *settings.precomputed), as_names(categorical) + given["fold"]
        with self._reading(table) as table:
            study = Study.of(
                table,
                given,
                settings,
                numeric=numeric,
                categorical=coded,
                continuous=continuous,
                cluster=cluster,
                weights=weights,
            )
            roles = Roles.of(given, study, settings)
            advice = "Pass stratify=False to fit them together."
            groups = survey(study, roles.strata, _MOST_STRATA, advice, absorbable=roles.confounders)
            n_rows = sum(group.count for group in groups.values())
            fits = fit_strata(study, settings, roles, groups)
        kinds = {name: table.kinds[name] for name in (treatment, *roles.strata, *roles.modifiers)}
        surfaces = {key: fit.surface for key, fit in fits.items()}
        self._effects = Effects(
            outcome,
            treatment,
            roles.modifiers,
            roles.strata,
            kinds,
            surfaces,
            study.sampling.cluster or next(iter(fits.values())).cluster,
            study.sampling.weights,
        )
        names = [{"stratum": describe_group(roles.strata, key)} if key else {} for key in fits]
        self.tuning_ = pd.DataFrame(
            [n | f.facts for n, f in zip(names, fits.values(), strict=True)]
        )
        concerns = {describe_group(roles.strata, key): fit.concerns for key, fit in fits.items()}
        return self._conclude(table, n_rows, once_for_each_cause(concerns))

    def _rows_left_out(self) -> dict[str, int]:
        extreme = int(self.tuning_.extreme_rows.sum())
        singletons = int(np.sum(self.tuning_.get("singletons", 0)))
        own = {"left out as isolated extremes": extreme, "alone in their fixed effect": singletons}
        return super()._rows_left_out() | own

    def summary(self, level: float = 0.95) -> Summary:
        """The data, the bases, effects at typical values and the fit's warnings.

        It prints as text, is a table in a notebook, and has ``to_frame()``.
        """
        effects = self._fitted(level)
        method = "R-learner, as in the thesis" if self.method == "thesis" else "R-learner"
        title = (
            f"Effect of {effects.treatment} on {effects.outcome}, against "
            f"{effects.treatment} = {show(self.reference)} ({method})"
        )
        facts = {"Modifiers": ", ".join(effects.columns) or "none", "Rows used": self._rows_used()}
        facts |= self._clusters(effects.degrees_of_freedom, effects.cluster)
        caption = f"Effects at typical values, with pointwise {100 * level:g}% intervals"
        tuning = self.tuning_.loc[:, self.tuning_.any()]
        tables = {
            "Tuning (spline intervals are for modifiers x dose, with - for none)": tuning,
            caption: typical.typical_estimates(effects, None, "effect", level),
        }
        return Summary.of(title, facts, tables, self._warnings)

    def _as_record(self) -> Record:
        check_is_fitted(self)
        state = {key: getattr(self, name) for key, name in saving.ATTRIBUTES.items()}
        state |= {"parameters": self._plain_parameters(), "tuning": self.tuning_.to_dict("list")}
        return Record(state=state)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        state = record.state
        model = cls(**state["parameters"])
        for key, name in saving.ATTRIBUTES.items():
            setattr(model, name, state[key])
        model.tuning_ = pd.DataFrame(state["tuning"])
        return model
