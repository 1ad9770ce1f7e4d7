"""Figure 4.2: errors of the R-learner, and coverage of its 90% intervals."""

import warnings

import numpy as np
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor

from bench.thesis.dose_designs import BETA, DISCOUNT, FERTILISER, INTERACTING, UNIFORM
from bench.thesis.replicates import coverage_header, coverage_row, main, replicate, shares
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.causal import BiasWarning, RLearner

DESIGNS = {"uniform": UNIFORM, "beta": BETA, "fertiliser": FERTILISER, "discount": DISCOUNT}
THESIS_B = {"method": "thesis", "knots": "uniform", "nuisance_intervals": 4, "n_folds": 6}
THESIS_A = THESIS_B | {"undersmooth": False}
KNOWN = {"treatment_law": stats.uniform()}


def report(labels, design, n, count, **options):
    def effects(rng):
        model = RLearner(design.reference, random_state=rng, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", BiasWarning)
            design.fit(model, design.draw(n, rng))
        warned = any(warning.category is BiasWarning for warning in caught)
        return model.effect(design.points, level=0.9).assign(warned=warned)

    frames = replicate(effects, count)
    warned = np.mean([frame.warned.iloc[0] for frame in frames])
    coverage_row([*labels, f"{n:,}"], frames, design.truth, [f"{warned:.0%}"])


def thesis(share):
    """The thesis's estimator. Scenario B is undersmoothed; option (i) uses the dose's law."""
    coverage_header("method", "dose", "rows", extra=["warned"])
    for method, dose, n, count, options in [
        ("A (i)", "uniform", 2000, 200, THESIS_A | KNOWN),
        ("B (i)", "uniform", 2000, 200, THESIS_B | KNOWN),
        ("A", "uniform", 2000, 200, THESIS_A),
        ("B", "uniform", 2000, 200, THESIS_B),
        ("A", "beta", 2000, 200, THESIS_A),
        ("B", "beta", 2000, 200, THESIS_B),
        ("B (i), fitted law", "beta", 2000, 60, THESIS_B | {"treatment_law": "beta"}),
        ("B, rho = 0.1", "uniform", 2000, 100, THESIS_B | {"rho": 0.1}),
        ("B, rho = 0.5", "uniform", 2000, 100, THESIS_B | {"rho": 0.5}),
        ("A", "uniform", 200_000, 31, THESIS_A),
        ("B", "uniform", 200_000, 31, THESIS_B),
    ]:
        report([method, dose], DESIGNS[dose], n, share * count, **options)


def default(share):
    """The default estimator."""
    coverage_header("design", "rows", extra=["warned"])
    report(["uniform, not undersmoothed"], UNIFORM, 2000, share * 300, undersmooth=False)
    for n, counts in ((2000, (500, 500, 500, 500)), (20_000, (1000, 1000, 300, 300))):
        for (name, design), count in zip(DESIGNS.items(), counts, strict=True):
            report([name], design, n, share * count)


def large(share):
    """The default estimator on 200,000 rows."""
    coverage_header("design", "rows", extra=["warned"])
    for name, design in DESIGNS.items():
        report([name], design, 200_000, share * 200)


def nuisances(share):
    """Confounding by sin(6 x2 x3): the nuisances' bias, and how often the check warns of it."""
    trees = HistGradientBoostingRegressor(max_iter=50, early_stopping=False)
    boosted = {"outcome_model": trees, "treatment_model": trees, "n_folds": 2}
    coverage_header("nuisances", "rows", extra=["warned"])
    for name, count, options in [
        ("default", 20, {}),
        ("no interactions", 5, {"nuisance_interactions": False}),
        ("boosting on 2,000 rows", 3, boosted | {"sample_size": 2000}),
        ("boosting on 20,000 rows", 3, boosted | {"sample_size": 20_000}),
    ]:
        report([name], INTERACTING, 200_000, share * count, n_intervals=1, **options)


def regression(inputs, targets):
    return HistGradientBoostingRegressor(max_iter=40, learning_rate=0.2, max_leaf_nodes=16).fit(
        inputs, targets
    )


def meta_learners(rows, points):
    """Our own S- and X-learners, on boosted trees; the thesis's definitions are not available.

    The S-learner regresses y on (x, t) and subtracts its prediction at the reference. The
    X-learner subtracts that prediction from each observed y, and regresses the rest on (x, t).
    """
    inputs = rows[["x1", "x2", "t"]]
    outcome = regression(inputs, rows.y)
    imputed = rows.y - outcome.predict(inputs.assign(t=0.0))
    return {
        "S-learner": outcome.predict(points) - outcome.predict(points.assign(t=0.0)),
        "X-learner": regression(inputs, imputed).predict(points),
    }


def baselines(share):
    """Root mean squared error at each point: 2,000 rows."""
    print_header("dose", "method", "replicates", "error at each point", "overall")
    for dose in ("uniform", "beta"):

        def estimates(rng, design=DESIGNS[dose]):
            rows = design.draw(2000, rng)
            ours = design.fit(RLearner(0.0, random_state=rng), rows)
            published = design.fit(RLearner(0.0, random_state=rng, **THESIS_B), rows)
            return {
                "default, predict": ours.predict(design.points).estimate,
                "default, effect": ours.effect(design.points).estimate,
                "thesis A": published.predict(design.points).estimate,
                "thesis B": published.effect(design.points).estimate,
            } | meta_learners(rows, design.points)

        runs = replicate(estimates, share * 30)
        for method in runs[0]:
            squares = (np.array([run[method] for run in runs]) - DESIGNS[dose].truth) ** 2
            overall = f"{squares.mean() ** 0.5:.3f}"
            print_row(dose, method, len(runs), shares(squares.mean(axis=0) ** 0.5), overall)


if __name__ == "__main__":
    main(__doc__, {part.__name__: part for part in (thesis, default, large, nuisances, baselines)})
