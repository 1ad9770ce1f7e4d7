import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.metrics import adjusted_rand_score

from streamsvd.inference.graphs.clustering import kmeans
from streamsvd.panels.arrays import as_panel, load


def test_swaps_rescue_a_single_start_with_many_clusters():
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(50), rng.integers(10, 100, 50))
    points = np.eye(50)[truth] + 0.07 * rng.normal(size=(len(truth), 50))
    centres = kmeans.find_centres(points, np.ones(len(truth)), 50, rng, 1, False)
    assert adjusted_rand_score(truth, kmeans.nearest(points, centres)) == 1


def test_the_centre_of_k_medians_is_the_geometric_median():
    rng = np.random.default_rng(0)
    points = rng.lognormal(size=(500, 3))
    (centre,) = kmeans.find_centres(points, np.ones(500), 1, rng, 1, True)
    best = minimize(lambda c: np.linalg.norm(points - c, axis=1).sum(), points.mean(axis=0)).x
    assert_allclose(centre, best, atol=0.02)  # the mean is 0.4 away


def test_the_sample_finds_rare_important_rows_whatever_the_blocks(cramped):
    points = as_panel(np.arange(20000.0)[:, None])
    importance = as_panel(np.repeat([1e4, 0, 1], [5, 4995, 15000]))
    sample = kmeans.draw_sample(points, importance, 2, seed=1, size=5000)
    with cramped():
        again = kmeans.draw_sample(points, importance, 2, seed=1, size=5000)
        partition = kmeans.assign(points, importance, np.array([[0.0], [19999.0]]))

    assert_array_equal(sample.points, again.points)
    assert_array_equal(sample.points[sample.points < 5000], range(5))
    assert_allclose(sample.weights.sum(), 15005, rtol=0.05)
    assert_array_equal(load(partition.labels), np.repeat([0, -1, 0, 1], [5, 4995, 5000, 10000]))
    assert_array_equal(partition.sizes, [5005, 10000])
