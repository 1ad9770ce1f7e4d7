"""A worked example: weight gain from 1971 to 1982, by the change in cigarettes a day."""

import argparse

import pandas as pd

from bench.harness import PUBLIC_DATA
from streamsvd.causal import RLearner

CATEGORIES = ["sex", "race", "education", "exercise", "active"]
OPTIONS = {"missing": "drop", "nuisance_features": False, "average": "weighted", "n_folds": 5}
ROLES = {
    "outcome": "wt82_71",
    "treatment": "smkintensity82_71",
    "confounders": ["age", "wt71", "smokeintensity", "smokeyrs", *CATEGORIES],
    "categorical": CATEGORIES,
}


def draw_figure(curve, by_age, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 3, figsize=(13, 4), layout="constrained")
    curve.plot_curves(ax=axes[0])
    by_age.plot_surface(ax=axes[1])
    by_age.plot_overlap(ax=axes[2])
    figure.savefig(path, dpi=75)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=PUBLIC_DATA / "nhefs" / "nhefs.csv")
    parser.add_argument("--figure", help="where to save the picture")
    arguments = parser.parse_args()

    curve = RLearner(reference=0, **OPTIONS).fit(arguments.file, **ROLES)
    print(curve.summary(), curve.effect(grid=[-20, -10, 10, 20]).round(2), sep="\n\n", end="\n\n")
    by_age = RLearner(reference=0, **OPTIONS).fit(arguments.file, modifiers="age", **ROLES)
    print(by_age.summary(), end="\n\n")
    people = pd.read_csv(arguments.file).query("smokeintensity >= 20")
    print("Twenty fewer a day, among those who smoked at least twenty:")
    print(by_age.average_effect(people, t=-20, by="older").round(2))
    if arguments.figure:
        draw_figure(curve, by_age, arguments.figure)
