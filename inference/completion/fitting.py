"""A whole fit: the survey, a fit without the held-out entries, their scores, and the final fit."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from streamsvd import engine
from streamsvd.engine import (
    ConvergenceWarning,
    Entries,
    InputError,
    Journal,
    Need,
    Operator,
    Pattern,
    Solver,
)

from ..lowrank.ceilings import MaxRank, ceiling, require_max_rank
from ..lowrank.observed import Observed, Split, collect
from ..lowrank.regressions import TermLayout
from .candidates import Contest
from .covariance import ALWAYS_AFFORDABLE
from .model import Model
from .oneshot import fit_one_shot
from .posterior import Prior
from .saving import Fitted
from .survey import Filling, Survey, survey
from .validation import MOST_HELD_OUT, Validation, validate
from .variational import FIRST_RANK, LAST_RANK, RANKS, Variational


@dataclass(frozen=True)
class CompletionSettings:
    """The parameters of `MatrixCompletion`, checked."""

    rank: Any
    method: str
    standardize: bool | Literal["auto"]
    max_rank: MaxRank
    validation_fraction: float
    sampling_rate: float | None
    tol: float
    max_iter: int
    solver: Solver | None

    def __post_init__(self) -> None:
        engine.require_choice("method", self.method, ("variational", "one-shot"))
        if self.standardize not in ("auto", True, False):
            raise InputError(
                f"standardize must be 'auto', True or False, not {self.standardize!r}."
            )
        if self.standardize is True and self.method == "one-shot":
            raise InputError("standardize goes with the variational method.")
        if self.rank != "auto":
            engine.require_count("rank, unless it is 'auto',", self.rank, 1)
        require_max_rank(self.max_rank)
        engine.require_count("max_iter", self.max_iter, 1)
        engine.require_between("validation_fraction", self.validation_fraction, 0, 0.5)
        engine.require_between("tol", self.tol, 0, 1)
        if self.sampling_rate is not None:
            engine.require_between("sampling_rate", self.sampling_rate, 1e-15, 1)
            if self.method != "one-shot":
                raise InputError("sampling_rate goes with method='one-shot'.")

    @property
    def fixed_rank(self) -> int | None:
        return None if self.rank == "auto" else int(self.rank)

    def ceiling(self, shape: tuple[int, int]) -> int:
        if self.max_rank == "auto" and shape[1] <= ALWAYS_AFFORDABLE:
            return LAST_RANK  # which its columns cut down, and which leaves it a full covariance
        return ceiling(self.max_rank, RANKS, partial(_fit_bytes, shape))

    def largest_rank(self, shape: tuple[int, int], filling: Filling | None) -> int:
        """What the fit may reach. A rank that was given, and is too high, is refused."""
        if self.fixed_rank is None:
            most = self.ceiling(shape) if self.method == "variational" else FIRST_RANK
            return min(most, filling.highest_rank if filling else min(shape))
        if filling:
            filling.require_rank(self.fixed_rank)
        elif self.fixed_rank > min(shape):
            raise InputError(
                f"A {shape[0]:,} x {shape[1]:,} matrix cannot support rank {self.fixed_rank}. "
                f"Choose at most {min(shape)}, or rank='auto'."
            )
        return self.fixed_rank

    def need(self, shape: tuple[int, int], filling: Filling | None) -> Need:
        """For the largest rank, so that the rank that is found never depends on the machine."""
        rank = self.largest_rank(shape, filling)
        memory = engine.current_plan().at_once(TermLayout(rank + 1, np.float32).solving_bytes)
        size = _fit_bytes(shape, rank)
        if self.fixed_rank or self.method == "one-shot":
            return Need(f"completion of rank {rank}", memory, size)
        advice = "Or lower `max_rank`: half the rank takes about a quarter of the room."
        return Need(f"completion of rank up to {rank}", memory, size, advice=advice)


def model_bytes(shape: tuple[int, int], rank: int) -> int:
    """Of the factors, means, covariances, noise ratios and counts of both sides."""
    return sum(shape) * (16 * (rank + 1) + 4 * TermLayout(rank + 1, np.float32).packed + 24)


def _fit_bytes(shape: tuple[int, int], rank: int) -> int:
    """A sweep holds the state that it reads and the one that it writes, beside an earlier fit."""
    return 3 * model_bytes(shape, rank)


def fit(A: Operator, settings: CompletionSettings, journal: Journal) -> Fitted:
    with engine.job("complete") as running:
        first_pass = running.passes
        if settings.fixed_rank:
            engine.require_needs([settings.need(A.shape, None)])
        facts = survey(A)
        engine.require_needs([settings.need(A.shape, facts.filling)])
        empty = A.shape[0] - facts.rows.nonempty, A.shape[1] - facts.columns.nonempty
        if any(empty):
            engine.warn(
                f"{empty[0]:,} row(s) and {empty[1]:,} column(s) have no observed entry, and are "
                "predicted like unseen ids. See `unobserved_rows_` and `unobserved_columns_`.",
            )
        share = min(settings.validation_fraction, MOST_HELD_OUT / facts.n_observed)
        report = {"n_observed": facts.n_observed, "mean": facts.mean}
        report |= {"n_iter": 0, "converged": True, "id_columns": A.report.get("id_columns", [])}
        fitting = _Fitting(A, facts, settings, journal, share, report)
        one_shot = settings.method == "one-shot"
        model, prior, validation = fitting.one_shot() if one_shot else fitting.variational()
        seen = Pattern.of(A, facts.n_observed)
        report["n_passes"] = running.passes - first_pass
    return Fitted(model, seen, prior, validation, report)


@dataclass(frozen=True)
class _Fitting:
    A: Operator
    facts: Survey
    settings: CompletionSettings
    journal: Journal
    share: float
    report: dict[str, Any]

    @property
    def training(self) -> Split:
        return Split(self.journal.seed, low=self.share)

    def variational(self) -> tuple[Model, Prior, Validation | None]:
        facts, settings, held_out = self.facts, self.settings, self._held_out()
        if facts.symmetric and settings.standardize is True:
            raise InputError("A symmetric matrix has one scale. Leave standardize at 'auto'.")
        limits = settings.ceiling(self.A.shape), settings.tol, settings.max_iter
        method = Variational(facts, settings.fixed_rank, *limits, settings.solver, self.journal)
        contest = Contest(self.A, method, held_out and self.training, held_out)
        with engine.stage("Fitting and validating"):
            trial, finish = contest.winner(settings.standardize)
        if trial.caution:
            engine.warn(trial.caution)
        if not trial.converged:
            engine.warn(
                f"The fit was still changing after {trial.sweeps} sweeps. "
                "Raise `max_iter` or `tol`.",
                ConvergenceWarning,
            )
        validation = validate(trial.model, held_out, facts.mean)[0] if held_out else None
        del trial
        with engine.stage("Fitting all the entries"):
            final = finish()
        self.report.update(n_iter=final.sweeps, converged=final.converged)
        return final.model, final.prior, validation

    def one_shot(self) -> tuple[Model, None, Validation | None]:
        settings, validation, noise = self.settings, None, None
        if self.facts.scales == "mixed" and settings.standardize == "auto":
            engine.warn(
                "The columns seem to be in different units, which the one-shot method ignores. "
                "Use the default method, or pass standardize=False if they do share a scale."
            )
        options = settings.sampling_rate, settings.solver, self.journal.seed
        model = fit_one_shot(self.A, self.facts, Split(), settings.fixed_rank, *options)
        if held_out := self._held_out():
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                trial = fit_one_shot(self.A, self.facts, self.training, model.rank, *options)
            validation, noise = validate(trial, held_out, self.facts.mean)
            if validation and validation.rmse > validation.baseline_rmse:
                engine.warn(
                    f"The one-shot estimate is worse than the mean: {validation}. It needs dense, "
                    "uniform sampling; the default method does not.",
                )
        return model.with_noise(noise), None, validation

    def _held_out(self) -> Entries | None:
        """The held-out entries, or None if too few are expected to say anything."""
        if self.share * self.facts.n_observed < 10:
            return None
        split = Split(self.journal.seed, high=self.share)
        entries = collect(Observed(self.A, split=split, symmetric=self.facts.symmetric))
        return entries if 0 < len(entries.rows) < self.facts.n_observed else None
