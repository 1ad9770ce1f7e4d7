"""Add replicates to the causal suite's saved results, or print its tables.

Replicate r of a design is the same data for every method. Each is saved as it finishes, so a run
can be stopped, and a later one with more --replicates computes only what is missing. Several
processes can add to one file if each has its own --share. Every fit uses one thread.

The method "released" is the default of version 0.1.0: run it where that version is installed.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import streamsvd as ss
from bench.causal_suite.doses import DOSE_DESIGNS
from bench.causal_suite.peer import econml
from bench.causal_suite.strata import STRATUM_DESIGNS
from bench.causal_suite.tables import SAVED, markdown
from streamsvd.causal import BiasWarning, RLearner

DESIGNS = DOSE_DESIGNS | STRATUM_DESIGNS
FIELDS = ["method", "design", "rows", "replicate", "point", "error", "se", "warned"]


def default(design, rows, random_state):
    return design.estimate(rows, random_state=random_state)


def released(design, rows, random_state):
    if hasattr(RLearner(0), "nuisance_features"):
        raise SystemExit("The method 'released' needs streamsvd 0.1.0, and this is a later one.")
    return default(design, rows, random_state)


METHODS = {method.__name__: method for method in (default, released, econml)}


def simulate(path, method, names, n, replicates, seconds):
    """Replicates go round the designs, so a run that is stopped leaves them level."""
    deadline = time.monotonic() + seconds
    done = set(pd.read_csv(path)[FIELDS[:4]].itertuples(index=False, name=None))
    names = [name for name in names if method != "econml" or name in DOSE_DESIGNS]
    wanted = [(method, name, n, replicate) for replicate in replicates for name in names]
    missing = [key for key in wanted if key not in done]
    while missing and time.monotonic() < deadline:
        lines = replicate_lines(*missing.pop(0))
        with path.open("a") as file:  # one write, so that processes do not mix their lines
            file.write(lines)
    return len(missing)


def replicate_lines(method, name, n, replicate):
    design = DESIGNS[name]
    rows = design.draw(n, np.random.default_rng([replicate, n]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = METHODS[method](design, rows, replicate)
    warned = int(any(warning.category is BiasWarning for warning in caught))
    return "".join(
        f"{method},{name},{n},{replicate},{point},{error:.4g},{se:.4g},{warned}\n"
        for point, (error, se) in enumerate(
            zip(found.estimate - design.truth, found.se, strict=True)
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help=", ".join(DESIGNS))
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--replicates", type=int, default=0, help="how many to have in all")
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no fit after this")
    parser.add_argument(
        "--share", type=int, nargs=2, default=(1, 1), metavar=("I", "N"), help="as process I of N"
    )
    parser.add_argument("--method", choices=METHODS, default="default")
    parser.add_argument("--results", type=Path, default=SAVED)
    arguments = parser.parse_args()
    if unknown := set(arguments.designs) - set(DESIGNS):
        parser.error(f"no such design: {', '.join(unknown)}")
    names = arguments.designs or list(DESIGNS)
    if not arguments.results.exists():
        arguments.results.write_text(",".join(FIELDS) + "\n")
    if arguments.replicates:
        own = range(arguments.share[0] - 1, arguments.replicates, arguments.share[1])
        with ss.config(progress=False, threads=1), threadpool_limits(1):
            left = simulate(
                arguments.results, arguments.method, names, arguments.rows, own, arguments.seconds
            )
        print(f"{left} fits are left.")
        return
    print(markdown(arguments.results, names))


if __name__ == "__main__":
    main()
