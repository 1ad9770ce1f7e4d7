import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm

from streamsvd import InputError
from streamsvd.causal import ClaytonCopula, FGMCopula, FrankCopula, GaussianCopula
from streamsvd.causal.pce.windows import (
    CENTRE,
    D_CENTRE,
    D_DENSITY,
    D_WEIGHT,
    DENSITY,
    WEIGHT,
    StratumWindows,
)

# Pairs are (control, treated).
STRATUM, MEANS, SDS = np.array([[0.0, 0.5]]), np.array([[-0.2], [0.8]]), np.array([0.9, 1.1])
OBSERVED = np.array([0.6])
COPULAS = [GaussianCopula(0.5), GaussianCopula(-0.9), FGMCopula(0.9), FrankCopula(5)]
COPULAS += [FrankCopula(-5), ClaytonCopula(2)]


def copula_density(copula, s, t):
    """From the textbook formulas, at normal scores."""
    u, v, a = norm.cdf(s), norm.cdf(t), copula.parameter
    if isinstance(copula, GaussianCopula):
        joint = multivariate_normal(cov=[[1, a], [a, 1]]).pdf(np.stack([s, t], axis=-1))
        return joint / norm.pdf(s) / norm.pdf(t)
    if isinstance(copula, FGMCopula):
        return 1 + a * (1 - 2 * u) * (1 - 2 * v)
    if isinstance(copula, FrankCopula):
        lower = 1 - np.exp(-a) - (1 - np.exp(-a * u)) * (1 - np.exp(-a * v))
        return a * (1 - np.exp(-a)) * np.exp(-a * (u + v)) / lower**2
    return (1 + a) * (u * v) ** (-1 - a) * (u**-a + v**-a - 1) ** (-2 - 1 / a)


@pytest.mark.parametrize(
    ("copula", "expected"),
    [
        (GaussianCopula(0.5), (0.15341386, -0.02493073, 0.67664150)),
        (GaussianCopula(0), (0.14249354, -0.02715417, 0.61489176)),
        (FGMCopula(0.9), (0.13844444, -0.02420184, 0.60227964)),
        (FrankCopula(5), (0.16270200, -0.01686856, 0.75096732)),
        (ClaytonCopula(2), (0.16975964, -0.01859353, 0.79198819)),
    ],
    ids=str,
)
def test_reference_values(copula, expected):
    windows, row = StratumWindows(STRATUM, 0.25, copula), (MEANS, SDS, np.array([1]), OBSERVED)
    window, ((m0, m1), (mass0, mass1)) = windows(*row)[0, 0], windows.nodes(*row)
    contrast = (mass1 * (np.sin(m1) + m1**2)).sum() - (mass0 * (1 + m0 / 2)).sum()
    found = window[DENSITY], window[DENSITY] * contrast, window[WEIGHT]
    assert_allclose(found, expected, atol=6e-9, rtol=0)


@pytest.mark.parametrize("h", [0.25, 0.5])
@pytest.mark.parametrize("copula", COPULAS, ids=str)
def test_windows_equal_a_brute_force_grid(copula, h):
    steps = np.linspace(-8 * h, 8 * h, 201)
    m, kernel = STRATUM.T + steps, norm.pdf(steps, 0, h) * (steps[1] - steps[0])
    scores = (m - MEANS) / SDS[:, None]
    margins = kernel * norm.pdf(m, MEANS, SDS[:, None])
    mass = copula_density(copula, *np.meshgrid(*scores, indexing="ij")) * np.outer(*margins)
    centres = np.array([mass.sum(axis=1) @ m[0], mass.sum(axis=0) @ m[1]]) / mass.sum()
    for arm in (0, 1):
        own = np.full(len(steps), (OBSERVED[0] - MEANS[arm, 0]) / SDS[arm])
        line = copula_density(copula, own, scores[1 - arm]) @ margins[1 - arm]
        weight = norm.pdf(OBSERVED[0], STRATUM[0, arm], h) * line
        window = StratumWindows(STRATUM, h, copula, 64)(MEANS, SDS, np.array([arm]), OBSERVED)[0, 0]
        assert_allclose(window[: CENTRE + 2], [mass.sum(), weight, *centres], rtol=1e-8)


@pytest.mark.parametrize("arm", [0, 1])
@pytest.mark.parametrize("copula", COPULAS, ids=str)
def test_derivatives_equal_finite_differences(copula, arm):
    def window(step):
        moved = MEANS + step[:2, None], SDS * np.exp(step[2:])
        return StratumWindows(STRATUM, 0.25, copula, 32)(*moved, np.array([arm]), OBSERVED)[0, 0]

    def values(step):
        found = window(step)
        return np.array([*np.log(found[[DENSITY, WEIGHT]]), found[CENTRE], found[CENTRE + 1]])

    numeric = np.array([(values(step) - values(-step)) / 2e-5 for step in 1e-5 * np.eye(4)]).T
    firsts = (D_DENSITY, D_WEIGHT, D_CENTRE, D_CENTRE + 4)
    assert_allclose([window(np.zeros(4))[at : at + 4] for at in firsts], numeric, atol=1e-7)


@pytest.mark.parametrize("copula", [*COPULAS, ClaytonCopula(20), FrankCopula(-30)], ids=str)
def test_rows_far_in_the_tails_stay_finite(copula):
    means = np.array([[-60.0, 60, 60, 0, 9], [-60, 60, -60, 0, 9]])
    observed = np.array([0.0, 0, 0, -80, 0.5])
    assert np.isfinite(
        StratumWindows(STRATUM, 0.25, copula)(means, SDS, np.ones(5, int), observed)
    ).all()


@pytest.mark.parametrize(
    ("family", "value"),
    [(GaussianCopula, 1), (GaussianCopula, np.nan), (FGMCopula, 1.5), (FrankCopula, 0)]
    + [(ClaytonCopula, value) for value in (-1, "2")],
)
def test_an_invalid_parameter_is_named(family, value):
    with pytest.raises(InputError, match=f"{family.__name__}\\({value!r}\\)"):
        family(value)
