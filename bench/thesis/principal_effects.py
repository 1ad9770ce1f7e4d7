"""Table 3.1: coverage of Loc.PCE's 95% intervals, and the cases that the thesis leaves out."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from bench.thesis.pce_designs import ROLES, STRATA, draw, true_effects
from bench.thesis.replicates import coverage_header, coverage_row, main, replicate
from streamsvd.causal import ClaytonCopula, FGMCopula, FrankCopula, GaussianCopula, LocalPCE

COPULA = GaussianCopula(0.5)
TABLE_3_1 = {
    "111": ".933 .943 .943 .957 .943 .937",
    "211": ".926 .927 .953 .937 .927 .940",
    "112": ".950 .950 .923 .950 .947 .943",
    "212": ".900 .880 .867 .893 .880 .905",
    "121": ".740 .723 .930 .829 .827 .897",
    "221": ".960 .940 .923 .920 .943 .957",
    "122": ".973 .923 .930 .920 .890 .833",
    "222": ".880 .963 .877 .967 .787 .829",
}
COVERED_BY_THEORY = ("111", "211", "112")


def fits(design, n, count, copula=COPULA, bandwidth=0.25, nuisances="by_arm", **options):
    def effects(rng):
        model = LocalPCE(copula, bandwidth, nuisances=nuisances, random_state=rng, **options)
        return model.fit(draw(design, n, rng), strata=STRATA, **ROLES).effects_

    return replicate(effects, count)


def table(share):
    """Table 3.1: 700 rows, bandwidth 0.25. A design's digits are TP, PS and OM."""
    coverage_header("design", "nuisances", extra=["thesis"])
    for design, published in TABLE_3_1.items():
        truth, promised = true_effects(design, COPULA), design in COVERED_BY_THEORY
        for nuisances in ("pooled", "by_arm") if promised else ("pooled",):
            frames = fits(design, 700, share * (2000 if promised else 300), nuisances=nuisances)
            coverage_row([design, nuisances], frames, truth, [published])


def copulas(share):
    """Other copulas: design 111, 700 rows."""
    coverage_header("copula")
    for copula in (FGMCopula(0.9), FrankCopula(5), ClaytonCopula(2)):
        coverage_row([copula], fits("111", 700, share * 500, copula), true_effects("111", copula))


def variants(share):
    """The bootstrap, and the pointwise bandwidth against the pointwise effect: design 111."""
    coverage_header("variant", "rows")
    frames = fits("111", 700, share * 300, n_bootstrap=100)
    coverage_row(["100 bootstrap replicates", 700], frames, true_effects("111", COPULA))
    pointwise = np.array([1 + m1 - m0 for m1, m0 in STRATA])
    for n, count in ((700, 1000), (20_000, 300)):
        for bandwidth in ("pointwise", 0.25):
            frames = fits("111", n, share * count, bandwidth=bandwidth)
            coverage_row([f"bandwidth {bandwidth}", n], frames, pointwise)


def learners(share):
    """Learned nuisances in design 212, where both linear models are wrong: 2,000 rows."""
    trees = {"max_iter": 30, "learning_rate": 0.25, "max_depth": 3}
    choices = {
        "linear": (None, None, 300),
        "quadratic features": (
            make_pipeline(
                PolynomialFeatures(2), LogisticRegression(C=100, solver="newton-cholesky")
            ),
            make_pipeline(PolynomialFeatures(2), Ridge(1e-3)),
            300,
        ),
        "boosted trees": (
            HistGradientBoostingClassifier(**trees),
            HistGradientBoostingRegressor(**trees),
            100,
        ),
    }
    coverage_header("nuisances")
    for name, (propensity, outcome, count) in choices.items():
        frames = fits(
            "212", 2000, share * count, propensity_model=propensity, outcome_model=outcome
        )
        coverage_row([name], frames, true_effects("212", COPULA))


def robustness(share):
    """Double robustness: 400,000 rows. Only design 212 has both models wrong."""
    coverage_header("design")
    for design in (*COVERED_BY_THEORY, "212"):
        coverage_row([design], fits(design, 400_000, share * 10), true_effects(design, COPULA))


if __name__ == "__main__":
    main(
        __doc__, {part.__name__: part for part in (table, copulas, variants, learners, robustness)}
    )
