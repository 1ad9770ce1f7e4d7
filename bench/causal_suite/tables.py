"""The causal suite's saved replicates, as the manual's tables."""

import numpy as np
import pandas as pd

from bench.causal_suite.doses import DOSE_DESIGNS
from bench.causal_suite.strata import STRATUM_DESIGNS
from bench.harness import RESULTS

SAVED = RESULTS / "causal_suite.csv"
ESTIMATORS = {"The R-learner": DOSE_DESIGNS, "Loc.PCE": STRATUM_DESIGNS}
# A heading, the other method, and the column of which the ratio is taken.
RATIOS = [("error / EconML's", "econml", "error"), ("width / 0.1.0's", "released", "se")]


def markdown(path=SAVED, names=None):
    """For each estimator, a table of the designs used in tuning and one of those set aside."""
    results, parts = pd.read_csv(path), []
    for estimator, designs in ESTIMATORS.items():
        for title, set_aside in (("used in tuning", False), ("set aside", True)):
            rows = [
                cells(name + " (additive)" * design.additive, n, runs)
                for name, design in designs.items()
                if design.set_aside == set_aside and (not names or name in names)
                for n, runs in results[results.design == name].groupby("rows")
                if (runs.method == "default").any()
            ]
            if rows:
                parts += [f"### {estimator}: designs {title}", table(rows)]
    return "\n\n".join(parts)


def cells(label, n, runs):
    """A missing interval counts as one that does not cover."""
    ours = runs[runs.method == "default"]
    means = ours.groupby("point")[["error", "se"]].mean()
    return {
        "design": label,
        "rows": f"{n:,}",
        "replicates": str(ours.replicate.nunique()),
        "coverage": f"{(ours.error.abs() <= 1.96 * ours.se).mean():.0%}",
        "bias / se": f"{(means.error / means.se).abs().max():.2f}",
        "error": f"{np.sqrt((ours.error**2).mean()):.3f}",
        "warned": f"{ours.warned.mean():.0%}",
    } | {
        heading: paired_ratio(ours, runs[runs.method == method], column)
        for heading, method, column in RATIOS
    }


def paired_ratio(ours, other, column):
    """Of root mean squares, on the replicates that both have."""
    both = ours.merge(other, on=["replicate", "point"], suffixes=("", "_other"))
    if both.empty:
        return "-"
    ratio = np.sqrt((both[column] ** 2).mean() / (both[f"{column}_other"] ** 2).mean())
    return f"{ratio:.2f} ({both.replicate.nunique()})"


def table(rows):
    headings = [heading for heading in rows[0] if any(row[heading] != "-" for row in rows)]
    lines = [headings, ["---"] * len(headings), *([row[h] for h in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
