"""The R-learner's nuisances within one stratum, and the residuals that they leave."""

from dataclasses import dataclass, replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, InputError

from ..data.features import features_of
from ..data.learners import Predictor, cross_fit, is_learner
from ..data.rows import Batch
from ..splines.bases import Axis, EffectBasis, Sieve
from ..splines.regression import (
    CHECKED_FROM,
    Choice,
    FoldSums,
    choose_sieves,
    left_out,
    most_searched_rows,
)
from ..splines.sparse_rows import SparseRows
from .gains import PredictedGains, learn_gains
from .ladder import Ladder
from .laws import law_predictor
from .sample import StratumSample, no_variation, require_rows
from .settings import RLearnerSettings

_SLIGHT_DOUBT = 0.15  # standard errors of bias


@dataclass(frozen=True)
class DoseModels:
    """m(x) and E[psi(T) | x], without psi's first function, which follows by subtraction.

    What `outcome_model` or `treatment_model` does not supply comes from the built-in regression,
    whose `coefficients` have shape (folds, size, dose.size): the outcome less `centre`, then psi.
    With an `inverse` Gram matrix they are one fit to all rows, as in least squares. That would
    absorb some of the effect if a `treatment_model` gave g, so each row is then left out of its m.
    `coarsening` maps a `treatment_model`'s predictions to the basis of `dose`.
    """

    outcome: str
    centre: float
    dose: Axis
    outcome_model: Predictor | None = None
    treatment_model: Predictor | None = None
    coefficients: Array | None = None
    coarsening: Array | None = None
    inverse: Array | None = None

    def targets(self, rows: Batch) -> SparseRows:
        """What the built-in regression predicts; the outcome takes the first function's place."""
        basis = self.dose(rows)
        index = np.vstack([np.zeros(len(rows), np.uint32), basis.index])
        value = np.vstack([rows[self.outcome] - self.centre, basis.value * (basis.index > 0)])
        return SparseRows(index, value, basis.size)

    def residuals(self, rows: Batch, folds: Array, design: SparseRows | None) -> Array:
        """Y - m, then psi - g: shape (rows, dose.size). `design` is the regression's."""
        wild, scales = np.empty(0, np.intp), np.empty(0)
        if design is None or self.coefficients is None:
            out = np.empty((len(rows), self.dose.size))
        elif self.inverse is None:
            out = design.times(-self.coefficients, folds)
            if self.treatment_model is None:
                wild, scales = _wild_rows(out)
        elif self.treatment_model is None:
            out = design.times(-self.coefficients)
        else:
            scale = left_out(design, self.inverse, rows)[:, None]
            out = design.times(-self.coefficients) * scale
            out += self.targets(rows).dense() * (scale - 1)
        if self.outcome_model is not None:
            out[:, 0] = self.centre - self.outcome_model(rows, folds)[:, 0]
        if self.treatment_model is not None:
            means = self.treatment_model(rows, folds)
            out[:, 1:] = -(means if self.coarsening is None else means @ self.coarsening)
        self.targets(rows).add_to(out)
        out[wild] *= scales[:, None]
        return out

    def with_means(
        self, rows: Batch, folds: Array, design: SparseRows | None
    ) -> tuple[Array, Array]:
        """The `residuals`, and g: shape (rows, dose.size - 1)."""
        residuals = self.residuals(rows, folds, design)
        return residuals, self.dose(rows).dense()[:, 1:] - residuals[:, 1:]

    def error_scales(self, rows: Batch, design: SparseRows | None) -> Array | float:
        """What gives each row's error back the variance that a fit to all rows took from it."""
        if design is None or self.inverse is None or self.treatment_model is not None:
            return 1.0
        return np.asarray(np.sqrt(left_out(design, self.inverse, rows)))

    def onto(self, dose: Axis) -> Array:
        """The matrix that turns `residuals` into those for a coarser basis of the dose."""
        matrix = self.dose.refinement(dose)
        matrix[0], matrix[:, 0], matrix[0, 0] = 0, 0, 1
        return matrix

    def on(self, dose: Axis) -> "DoseModels":
        """The same nuisances for a coarser basis of the dose."""
        matrix = self.onto(dose)
        coefficients = None if self.coefficients is None else self.coefficients @ matrix
        return replace(self, dose=dose, coefficients=coefficients, coarsening=matrix[1:, 1:])


def _wild_rows(negated: Array) -> tuple[Array, Array]:
    """From -m and -g: the rows whose g is far outside [0, 1], and what to scale their residuals by.

    The other folds know nothing of a row that is alone in a long tail, and its residuals could
    outweigh all the rest. The scale depends on the covariates alone, so it brings no bias.
    """
    distances = _distances_from_half(negated)
    wild = np.flatnonzero(distances > 1)
    return wild, distances[wild] ** -2


