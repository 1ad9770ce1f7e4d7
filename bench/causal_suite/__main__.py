"""Add replicates to the causal suite's saved results, and print its tables.

Replicate r of a design is the same data for every method. Each is saved as it finishes, so a run
can be stopped, and a later one with more --replicates computes only what is missing.
"""

import argparse
import csv
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import streamsvd as ss
from bench.causal_suite.doses import DOSE_DESIGNS
from bench.causal_suite.peer import econml
from bench.causal_suite.strata import STRATUM_DESIGNS
from bench.harness import RESULTS
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.causal import BiasWarning

DESIGNS = DOSE_DESIGNS | STRATUM_DESIGNS
FIELDS = ["method", "design", "rows", "replicate", "point", "error", "se", "warned"]


def default(design, rows, random_state):
    return design.estimate(rows, random_state=random_state)


def plain(design, rows, random_state):
    """The options that give the models of version 0.1.0."""
    options = {"nuisance_features": False, "average": "weighted", "n_folds": 5}
    options = {"nuisances": "by_arm"} if design in STRATUM_DESIGNS.values() else options
    return design.estimate(rows, random_state=random_state, **options)


METHODS = {method.__name__: method for method in (default, plain, econml)}


def simulate(path, method, names, n, replicates):
    """Replicates go round the designs, so a run that is stopped leaves them level."""
    if not path.exists():
        path.write_text(",".join(FIELDS) + "\n")
    done = set(pd.read_csv(path)[FIELDS[:4]].itertuples(index=False, name=None))
    wanted = [(method, name, n, replicate) for replicate in range(replicates) for name in names]
    for key in wanted:
        design, replicate = DESIGNS[key[1]], key[3]
        if key in done or (method == "econml" and key[1] in STRATUM_DESIGNS):
            continue
        rows = design.draw(n, np.random.default_rng([replicate, n]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = METHODS[method](design, rows, replicate)
        warned = int(any(warning.category is BiasWarning for warning in caught))
        points = enumerate(zip(found.estimate - design.truth, found.se, strict=True))
        with path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [*key, point, f"{error:.4g}", f"{se:.4g}", warned] for point, (error, se) in points
            )


def paired_ratio(ours, other, column):
    """Of root mean squares, on the replicates that both have."""
    both = ours.merge(other, on=["replicate", "point"], suffixes=("", "_other"))
    if both.empty:
        return "-"
    ratio = np.sqrt((both[column] ** 2).mean() / (both[f"{column}_other"] ** 2).mean())
    return f"{ratio:.2f} ({both.replicate.nunique()})"


def report(results, names):
    """A missing interval counts as one that does not cover."""
    print_header(
        "design", "rows", "replicates", "coverage", "bias / se", "error", "warned",
        "error / EconML's", "se / plain",
    )  # fmt: skip
    for name in names:
        for n, runs in results[results.design == name].groupby("rows"):
            ours, peer, before = (runs[runs.method == m] for m in ("default", "econml", "plain"))
            if ours.empty:
                continue
            means = ours.groupby("point")[["error", "se"]].mean()
            print_row(
                name,
                f"{n:,}",
                ours.replicate.nunique(),
                f"{(ours.error.abs() <= 1.96 * ours.se).mean():.0%}",
                f"{(means.error / means.se).abs().max():.2f}",
                f"{np.sqrt((ours.error**2).mean()):.3f}",
                f"{ours.warned.mean():.0%}",
                paired_ratio(ours, peer, "error"),
                paired_ratio(ours, before, "se"),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help=", ".join(DESIGNS))
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--replicates", type=int, default=0, help="how many to have in all")
    parser.add_argument("--method", choices=METHODS, default="default")
    parser.add_argument("--results", type=Path, default=RESULTS / "causal_suite.csv")
    arguments = parser.parse_args()
    if unknown := set(arguments.designs) - set(DESIGNS):
        parser.error(f"no such design: {', '.join(unknown)}")
    names = arguments.designs or list(DESIGNS)
    with ss.config(progress=False, threads=1):
        simulate(arguments.results, arguments.method, names, arguments.rows, arguments.replicates)
    for title, set_aside in (("Used in tuning", False), ("Set aside", True)):
        print(f"\n{title}\n")
        chosen = [name for name in names if DESIGNS[name].set_aside == set_aside]
        report(pd.read_csv(arguments.results), chosen)


if __name__ == "__main__":
    main()
