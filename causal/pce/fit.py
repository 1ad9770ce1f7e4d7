"""Loc.PCE after its survey: the last pass, the bootstrap, and the tables of results."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from streamsvd import engine
from streamsvd.engine import Array

from ..data.learners import is_learner
from ..data.rehearsal import end_if_rehearsing
from ..data.study import Study
from ..reporting import intervals
from .bootstrap import bootstrap_errors
from .clustered import groups_for
from .copulas import Copula
from .diagnostics import concerns, diagnose
from .flexible import FlexibleModels
from .flexible_sums import estimate_flexibly
from .level_means import level_concerns, with_level_means
from .nuisances import ArmModels
from .selection import choose_models
from .setup import Arms
from .sums import Estimates, Sums, block_sums, estimate, n_products
from .windows import StratumWindows

_MOST_NEWTON_PASSES = 8


@dataclass(frozen=True)
class PrincipalEffects:
    """A fit's results, which `LocalPCE` describes, and the columns that they are about.

    `correlations` are those of the estimates, indexed (copula, stratum, stratum), if they are few
    enough to keep. `degrees_of_freedom` are for critical values, and infinite without a `cluster`.
    """

    outcome: str
    treatment: str
    intermediate: str
    copulas: list[Copula]
    estimand: str
    level: float
    n_bootstrap: int
    effects: pd.DataFrame
    diagnostics: pd.DataFrame
    overlap: pd.DataFrame
    models: pd.DataFrame
    bandwidth: float
    nuisance_shift: float | None
    correlations: Array | None
    degrees_of_freedom: float
    cluster: str | None = None

    @property
    def n_strata(self) -> int:
        return len(self.effects) // len(self.copulas)


@engine.stage("Estimating the effects")
def fit_effects(study: Study, arms: Arms, strata: Array) -> tuple[PrincipalEffects, list[Warning]]:
    """The results, and what to warn about. `strata` are pairs (m1, m0) in the data's units."""
    settings, surveyed = arms.settings, arms
    require_room = partial(_require_room, arms, len(settings.copulas) * len(strata))
    if arms.large:
        study, arms = with_level_means(study, arms, require_room)
    else:
        require_room(study, 0)
    layout = arms.layout
    built_in = arms.built_in()
    centre, (unit, outcome_unit) = layout.standardized.centre[-2], layout.standardized.scale[-2:]
    bandwidth = _scaled_bandwidth(arms, built_in, unit)
    scaled = np.ascontiguousarray((strata[:, ::-1] - centre) / unit)
    copulas = [copula.given_means(arms.own_share) for copula in settings.copulas]
    windows = [StratumWindows(scaled, bandwidth, copula) for copula in copulas]
    flexible = choose_models(arms, built_in) if settings.nuisances == "flexible" else None
    sums, (found, *poorer) = _estimate(study, arms, windows, built_in, flexible)

    labels: dict[str, Any] = dict(zip(("m1", "m0"), np.tile(strata.T, len(windows)), strict=True))
    if not isinstance(settings.copula, Copula):
        labels = {"copula": np.repeat([str(c) for c in settings.copulas], len(strata))} | labels
    spread = float(np.sqrt(np.prod(built_in.sds**2 + bandwidth**2)))
    diagnostics = labels | diagnose(arms, found, strata, spread)
    supported = np.array(diagnostics["reason"]) == ""
    units = np.where(supported, outcome_unit, np.nan)
    results = intervals(
        found.effect.ravel() * units,
        found.se.ravel() * units,
        settings.level,
        found.degrees_of_freedom,
    )
    counts = dict(zip(("control", "treated"), sums["shares"].astype(int), strict=True))
    shift = _shift(found, poorer[0], supported) if poorer and supported.any() else None
    fit = PrincipalEffects(
        copulas=settings.copulas,
        estimand="pointwise" if settings.bandwidth == "pointwise" else "localized",
        level=settings.level,
        n_bootstrap=settings.n_bootstrap,
        outcome=layout.outcome,
        treatment=layout.treatment,
        intermediate=layout.intermediate,
        effects=pd.DataFrame(labels | results),
        diagnostics=pd.DataFrame(diagnostics),
        overlap=pd.DataFrame({"propensity": (np.arange(100) + 0.5) / 100} | counts),
        models=_described(arms, flexible),
        bandwidth=float(bandwidth * unit),
        nuisance_shift=shift,
        correlations=None if found.covariance is None else _as_correlations(found.covariance),
        degrees_of_freedom=found.degrees_of_freedom,
        cluster=study.sampling.cluster,
    )
    warnings = concerns(diagnostics, int(sums["extreme"][0]), arms.count, shift)
    return fit, [*warnings, *level_concerns(surveyed, arms, found.se.ravel() * units)]


