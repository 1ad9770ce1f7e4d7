"""scikit-learn learners as nuisance models: fitted on the sample, cross-fitted by fold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from streamsvd.engine import Array, InputError

from .features import Feature, encode
from .rows import Batch, Folds, positions_by_code

# From rows and their folds to predictions of shape (rows or 1, targets).
Predictor = Callable[[Batch, Array], Array]


@dataclass(frozen=True)
class CrossFitted:
    """`models[j]` never saw fold j, and predicts for it. It has one model for each target."""

    features: list[Feature]
    models: list[list[Any]]
    classifies: bool

    def __call__(self, rows: Batch, folds: Array) -> Array:
        return self.at(encode(rows, self.features).T, folds)

    def at(self, matrix: Array, folds: Array) -> Array:
        """Predictions of shape (rows, targets) for a `matrix` of shape (rows, features)."""
        predictions = np.empty((len(matrix), len(self.models[0])))
        for fold, positions in positions_by_code(folds):
            part = matrix[positions]
            for target, model in enumerate(self.models[fold]):
                if self.classifies:
                    predictions[positions, target] = model.predict_proba(part) @ model.classes_
                else:
                    predictions[positions, target] = np.ravel(model.predict(part))
        if not np.isfinite(predictions).all():
            raise InputError(f"{self.models[0][0]!r} predicted a value that is not finite.")
        return predictions


def is_learner(model: Any) -> bool:
    return hasattr(model, "fit")


def cross_fit(
    learner: Any, features: list[Feature], targets: Array, sample: Batch, folds: Folds
) -> CrossFitted:
    """Regress each column of `targets` on `features`. A classifier takes targets of 0 and 1."""
    if not features:
        raise InputError(f"{learner!r} has nothing to learn from: name modifiers or confounders.")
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
    matrix, fold_of = encode(sample, features).T, folds(sample)
    models = []
    for fold in range(folds.count):
        others = fold_of != fold
        training, weights = matrix[others], {}
        if sample.weights is not None:
            weights[_weights_argument(learner)] = sample.weights[others]
        unfitted = clone(learner).set_params(**unseeded)
        models.append([clone(unfitted).fit(training, y, **weights) for y in targets[others].T])
    return CrossFitted(features, models, classifies)


def _weights_argument(learner: Any) -> str:
    if isinstance(learner, Pipeline):
        name, last = learner.steps[-1]
        return f"{name}__{_weights_argument(last)}"
    if not has_fit_parameter(learner, "sample_weight"):
        raise InputError(
            f"{learner!r} takes no sample_weight, so it cannot be used with weights. Choose a "
            "learner that does, or the built-in model."
        )
    return "sample_weight"
