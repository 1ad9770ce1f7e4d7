"""Saving an embedding, and starting the next day's from it."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes

import streamsvd as ss
from streamsvd.inference import SpectralEmbedding

FIXTURES = Path(__file__).parents[3] / "fixtures"
METHODS = ["adjacency", "regularized", "diffusion"]
EDGES = ss.datasets.BlockModel(200, 6000, 3, tail=None).edges()


def read(edges, **options):
    return ss.read_edgelist(pd.DataFrame(edges).map("n{}".format), source=0, target=1, **options)


def points(found, side="rows"):
    return found.to_frame(side).set_index("id")


@pytest.mark.parametrize("options", [{}, {"directed": True}, {"bipartite": True}], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_a_start_keeps_the_orientation_with_nodes_added_and_gone(method, options, tmp_path):
    before, after = (read(EDGES[(gone != EDGES // 4).all(axis=1)], **options) for gone in (0, 30))
    earlier = SpectralEmbedding(3, method=method, random_state=0).fit(before)
    earlier.save(tmp_path / "fit.zarr")
    start = SpectralEmbedding.load(tmp_path / "fit.zarr")
    assert start.get_params() == earlier.get_params()
    cold = SpectralEmbedding(3, method=method, random_state=1).fit(after)
    warm = SpectralEmbedding(3, method=method, random_state=1).fit(after, start=start)

    turn = orthogonal_procrustes(cold.embedding_, warm.embedding_)[0]
    tolerance = 0.01 if method == "diffusion" else 1e-4  # features stop short of convergence
    for side in "rows", "columns":
        assert_allclose(points(cold, side) @ turn, points(warm, side), atol=tolerance)
        moved = (points(warm, side) - points(earlier, side)).dropna()
        assert len(moved) == 192
        assert np.linalg.norm(moved) < 0.15 * np.linalg.norm(points(earlier, side))


@pytest.mark.parametrize("method", METHODS)
def test_a_new_leading_direction_is_found(method):
    clique = np.column_stack(np.triu_indices(90, 1)) + 1000
    earlier = SpectralEmbedding(2, method=method, random_state=0).fit(read(EDGES))
    grown = read(np.vstack([EDGES, clique]))
    cold, warm = (
        SpectralEmbedding(3, method=method, random_state=0).fit(grown, start=start)
        for start in (None, earlier)
    )
    assert_allclose(warm.eigenvalues_, cold.eigenvalues_, rtol=0.01)


def test_covariances_turn_with_the_points(cramped):
    model, A = SpectralEmbedding(3, scaled=True, plugin="general", random_state=0), read(EDGES)
    plain = pickle.loads(pickle.dumps(model.fit(A)))
    model.fit(read(EDGES[:3000]))
    with cramped(5000):
        turned = model.fit(A, start=model).covariance()
    turn = orthogonal_procrustes(plain.embedding_, np.asarray(model.embedding_))[0]
    assert_allclose(turned, turn.T @ plain.covariance() @ turn, atol=1e-5)


def test_unusable_starts_are_refused():
    model = SpectralEmbedding(random_state=0)
    with pytest.raises(ss.InputError, match="fitted SpectralEmbedding"):
        model.fit(read(EDGES), start=SpectralEmbedding())
    with pytest.raises(ss.InputError, match="no id in common"):
        model.fit(read(EDGES + 1000), start=SpectralEmbedding().fit(read(EDGES)))


def test_a_saved_fit_without_covariances_says_how_to_get_them(tmp_path):
    SpectralEmbedding(3, solver=ss.RsRSVD(4)).fit(read(EDGES)).save(tmp_path / "fit.zarr")
    found = SpectralEmbedding.load(tmp_path / "fit.zarr")
    assert len(found.plot().collections[0].get_offsets()) == 200
    with pytest.raises(ss.InputError, match="before saving"):
        found.covariance()


def test_the_first_format_answers_as_it_did():
    found = SpectralEmbedding.load(FIXTURES / "embedding-v1.zarr")
    recorded = pd.read_csv(FIXTURES / "embedding-v1.csv")
    assert (found.kind_, found.scaled, found.rotation_.shape) == ("directed", True, (2, 2))
    for side, table in recorded.groupby("side"):
        shapes = found.ellipses(table["id"], side=side)
        assert_allclose(shapes.iloc[:, 1:], table[list(shapes)[1:]], rtol=1e-5)
