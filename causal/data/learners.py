"""scikit-learn learners as nuisance models: fitted on the sample, cross-fitted by fold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvd.errors import InputError
from streamsvd.kernels.spans import Array

from .rows import SAMPLE_STREAM, Folds, Rows, positions_by_code


@dataclass(frozen=True)
class CrossFitted:
    """`models[j]` never saw fold j, and predicts for it. It has one model or one per target."""

    models: list[list[Any]]
    predict: Callable[[Any, Array], Array]

    def __call__(self, matrix: Array, folds: Array) -> Array:
        """Predictions of shape (rows, targets) for a `matrix` of shape (rows, features)."""
        predictions = np.empty((len(matrix), 0))
        for fold, positions in positions_by_code(folds):
            part = matrix[positions]
            found = np.column_stack([self.predict(model, part) for model in self.models[fold]])
            if not predictions.size:
                predictions = np.empty((len(matrix), found.shape[1]))
            predictions[positions] = found
        if not np.isfinite(predictions).all():
            raise InputError(f"{self.models[0][0]!r} predicted a value that is not finite.")
        return predictions


def is_learner(model: Any) -> bool:
    return hasattr(model, "fit")


def cross_fit(
    learner: Any, matrix: Array, targets: Array, sample: Rows, folds: Folds
) -> CrossFitted:
    """Regress each column of `targets` on `matrix`. A classifier takes targets of 0 and 1."""
    from sklearn.base import clone, is_classifier

    classifies = is_classifier(learner)
    if classifies and not (hasattr(learner, "predict_proba") and np.isin(targets, (0, 1)).all()):
        raise InputError(
            f"{learner!r} is a classifier, which needs predict_proba and a binary or categorical "
            "column to predict. Use a regressor."
        )
    unseeded = {
        name: folds.seed % 2**32
        for name, value in learner.get_params().items()
        if name.endswith("random_state") and value is None
    }
    fold_of = folds(sample)
    models = []
    for fold in range(folds.count):
        others = fold_of != fold
        training = matrix[others]
        models.append(
            [clone(learner).set_params(**unseeded).fit(training, y) for y in targets[others].T]
        )
    return CrossFitted(models, _probability if classifies else _prediction)


def lowest_keys(sample: Rows, seed: int, count: int) -> Rows:
    """A uniform sample of at most `count` rows of `sample`."""
    if count >= len(sample):
        return sample
    keys = sample.uniforms(seed + SAMPLE_STREAM)
    return sample.where(keys < np.partition(keys, count)[count])


def _prediction(model: Any, matrix: Array) -> Array:
    return np.asarray(model.predict(matrix))


def _probability(model: Any, matrix: Array) -> Array:
    return np.asarray(model.predict_proba(matrix) @ model.classes_)
