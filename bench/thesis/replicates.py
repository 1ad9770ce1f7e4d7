"""What the causal simulations share: their command line, and a table row from replicates."""

import argparse
import time
import warnings

import numpy as np

import streamsvd as ss
from bench.thesis.two_blocks import print_header, print_row
from streamsvd.causal import BiasWarning, OverlapWarning


def main(description, parts):
    """Run the chosen `parts`: functions of the share of the usual replicates to draw."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--share", type=float, default=1.0, help="scales the replicates")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for category in (BiasWarning, OverlapWarning):
        warnings.simplefilter("ignore", category)
    with ss.config(progress=False, threads=1):
        for name in arguments.parts or parts:
            start = time.process_time()
            print(f"\n{parts[name].__doc__}\n")
            parts[name](arguments.share)
            print(f"\n({time.process_time() - start:.0f} CPU seconds)", flush=True)


def replicate(estimate, count):
    """`estimate(rng)` for `count` seeds. The same seeds serve every row of a table."""
    return [estimate(np.random.default_rng([seed, 1])) for seed in range(max(round(count), 2))]


def coverage_header(*labels, extra=()):
    print_header(*labels, "replicates", "coverage at each point", "largest bias", "sd", *extra)


def coverage_row(labels, frames, truth, extra=()):
    """An interval that is missing counts as one that does not cover."""
    estimate, lower, upper = (
        np.array([frame[name] for frame in frames]) for name in ("estimate", "lower", "upper")
    )
    covered = ((lower <= truth) & (truth <= upper)).mean(axis=0)
    spread, bias = np.nanstd(estimate, axis=0), np.nanmean(estimate, axis=0) - truth
    sds = f"{spread.min():.3f}-{spread.max():.3f}"
    print_row(*labels, len(frames), shares(covered), f"{np.abs(bias).max():.3f}", sds, *extra)


def shares(values):
    return " ".join(f"{value:.3f}".removeprefix("0") for value in values)
