"""Everything that release 0.1.0 could save opens whole, and answers as it did in that release.

Release 0.1.0 wrote `fixtures/v1`, and recorded what the functions here returned in `answers.json`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import streamsvd as ss
from streamsvd.causal import RLearner
from streamsvd.inference import MatrixCompletion

FOLDER = Path(__file__).parent / "fixtures" / "v1"


def matrix_answers(path):
    A = ss.open(path)
    return {
        "dtype": A.dtype.name,
        "symmetric": bool(A.symmetric),
        "ids": [A.row_ids, A.col_ids],
        "values": A.to_numpy(),
        "transposed": A.T.to_numpy(),
        "product": A @ np.arange(A.shape[1], dtype=A.dtype),
    }


def result_answers(path):
    result = ss.read_result(path)
    names = ("row_ids", "col_ids", "residuals", "n_passes", "converged", "history", "next_value")
    return {name: getattr(result, name) for name in (*names, "details")} | {
        "type": type(result).__name__,
        "parts": list(result),
        "dtypes": [part.dtype.name for part in result],
    }


def columns_answers(path):
    return ss.read_table(path).to_frame()


def completion_answers(path):
    model = MatrixCompletion.load(path)
    rows, columns = [*model.row_ids_[-3:], -5], [*model.col_ids_[:3], -5]
    pairs = np.array(rows, object)[:, None], np.array(columns, object)
    names = ("rank_", "symmetric_", "intercept_", "bounds_", "noise_variance_", "n_observed_")
    names += ("n_iter_", "n_passes_", "converged_", "shape_", "row_ids_", "col_ids_")
    answers = {name: getattr(model, name) for name in names} | {
        "parameters": model.get_params(),
        "validation": model.validation_ and vars(model.validation_),
        "estimates": model.predict(*pairs),
        "means": model.predict_interval(*pairs, kind="mean"),
        "ratings": model.noise_variance_ and model.predict_interval(*pairs),
        "unseen": model.recommend(rows, n=model.shape_[1], by="rating"),
    }
    if model.method == "variational" and not model.symmetric_:
        answers["newcomer"] = model.fold_in(-7, columns[:3], [1, 2, 4]).predict(-7, columns)
    return answers


def r_learner_answers(path):
    model = RLearner.load(path)
    x = pd.DataFrame({"x": [0.2, 0.5, 0.7, 9], "z": [0.6, 0.4, 0.5, 0.5], "w": [0.5] * 4})
    x = x.assign(site=["north", "süd", "north", "süd"], code=[1, 2, 2, 1], few=[0, 1, 2, 1])
    grid = ["high", "low"] if isinstance(model.reference, str) else [0.0, 0.4, 1.0]
    return {
        "parameters": model.get_params(),
        "counts": [model.n_rows_, model.n_rows_dropped_, model.n_passes_],
        "tuning": model.tuning_,
        "warnings": [line for line in str(model.summary()).splitlines() if "Warning" in line],
        "effect": model.effect(x, grid=grid),
        "predict": model.predict(x, grid=grid),
        "average": model.average_effect(x, grid=grid),
        "best": model.best_dose(x),
    }


ANSWERS = {
    "sparse": matrix_answers,
    "dense": matrix_answers,
    "svd": result_answers,
    "eigh": result_answers,
    "columns": columns_answers,
    "completion": completion_answers,
    "rlearner": r_learner_answers,
}


def answers_of(path):
    def plain(value):
        if isinstance(value, pd.DataFrame):
            return value.astype(object).where(value.notna(), None).to_dict("list")
        return value.tolist()

    return json.loads(json.dumps(ANSWERS[path.name.partition("-")[0]](path), default=plain))


def assert_same(found, recorded, where):
    if isinstance(recorded, dict):
        for key in recorded:  # later releases may add parameters and columns
            assert_same(found[key], recorded[key], f"{where}/{key}")
    elif isinstance(recorded, list):
        for position, pair in enumerate(zip(found, recorded, strict=True)):
            assert_same(*pair, f"{where}/{position}")
    elif isinstance(recorded, float):
        assert_allclose(found, recorded, rtol=1e-5, atol=1e-6, err_msg=where)  # some are float32
    else:
        assert (type(found), found) == (type(recorded), recorded), where


@pytest.mark.filterwarnings("ignore::streamsvd.causal.OverlapWarning")
@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir() if path.is_dir()))
def test_what_the_release_saved_answers_as_it_did(name):
    recorded = json.loads((FOLDER / "answers.json").read_text())[name]
    assert_same(answers_of(FOLDER / name), recorded, name)
