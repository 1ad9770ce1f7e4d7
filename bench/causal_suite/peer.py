"""EconML with boosted nuisances, on the R-learner's designs."""

import numpy as np
import pandas as pd


def econml(design, rows, random_state):
    """It gets five folds, and the smallest basis of the dose that our intervals use."""
    from econml.dml import LinearDML
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.preprocessing import SplineTransformer

    trees = {"n_estimators": 80, "num_leaves": 8, "max_bin": 127, "n_jobs": 1, "verbose": -1}
    if rows.t.nunique() == 2:
        dose = {"model_t": LGBMClassifier(**trees), "discrete_treatment": True}
    else:
        splines = SplineTransformer(3, 2, include_bias=False, extrapolation="continue")
        boosted = MultiOutputRegressor(LGBMRegressor(**trees))
        dose = {"model_t": boosted, "treatment_featurizer": splines}
    model = LinearDML(model_y=LGBMRegressor(**trees), cv=5, random_state=random_state, **dose)
    confounders = pd.get_dummies(rows.drop(columns=["t", "y"])).to_numpy(float)
    model.fit(rows.y, rows[["t"]], W=confounders)
    found = [model.effect_inference(T0=[[design.reference]], T1=[[t]]) for t in design.doses]
    return pd.DataFrame(
        {
            "estimate": np.ravel([effect.point_estimate for effect in found]),
            "se": np.ravel([effect.stderr for effect in found]),
        }
    )
