"""Choosing Loc.PCE's models from the sample. They stay linear and normal without evidence."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamsvd.engine import Array

from ..data.clusters import cluster_codes, design_effect
from ..data.features import fit_logistic, least_squares, pseudo_inverse, spans, weighted_gram
from ..data.rows import Batch
from ..data.survey import pooled
from ..splines.indices import TRIAL_BYTES
from ..splines.projection import Projection, noise_limit
from ..splines.room import require_room
from ..splines.search import Formula, grow
from ..splines.sparse_rows import SparseRows
from ..splines.variables import Variable
from .flexible import Curve, FlexibleArm, FlexibleModels, Regressors
from .law import Intermediates, Law
from .nuisances import ArmDesign, ArmModels, Tile
from .setup import Arms

_ALL = Regressors(slice(None))
# Added to a test's limit, since a fit makes a dozen of them.
_MARGIN = 6.0
# Any further column costs the closed forms, and a gain this small brings no bias to speak of.
_LEAST_GAIN = 20.0
_ROWS_PER_COLUMN = 15
_INDEX_INTERVALS = 3


def choose_models(arms: Arms, linear: ArmModels) -> FlexibleModels | None:
    """Fitted to the sample; None if the `linear` models will do."""
    models = _chosen(arms, linear)
    return None if models.is_linear else _refitted(models, arms)


def _chosen(arms: Arms, linear: ArmModels) -> FlexibleModels:
    layout, seed = arms.layout, arms.folds.seed
    rate = max(
        20_000 / arms.count, min(25 / arms.count**0.5, 1_500_000 / layout.width / arms.count)
    )
    rate = min(rate, *(len(group.sample) / group.count for group in arms.groups))
    n_rows = round(rate * arms.count)
    require_room(32 * layout.width * n_rows, n_rows)
    both = Batch.join(arms.samples(0, rate))
    whole = replace(pooled(*arms.groups, seed, 1.0), pieces=[both])
    names = dict.fromkeys(name for name, _ in layout.covariates)
    variables = [v for name in names if (v := Variable.of(name, whole, "auto")).varies]

    regressors, alpha = _ALL, linear.alpha
    if linear.propensity is None:
        tile = layout(both)
        # The log odds are in the design's span, and show the search where the index lies.
        target = tile.arm - linear.treated_share(tile) + 0.2 * alpha @ tile.design
        regressors = _grown(variables, tile, target[None])
        del tile
    del both, whole
    chosen = []
    for group, rows in zip(arms.groups, arms.samples(2000, rate), strict=True):
        centre, scale = layout.standardized.centre[-2], layout.standardized.scale[-2]
        origin = float(-centre / scale) if group.ranges[layout.intermediate][0] > 0 else None
        chosen.append(
            _chosen_arm(variables, layout, rows, origin, arms.settings.outcome_model is None)
        )
    return FlexibleModels(linear, regressors, alpha, tuple(chosen))


def _refitted(models: FlexibleModels, arms: Arms) -> FlexibleModels:
    """On the whole sample, and with any sampling weights."""
    samples, alpha = [group.sample for group in arms.groups], models.alpha
    if models.regressors.n_further:
        columns = arms.layout.gathered(samples, models.regressors)
        # A learned rule may hold rows of one arm only.
        ridge = 0.1 * (np.arange(len(columns)) > 0)
        alpha = fit_logistic(columns, *arms.labelled(samples), ridge)[0]
        del columns
    fitted = (_refitted_arm(arms.layout, *pair) for pair in zip(models.arms, samples, strict=True))
    return replace(models, alpha=alpha, arms=tuple(fitted))


def _refitted_arm(layout: ArmDesign, arm: FlexibleArm, rows: Batch) -> FlexibleArm:
    def stacked(tile: Tile) -> Array:
        return np.vstack([tile.outcome, tile.intermediate, arm.regressors(tile), arm.spread(tile)])

    columns = layout.gathered([rows], stacked)
    (outcome, values), means, spreads = np.split(columns, [2, 2 + len(arm.law.beta)])
    seen = Intermediates(rows.index, values, means, spreads, rows.weights)
    gram: Array = np.zeros((1, 1))
    for span in spans(len(rows), 2 * len(means)):
        part = np.vstack([arm.outcome_columns(seen.where(span)), outcome[span]])
        gram = gram + weighted_gram(part, rows.take(span).weights_or_ones)
    gamma = pseudo_inverse(gram[:-1, :-1]) @ gram[:-1, -1]
    return replace(arm, law=arm.law.fitted(seen, 0.01), gamma=gamma)


def _chosen_arm(
    variables: Sequence[Variable],
    layout: ArmDesign,
    rows: Batch,
    origin: float | None,
    with_outcome: bool,
) -> FlexibleArm:
    """`origin` is where the intermediate is 0, if it is always above that."""
    tile = layout(rows)
    values, design, room = tile.intermediate, tile.design, len(tile.arm) // _ROWS_PER_COLUMN
    _require_copies(8, len(design), tile)
    # A first look allows for curved means and uneven spreads, which could pass for a transform.
    squares = np.minimum(design[1:] ** 2, 16) if 3 * len(design) < room else design[:0]
    rough = Intermediates(
        tile.rows.index,
        values,
        np.vstack([design, squares]),
        design if len(squares) else design[:1],
    )
    law = _chosen_law(rough, origin, clusters := cluster_codes(tile.rows))
    targets = law.transformed(values)[0][None]
    if with_outcome:
        bends = np.vstack([values, _chosen_curve(tile, rough.mean_columns, law)(values)])
        columns = np.vstack([bends, rough.mean_columns])
        bent = (least_squares(columns) @ tile.outcome)[: len(bends)] @ bends
        targets = np.vstack([tile.outcome - bent, targets])
        del columns
    del rough, squares
    regressors = _grown(variables, tile, targets)
    columns = layout.gathered([rows], regressors)

    warped = law.transformed(values)[0]
    spread = _chosen_spread(variables, tile, warped - least_squares(columns) @ warped @ columns)
    seen = Intermediates(tile.rows.index, values, columns, layout.gathered([rows], spread))
    _require_copies(3, len(columns) + len(design), tile)
    law = _chosen_law(seen, origin, clusters)
    curve, slopes = Curve((values.min(), values.max())), np.zeros(1, np.intp)
    if with_outcome:
        curve = _chosen_curve(tile, columns, law)
        given = np.vstack([columns, values, curve(values)])
        slopes = _chosen_rows(tile, given, design * values, tile.outcome)
    return FlexibleArm(regressors, spread, law, slopes, curve, np.empty(0))


def _chosen_law(seen: Intermediates, origin: float | None, clusters: Array | None) -> Law:
    law = Law.normal(seen).fitted(seen)

    def statistic(trial: Law) -> float:
        """The likelihood ratio against the law so far."""
        ratio = 2 * (trial.likelihood(seen) - law.likelihood(seen))
        if clusters is None or ratio <= 0:
            return ratio
        terms = trial.log_densities(seen) - law.log_densities(seen)
        return ratio / design_effect(clusters, terms[:, None])

    if origin is not None:
        logged = Law.normal(seen, origin).fitted(seen)
        law = logged if statistic(logged) > _MARGIN else law

    def price(trial: Law) -> float:
        return noise_limit(trial.n_shapes - law.n_shapes) + _MARGIN

    most = len(seen.values) // (2 * _ROWS_PER_COLUMN)
    while richer := [trial for trial in law.richer(seen) if trial.n_shapes <= most]:
        # Score tests pick what to try, and the likelihood ratio decides.
        promises = [trial.ascent(seen)[1] - price(trial) for trial in richer]
        trials = [richer[j].fitted(seen) for j in np.argsort(promises)[-2:] if promises[j] > 0]
        gains = [statistic(trial) - price(trial) for trial in trials]
        if max(gains, default=0) <= 0:
            break
        law = trials[int(np.argmax(gains))]
    return law


def _chosen_spread(variables: Sequence[Variable], tile: Tile, residuals: Array) -> Regressors:
    sizes = np.abs(residuals) / np.abs(residuals).mean()
    linear = _chosen_rows(tile, tile.design[:1], tile.design, sizes)
    seen = Intermediates(tile.rows.index, residuals, tile.design[:1], tile.design[linear])
    log_sd = Law.normal(seen).fitted(seen).placed(seen)[1]
    left = np.abs(residuals) * np.exp(-log_sd) * np.sqrt(np.pi / 2)
    grown = _grown(variables, tile, (np.minimum(left, 6) + log_sd)[None])
    return grown if grown.n_further else Regressors(linear)


def _chosen_curve(tile: Tile, columns: Array, law: Law) -> Curve:
    values = tile.intermediate
    limits = float(values.min()), float(values.max())
    variable = Variable.of_numbers("the intermediate", values, *limits)
    counts = [count for count in (1, 2, 4, 8) if 4 * _ROWS_PER_COLUMN * count <= len(values)]
    axes = [replace(variable.nuisance_axis(count), atoms=()) for count in counts]
    curves = [Curve(limits, law if law.is_transformed else None, axis) for axis in (None, *axes)]
    fit = _projection(tile, np.vstack([columns, values]), tile.outcome[None])
    worths = [_evidence(fit, curve(values)) for curve in curves]
    return curves[int(np.argmax(worths))] if max(worths) > 0 else Curve(limits)


def _chosen_rows(tile: Tile, given: Array, candidates: Array, target: Array) -> Array:
    """The first of the `candidates`, and those that add to `given`: all, if they do together."""
    fit, chosen = _projection(tile, given, target[None]), [0]
    price = 2 * np.log(len(candidates))
    while len(chosen) < min(len(candidates), len(target) // (4 * _ROWS_PER_COLUMN)):
        if 4 * _ROWS_PER_COLUMN * len(candidates) < len(target) and _evidence(fit, candidates) > 0:
            return np.arange(len(candidates))
        products = np.abs(candidates @ fit.residuals).sum(axis=1)
        best = int(np.argmax(products / (np.linalg.norm(candidates, axis=1) + 1e-9)))
        if _evidence(fit, candidates[[best]]) <= price:
            break
        chosen.append(best)
        fit.extend(SparseRows.of(candidates[[best]]))
    return np.array(chosen)


def _grown(variables: Sequence[Variable], tile: Tile, targets: Array) -> Regressors:
    """If the rows as they are need nothing, their weights may: sampling can hide a pattern."""
    found = _sought(variables, tile, targets)
    if found is not _ALL or tile.rows.weights is None:
        return found
    design, rooted = (tile.rows.weighted(part, 0.5) for part in (tile.design, targets))
    fitted = rooted @ least_squares(design).T @ tile.design
    return _sought(variables, tile, tile.rows.weighted(targets - fitted))


def _sought(variables: Sequence[Variable], tile: Tile, targets: Array) -> Regressors:
    """The design, and the further columns that the `targets` need."""
    if not variables:
        return _ALL
    start = Formula(tuple(variables), {(j,): 0 for j in range(len(variables))}, most_intervals=8)
    room = start.sieve.size + len(tile.arm) // _ROWS_PER_COLUMN
    formula = grow(start, tile.rows, targets, room, _INDEX_INTERVALS)
    if formula.terms == start.terms and not any(variable.atoms for variable in variables):
        return _ALL
    fit = _projection(tile, tile.design, targets)
    size, entries = formula.sieve.size, formula.sieve.entries
    require_room((24 * entries + TRIAL_BYTES) * len(tile.arm) + 64 * size**2, len(tile.arm))
    gain = fit.gain(formula.sieve(formula.learned(tile.rows)))
    if not gain.total or fit.held_out(gain) < _LEAST_GAIN:
        return _ALL
    weights = np.vstack([-gain.shared, gain.rotation]).T * np.sqrt(len(tile.arm))
    return Regressors(slice(None), formula.sieve, formula.learned, weights)


def _projection(tile: Tile, columns: Array, targets: Array) -> Projection:
    _require_copies(1, len(columns), tile)
    return Projection(SparseRows.of(columns), targets, cluster_codes(tile.rows))


def _require_copies(count: int, width: int, tile: Tile) -> None:
    """Room for `count` copies of so many columns, and for tests and Gram matrices of them."""
    n_rows = len(tile.arm)
    require_room((8 * count * width + TRIAL_BYTES) * n_rows + 32 * count * width**2, n_rows)


def _evidence(fit: Projection, columns: Array) -> float:
    """Positive if the `columns` add more than chance would. Held-out gains are lower by the df."""
    if not len(columns) or not (gain := fit.gain(SparseRows.of(columns))).total:
        return 0.0
    return fit.held_out(gain) + 2 * gain.scores.size - noise_limit(gain.scores.size) - _MARGIN
