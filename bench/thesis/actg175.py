"""Figure 3.3: is the CD4 count at 20 weeks a surrogate for the count at 96 weeks?"""

import argparse

import numpy as np
import pandas as pd

from bench.harness import PUBLIC_DATA
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.causal import GaussianCopula, LocalPCE

COVARIATES = "age wtkg hemo homo drugs karnof oprior z30 race gender str2 symptom"
ROLES = {"outcome": "cd496", "treatment": "arms", "intermediate": "cd420"}
STRATA = [(200, 200), (340, 340), (500, 500), (200, 340), (420, 340), (500, 340)]


def patients(path):
    """Zidovudine with and without didanosine, followed to 96 weeks, less the extreme 2%."""
    trial = pd.read_csv(path, sep=r"\s+").query("arms <= 1").dropna(subset="cd496")
    return trial[trial.cd420.between(*trial.cd420.quantile([0.01, 0.99]))]


def fit(trial, strata, correlation=0.5, width=0.25, nuisances="by_arm"):
    """`width` is the bandwidth in standard deviations of the intermediate."""
    model = LocalPCE(GaussianCopula(correlation), width * trial.cd420.std(), nuisances=nuisances)
    return model.fit(trial, covariates=COVARIATES.split(), strata=strata, **ROLES)


def draw_figure(trial, path):
    from matplotlib import pyplot

    counts = np.arange(190, 521, 30)
    model = LocalPCE([GaussianCopula(r) for r in (0.5, 0, -0.5)], nuisances="by_arm")
    grid = [(m1, m0) for m1 in counts for m0 in counts]
    model.fit(trial, covariates=COVARIATES.split(), strata=grid, **ROLES)
    figure, axes = pyplot.subplots(1, 3, figsize=(13, 4), layout="constrained")
    model.plot_surface(ax=axes[0])
    model.plot_dissociative(ax=axes[1])
    model.plot_associative(340, ax=axes[2])
    figure.savefig(path, dpi=75)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=PUBLIC_DATA / "actg175" / "ACTG175.txt")
    parser.add_argument("--figure", help="where to save the picture")
    arguments = parser.parse_args()
    trial = patients(arguments.file)
    print(f"{len(trial)} patients, {trial.arms.sum()} treated. Estimate (se), in cells/mm^3.\n")
    print_header("nuisances", "correlation", "bandwidth / sd", *STRATA)
    cases = [(0.5, 0.25, "pooled"), (0.5, 0.5, "pooled")]
    for correlation, width, nuisances in cases + [(r, 0.25, "by_arm") for r in (0.5, 0, -0.5)]:
        effects = fit(trial, STRATA, correlation, width, nuisances).effects_
        cells = (f"{row.estimate:.1f} ({row.se:.1f})" for row in effects.itertuples())
        print_row(nuisances, correlation, width, *cells)
    if arguments.figure:
        draw_figure(trial, arguments.figure)
