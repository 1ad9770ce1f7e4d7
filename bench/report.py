"""``python -m bench.report``: put the saved results into the manual, with their chart."""

import json
import re
from pathlib import Path

from bench.harness import RESULTS
from bench.limits import measuring
from bench.tables import by_case, markdown

DOCS = Path(__file__).parents[1] / "docs"
# A job's table stands between two comments that name it.
SLOT = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
CHARTED = {
    "product": "G1 product",
    "solve": "G1 solve",
    "cluster_store": "G1 store to clusters",
    "communities_c1": "C1 store to communities",
    "pipeline_g1": "G1 text to clusters",
    "pipeline_g2": "G2 text to clusters, in 1 GB",
    "dense_svd": "D1 solve, in 1 GB",
    "ingest": "ingest",
    "hard_spectra": "no gap",
    "corners": "solve",
    "dense_in_memory": "dense solve",
    "pca": "PCA",
    "table_fold": "table pass",
    "completion_10m": "completion",
    "r_learner": "R-learner",
}


def saved(job):
    return json.loads((RESULTS / f"{job}.json").read_text())


def table(slot):
    opening, job, closing = slot.groups()
    if job == "limits":
        return f"{opening}{measuring.markdown()}\n\n{closing}"
    result = saved(job)
    return f"{opening}**{result['title']}** (`{job}`)\n\n{markdown(result)}\n\n{closing}"


def speed_ups():
    """A label and the fastest peer's time over ours, for each case that has a peer."""
    for job, name in CHARTED.items():
        for case, (ours, *others) in by_case(saved(job)).items():
            peers = [row for row in others if not row["contender"].startswith("streamsvd")]
            best = min(peers, key=lambda row: row["seconds"])
            label = f"{name}, {case}" if case else name
            yield label, best["contender"], best["seconds"] / ours["seconds"]


def chart():
    from matplotlib.figure import Figure

    labels, peers, ratios = zip(*speed_ups(), strict=True)
    figure = Figure(figsize=(9, 0.23 * len(labels) + 0.8), layout="constrained")
    axes, places = figure.subplots(), range(len(labels))
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, peer, ratio in zip(places, peers, ratios, strict=True):
        axes.text(max(ratio, 1) * 1.05, place, f"{ratio:.2g}x {peer}", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16, 32], ["1/4", "1/2", 1, 2, 4, 8, 16, 32])
    axes.minorticks_off()
    axes.set_yticks(places, labels, fontsize=8)
    axes.set(xlim=(0.9 * min(*ratios, 0.5), 5 * max(ratios)), ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlabel("speed relative to the fastest peer")
    figure.savefig(DOCS / "img" / "performance.png", dpi=100)


def main():
    for page in DOCS.rglob("*.md"):
        page.write_text(SLOT.sub(table, page.read_text()))
    chart()


if __name__ == "__main__":
    main()
