import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.utils.estimator_checks import check_estimator

import streamsvd as ss
from streamsvd.inference import TruncatedSVD

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.gamma(0.3, size=(300, 4)) @ RNG.gamma(0.3, size=(4, 150))).astype(float)


@pytest.mark.parametrize("X", [COUNTS, sp.csr_matrix(COUNTS), sp.csc_array(COUNTS.T)])
def test_it_is_scikit_learns(X):
    ours, theirs = TruncatedSVD(4, tol=1e-9), decomposition.TruncatedSVD(4, algorithm="arpack")
    scores = ours.fit_transform(X)
    assert_allclose(scores, theirs.fit_transform(X), atol=1e-6)
    assert_allclose(ours.transform(X[:5]), scores[:5])
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-6)
    for name in [
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
    ]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6)
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_estimator_checks():
    assert len(check_estimator(TruncatedSVD())) > 40


@pytest.mark.parametrize("where", ["cramped", "client"])
def test_any_memory_limit_or_scheduler_agrees(where, request):
    X, place = sp.csr_array(COUNTS), request.getfixturevalue(where)
    with place() if where == "cramped" else place.as_current():
        fitted = pickle.loads(pickle.dumps(TruncatedSVD(3, tol=1e-7).fit(X)))
    expected = decomposition.TruncatedSVD(3, algorithm="arpack").fit_transform(X)
    assert_allclose(fitted.transform(X), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("X", "k", "message"),
    [
        (COUNTS, 151, "at most 150"),
        (COUNTS, 0.9, "n_components"),
        ([[1, np.nan], [0, 2]], 1, "PCA"),
    ],
)
def test_bad_input_is_refused(X, k, message):
    with pytest.raises(ss.InputError, match=message):
        TruncatedSVD(k).fit(X)