@engine.kernel
def _distances_from_half(negated: Array) -> Array:
    distances = np.empty(len(negated))
    for row in range(len(negated)):
        farthest = 0.0
        for column in range(1, negated.shape[1]):
            farthest = max(farthest, abs(negated[row, column] + 0.5))
        distances[row] = farthest
    return distances


@dataclass(frozen=True)
class Adjustment:
    """A stratum's `nuisances`, and the poorer ones that `check` them.

    `choice` has the built-in regression's bases, if that is needed. `full_outcome` is the thesis's
    regression of Y on (X, T), which pass 2 fits if there is a `full_sieve`. If `pooled`, the
    built-in regression is one fit to all rows, and not one for each fold. Any `gains` are taken out
    of the outcome before all of these see it.
    """

    nuisances: DoseModels
    check: DoseModels | None
    choice: Choice | None
    full_sieve: Sieve | None = None
    full_outcome: Predictor | None = None
    pooled: bool = False
    gains: PredictedGains | None = None

    @property
    def sieves(self) -> list[Sieve]:
        """The bases of the regressions that pass 2 fits: `choice`'s, and then `full_sieve`."""
        return [sieve for sieve in (self.choice and self.choice.sieve, self.full_sieve) if sieve]

    def fitted(self, sums: tuple[FoldSums, ...]) -> "Adjustment":
        """With the coefficients that the sums of each of the `sieves` give."""
        assert self.choice is not None
        sieve, smaller, full = self.choice.sieve, self.choice.smaller, self.full_sieve
        if self.pooled:
            coefficients, inverse = sums[0].pooled(sieve)
            nuisances = replace(self.nuisances, coefficients=coefficients, inverse=inverse)
        else:
            nuisances = replace(self.nuisances, coefficients=sums[0].coefficients(sieve))
        check = self.check and replace(
            self.check, coefficients=sums[0].coefficients(sieve, smaller)
        )
        if full is None:
            return replace(self, nuisances=nuisances, check=check)
        coefficients = sums[1].coefficients(full)

        def full_outcome(rows: Batch, folds: Array) -> Array:
            return nuisances.centre + full(rows).times(coefficients, folds)

        return replace(self, nuisances=nuisances, check=check, full_outcome=full_outcome)

    def on(self, dose: Axis) -> "Adjustment":
        return replace(
            self, nuisances=self.nuisances.on(dose), check=self.check and self.check.on(dose)
        )