def _estimate(
    study: Study,
    arms: Arms,
    windows: list[StratumWindows],
    linear: ArmModels,
    flexible: FlexibleModels | None,
) -> tuple[Sums, list[Estimates]]:
    """Learners that see only a sample give a second estimate too, from a quarter of it."""
    learns = is_learner(arms.settings.propensity_model) or is_learner(arms.settings.outcome_model)
    shares = [1, 0.25] if learns and arms.sampled else [1]
    fits = [arms.with_learners(linear, share) for share in shares]
    if flexible is not None:
        return estimate_flexibly(study, arms, windows, flexible, fits)
    windows = [arms.with_enough_nodes(each, linear) for each in windows]
    return _estimate_linearly(study, arms, windows, fits)


def _shift(found: Estimates, poorer: Estimates, supported: Array) -> float:
    """The most standard errors by which the `poorer` learners move an estimate."""
    moved = np.abs(poorer.effect - found.effect).ravel()[supported]
    return float((moved / found.se.ravel()[supported]).max())


def _as_correlations(covariances: Array) -> Array:
    with np.errstate(all="ignore"):  # a stratum far from the data has none
        scale = np.sqrt(covariances.diagonal(axis1=1, axis2=2))
        return np.asarray(np.clip(covariances / scale[..., None] / scale[:, None], -1, 1))


def _require_room(arms: Arms, cases: int, study: Study, further_columns: int) -> None:
    width = arms.layout.width + further_columns
    sums = (5 * width + 4) ** 2 + cases * 20 * (width + 2)
    sums += n_products(len(arms.settings.copulas), cases // len(arms.settings.copulas))
    sums += arms.settings.n_bootstrap * (3 * (width + 2) ** 2 + 2 * cases)
    if (groups := groups_for(study.clusters, cases, 5 * width + 4)) is not None:
        sums += groups.n_groups * (4 * cases + 5 * width + 4)
    sample = 3 * (width + 2) * sum(len(group.sample) for group in arms.groups)
    purpose = f"A fit with {width - 1} covariate columns, {cases} strata and this `sample_size`"
    study.require_room(purpose, summed=8 * sums, held=8 * sample)


def _scaled_bandwidth(arms: Arms, fitted: ArmModels, unit: float) -> float:
    bandwidth = arms.settings.bandwidth
    if bandwidth == "pointwise":
        return float(np.sqrt(arms.average(fitted.sds**2)) * arms.count**-0.3)
    return 0.25 if bandwidth == "localized" else float(bandwidth) / float(unit)


def _described(arms: Arms, models: FlexibleModels | None) -> pd.DataFrame:
    """`LocalPCE.models_`."""
    records = []
    for position in (1, 0):
        arm = models.arms[position] if models else None
        logged = ["log"] if arm and arm.law.origin is not None else []
        warped = ["spline"] if arm and len(arm.law.transform.knots) else []
        records.append(
            {
                "arm": arms.layout.arms[position],
                "transform": " and ".join(logged + warped) or "none",
                "noise": "spline" if arm and len(arm.law.noise.knots) else "normal",
                "spread_terms": len(arm.law.delta) - 1 if arm else 0,
                "covariate_terms": arm.regressors.n_further if arm else 0,
                "outcome_terms": arm.curve.size + len(arm.slopes) - 1 if arm else 0,
                "propensity_terms": models.regressors.n_further if models else 0,
            }
        )
    return pd.DataFrame(records)


def _estimate_linearly(
    study: Study, arms: Arms, windows: list[StratumWindows], fits: list[ArmModels]
) -> tuple[Sums, list[Estimates]]:
    """The last pass, repeated only if the sample's propensity was too far off to correct.

    Returns the first fit's sums, and the estimates of every fit.
    """
    end_if_rehearsing(
        "one for the effects" + ", and two for the bootstrap" * bool(arms.settings.n_bootstrap)
    )
    cases = len(windows) * len(windows[0].strata)
    clusters = groups_for(study.clusters, cases, 5 * arms.layout.width + 4)
    for _ in range(_MOST_NEWTON_PASSES):
        sums = study.total("effects", partial(block_sums, windows, fits, clusters))
        found = [estimate(*pair, arms.grams) for pair in zip(sums, fits, strict=True)]
        step = found[0].step[: arms.layout.width]
        largest = np.abs(step * arms.reach).max()  # the change in one row's logit
        if largest < 0.5:
            if count := arms.settings.n_bootstrap:
                fitted = replace(fits[0], alpha=fits[0].alpha + step)
                se = bootstrap_errors(study, windows, fitted, count) * found[0].widening
                found[0] = replace(found[0], se=se)
            return sums[0], found
        fits = [replace(fit, alpha=fit.alpha + step / max(1, largest / 4)) for fit in fits]
    raise arms.layout.separation(step)
