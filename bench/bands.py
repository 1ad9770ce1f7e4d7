"""Coverage of uniform bands and contrasts, and the size of tests, under default tuning.

python -m bench.bands                         # the tables, from saved replicates
python -m bench.bands --replicates 400 curve  # first bring a design up to that many
python -m bench.bands --speed                 # time `effect` beside the fit
"""

import argparse
import json
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

from bench.causal_suite.strata import STRATUM_DESIGNS, StratumDesign
from bench.harness import RESULTS
from bench.thesis.dose_designs import BETA, DISCOUNT, FERTILISER, Design
from streamsvd.causal import RLearner

SAVED = RESULTS / "bands.json"
ROWS = 2000
HYPOTHESES = ("no effect", "linear", "no heterogeneity")


def _units(n_clusters, n, rng):
    """A confounded dose and uneven noise. Clusters share half the variance of both."""
    cluster = np.arange(n) % n_clusters if n_clusters else np.arange(n)
    shared_dose, shared_noise = rng.normal(size=(2, cluster.max() + 1))[:, cluster]
    x, w, site = rng.random(n), rng.normal(size=n), rng.integers(2, size=n)
    latent = x - 0.5 + 0.4 * w + (shared_dose + rng.normal(size=n)) / 2**0.5
    t = 1 / (1 + np.exp(-latent))
    noise = (0.2 + 0.2 * t) * (shared_noise + rng.normal(size=n)) / 2**0.5
    return {"x": x, "w": w, "site": site, "cluster": cluster, "t": t, "y": np.sin(w) + x + noise}


def _design(response, modifiers, n_clusters=0):
    roles = {"modifiers": modifiers, "confounders": ["x", "w"], "categorical": "site"}
    roles |= {"cluster": "cluster"} if n_clusters else {}
    points = pd.DataFrame({"x": [0.2, 0.5, 0.8], "site": [0, 1, 0]})[: 3 if modifiers else 1]
    return Design(partial(_units, n_clusters), response, 0.5, roles, points)


def _curve(rows):
    return np.sin(3 * rows.t)


# Each design, and the hypotheses that are true in it.
DOSE_DESIGNS = {
    "nothing": (_design(lambda rows: 0 * rows.t, ["x", "site"]), HYPOTHESES),
    "lines": (_design(lambda rows: (1 + rows.x) * rows.t, ["x"]), ["linear"]),
    "curve": (_design(_curve, []), []),
    "shared_curve": (_design(_curve, ["x", "site"]), ["no heterogeneity"]),
    "30_clusters": (_design(lambda rows: rows.t, ["x"], 30), HYPOTHESES[1:]),
    "200_clusters": (_design(lambda rows: 0 * rows.t, ["site"], 200), HYPOTHESES),
    "beta": (BETA, []),
    "fertiliser": (FERTILISER, []),
    "discount": (DISCOUNT, []),
}


class GridOfStrata(StratumDesign):
    @property
    def strata(self):
        values = np.linspace(self.values[0], self.values[-1], 4)
        return [(m1, m0) for m1 in values for m0 in values]


PCE_DESIGNS = {
    name: GridOfStrata(**vars(STRATUM_DESIGNS[name])) for name in ("pce_linear", "pce_lognormal")
}


def covers(found, truth):
    known = found.se.to_numpy() > 0
    return bool(((found.lower <= truth) & (truth <= found.upper))[known].all())


def dose_replicate(design, rng):
    """The bands are over the design's points, at 25 doses from the 5th to the 95th percentile."""
    rows = design.draw(ROWS, rng)
    model = design.fit(RLearner(design.reference), rows)
    points = design.points.drop(columns="t", errors="ignore").drop_duplicates()
    grid = np.linspace(*rows.t[rows.t > 0].quantile([0.05, 0.95]), 25)
    asked = points.merge(pd.DataFrame({"t": grid}), how="cross")
    step = 1e-6 * np.ptp(grid)
    slopes = (design.effects(asked.assign(t=asked.t + step)) - design.effects(asked)) / step
    return {
        "band": covers(model.effect(asked, uniform=True), design.effects(asked)),
        "slope band": covers(model.slope(asked, uniform=True), slopes),
        "pointwise as a band": covers(model.effect(asked), design.effects(asked)),
    } | (model.tests().p_value < 0.05).to_dict()


def pce_replicate(design, rng):
    model, truth = design.fit(design.draw(ROWS, rng)), design.truth
    return {
        "band": covers(model.effect(uniform=True), truth),
        "pointwise as a band": covers(model.effect(), truth),
        "far contrast": covers(model.contrast(*design.strata[::15]), truth[0] - truth[15]),
        "near contrast": covers(model.contrast(*design.strata[5:7]), truth[5] - truth[6]),
    }


def add_replicates(results, name, count):
    """Replicate r of a design always has the same seed."""
    found = results.setdefault(name, {"replicates": 0})
    for seed in range(found["replicates"], count):
        rng = np.random.default_rng([seed, *name.encode()])
        if name in PCE_DESIGNS:
            outcomes = pce_replicate(PCE_DESIGNS[name], rng)
        else:
            outcomes = dose_replicate(DOSE_DESIGNS[name][0], rng)
        for key, outcome in (outcomes | {"replicates": 1}).items():
            found[key] = found.get(key, 0) + int(outcome)
        SAVED.write_text(json.dumps(results, indent=1) + "\n")


def table(results, names):
    """A test's rate is in bold where its hypothesis is true."""
    counts = pd.DataFrame({name: results[name] for name in names if name in results}).T
    lines = [["design", *counts], ["---"] * (1 + counts.shape[1])]
    for name, row in counts.iterrows():
        true = DOSE_DESIGNS[name][1] if name in DOSE_DESIGNS else []
        rates = (row / row.replicates).drop("replicates").map("{:.1%}".format).replace("nan%", "-")
        cells = [f"**{rate}**" if key in true else rate for key, rate in rates.items()]
        lines.append([name, f"{row.replicates:.0f}", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def speed():
    """CPU seconds with 20 modifiers and 100,000 rows."""
    rng, n = np.random.default_rng(0), 100_000
    rows = pd.DataFrame(rng.random((n, 20))).add_prefix("x")
    roles = {"outcome": "y", "treatment": "t", "modifiers": list(rows)}
    rows["t"] = rng.random(n)
    rows["y"] = rows.t * rows.x0 + np.sin(3 * rows.t) * rows.x1 + rng.normal(0, 0.5, n)
    model = RLearner(0.5)
    model.fit(rows[:5000], **roles).effect(rows[:10])  # loads the kernels
    for name, work in {
        "fit": lambda: model.fit(rows, **roles),
        "effect at each row's dose": lambda: model.effect(rows),
        "effect at one dose": lambda: model.effect(rows, 0.7),
        "uniform band at each row's dose": lambda: model.effect(rows, uniform=True),
    }.items():
        start = time.process_time()
        work()
        print(f"{name}: {time.process_time() - start:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=[*DOSE_DESIGNS, *PCE_DESIGNS])
    parser.add_argument("--replicates", type=int, default=0)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if options.speed:
        return speed()
    results = json.loads(SAVED.read_text()) if SAVED.exists() else {}
    for name in options.designs if options.replicates else []:
        add_replicates(results, name, options.replicates)
    print(table(results, DOSE_DESIGNS), table(results, PCE_DESIGNS), sep="\n\n")


if __name__ == "__main__":
    main()