def plan_adjustment(
    settings: RLearnerSettings, sample: StratumSample, outcome: str, ladder: Ladder
) -> Adjustment:
    """Fit any learners and laws to the sample, and choose the built-in regressions' bases."""
    rows, group, as_thesis = sample.rows, sample.group, settings.method == "thesis"
    bare = DoseModels(outcome, float(np.median(rows[outcome])), ladder.fine.dose)
    nuisances, choice, check = _with_models(settings, sample, rows, bare), None, None
    thesis_regression = as_thesis and not is_learner(settings.outcome_model)
    if thesis_regression or not (nuisances.outcome_model and nuisances.treatment_model):
        choice = _chosen_from_sample(settings, sample, nuisances)
        if choice.determines_dose and not nuisances.treatment_model:
            raise no_variation(sample.dose.name, sample.label)
        check = nuisances if choice.smaller else None
    if settings.learns and len(group.sample) < group.count:
        quarter = rows.thinned(sample.folds.seed, len(rows) // 4)
        check = _with_models(settings, sample, quarter, bare)
    # Which rows share a fold matters in a small table, so it has none.
    pooled = settings.chooses_folds and sample.folds.column is None and group.count < CHECKED_FROM
    pooled = pooled and rows.clusters is None
    adjustment = Adjustment(nuisances, check, choice, pooled=pooled)
    if choice and thesis_regression:
        richest = ladder.bases[max(ladder.bases)]
        products = [(*term, replace(richest.dose, atoms=())) for term in richest.modifiers.terms]
        return replace(adjustment, full_sieve=Sieve((*choice.sieve.terms, *products)))
    if as_thesis:
        features = features_of([*sample.covariates, sample.dose.name], group.levels)
        targets = rows[outcome][:, None]
        learned = cross_fit(settings.outcome_model, features, targets, rows, sample.folds)
        return replace(adjustment, full_outcome=learned)
    return adjustment


def with_gains(
    settings: RLearnerSettings, sample: StratumSample, rows: Batch, adjustment: Adjustment
) -> Adjustment:
    """Where gains show in `rows`, the regression is chosen again, for the outcome without them."""
    nuisances, choice = adjustment.nuisances, adjustment.choice
    if choice is None or (gains := learn_gains(sample, rows, nuisances.outcome, choice)) is None:
        return adjustment
    without = replace(sample, rows=gains.taken_out(sample.rows))
    choice = _chosen_from_sample(settings, without, nuisances)
    return replace(
        adjustment, choice=choice, check=nuisances if choice.smaller else None, gains=gains
    )


def _chosen_from_sample(
    settings: RLearnerSettings, sample: StratumSample, nuisances: DoseModels
) -> Choice:
    """A search that ends in doubt is made again on more rows, which place a sharp step better.

    The data alone decide that, so that no estimate depends on the memory that is free.
    """

    def chosen(n_rows: int, searches_all: bool) -> Choice:
        screened = sample.rows.thinned(sample.folds.seed, n_rows)
        targets = screening_targets(sample, screened, nuisances)
        count = sample.group.count
        return choose_regression(settings, sample, screened, targets, count, searches_all)

    choice = chosen(usual := screened_rows(sample.group.count), False)
    most = min(len(sample.rows), most_searched_rows(choice.sieve.entries))
    if choice.doubt <= _SLIGHT_DOUBT or most <= usual:
        return choice
    return chosen(most, True)


def screened_rows(count: int) -> int:
    """How many of `count` rows choose the built-in regression's terms."""
    return max(20_000, int(50 * count**0.5))


def screening_targets(sample: StratumSample, rows: Batch, nuisances: DoseModels) -> Array:
    """The outcome, and a few functions of the dose, of which the first is a line for a number:
    shape (count, rows).
    """
    axis = sample.dose.effect_axis([1])
    functions = axis(rows).dense()[:, 1:]
    shape = functions[:, :4].T.copy()
    if axis.degree == 1:
        shape[0] = axis.places(rows[axis.name]) / (axis.size - 1)
    elif axis.degree:  # an atom may be a code, so it has no place on the line
        line = EffectBasis(Sieve(((),)), replace(axis, atoms=())).line
        shape[0] = functions[:, : len(line)] @ line
    return np.vstack([rows[nuisances.outcome] - nuisances.centre, shape])


def choose_regression(
    settings: RLearnerSettings,
    sample: StratumSample,
    screened: Batch,
    targets: Array,
    count: int,
    searches_all: bool = False,
) -> Choice:
    """For `count` rows, from those `screened` and their `screening_targets`."""
    choice = choose_sieves(
        [variable.free() for variable in sample.covariates.values() if variable.varies],
        screened,
        targets,
        count,
        intervals=settings.nuisance_intervals,
        with_interactions=settings.nuisance_interactions,
        with_features=settings.learns_features,
        searches_all=searches_all,
    )
    require_rows(sample.label, count, 2 * choice.sieve.size)
    return choice


def _with_models(
    settings: RLearnerSettings, sample: StratumSample, rows: Batch, nuisances: DoseModels
) -> DoseModels:
    """With what stands in for the built-in regression: columns, or models fitted to `rows`."""
    dose, named, folds = nuisances.dose, settings.precomputed, sample.folds
    features = features_of(sample.covariates, sample.group.levels)
    if settings.learns or isinstance(settings.treatment_law, str):
        engine.current_plan().require_locally(
            32 * len(rows) * (len(features) + dose.size),
            f"Fitting models to {len(rows):,} rows (`sample_size`) of {len(features)} features",
        )
    outcome = treatment = None
    if "outcome_model" in named:
        outcome = _precomputed(named["outcome_model"])
    elif settings.outcome_model is not None:
        targets: Array = rows[nuisances.outcome][:, None]
        outcome = cross_fit(settings.outcome_model, features, targets, rows, folds)
    if "treatment_model" in named:
        treatment = _precomputed(_treatment_columns(settings, named["treatment_model"], dose))
    elif settings.treatment_model is not None:
        targets = dose(rows).dense()[:, 1:]
        treatment = cross_fit(settings.treatment_model, features, targets, rows, folds)
    elif settings.treatment_law is not None:
        treatment = law_predictor(settings.treatment_law, dose, rows, features, folds)
    return replace(nuisances, outcome_model=outcome, treatment_model=treatment)


def _precomputed(names: list[str]) -> Predictor:
    return lambda rows, folds: np.column_stack([rows[name] for name in names])


def _treatment_columns(settings: RLearnerSettings, names: list[str], dose: Axis) -> list[str]:
    if dose.degree == 2 and dose.name not in settings.fixed_knots:
        raise InputError(
            "Precomputed predictions for a continuous treatment refer to a basis. Fix it with "
            f"knots={{{dose.name!r}: [...]}}, and predict each column of dose_basis()."
        )
    if len(names) not in (dose.size, dose.size - 1):
        raise InputError(
            f"treatment_model names {len(names)} column(s), but {dose.name!r} has {dose.size} "
            "levels or basis functions. Give one for each, in order; the first may be left out."
        )
    return names[1 - dose.size :]
