"""The table and the chart with which the performance page opens, from the saved results."""

from typing import NamedTuple

from bench.tables import by_case, number, saved


class Headline(NamedTuple):
    """A case of a job, with our run and the peer's named by how their names start.

    Without names, they are the case's first run and the fastest peer. `quality` is a measure that
    both runs have. The README shows the lines that are `in_readme`.
    """

    task: str
    job: str
    case: str = ""
    quality: str | None = None
    ours: str | None = None
    peer: str | None = None
    in_readme: bool = False


HEADLINES = [
    Headline("20 million edges, text to 10 clusters", "pipeline_g1", "", "ARI", in_readme=True),
    Headline("200 million edges, the same under 1 GB", "pipeline_g2", "", "ARI", in_readme=True),
    Headline("1,500 communities of uneven sizes", "communities_c1", "", "ARI", in_readme=True),
    Headline("The same, beside Leiden", "communities_c1", "", "ARI", peer="igraph", in_readme=True),
    Headline("10 eigenvectors, block model", "solve"),
    Headline(
        "16 eigenvectors, nearest-neighbour graph",
        "hard_spectra",
        "nearest neighbours, k = 16",
        in_readme=True,
    ),
    Headline("128 eigenvectors, pubmed (real)", "hard_spectra", "pubmed (set aside), k = 128"),
    Headline("16 eigenvectors, pubmed (real)", "hard_spectra", "pubmed (set aside), k = 16"),
    Headline("16 eigenvectors, wiki-vote (real)", "hard_spectra", "wiki-vote (set aside), k = 16"),
    Headline("10 eigenvectors, 1,000 nodes", "corners", "1,000 nodes"),
    Headline("20 singular vectors, 3.2 GB Zarr array", "dense_svd", in_readme=True),
    Headline("PCA, dense 100,000 x 1,000", "pca", "dense 100,000 x 1,000 float32"),
    Headline("PCA of 500,000 cells, under 1 GB", "single_cell", in_readme=True),
    Headline(
        "Completing 10 million ratings", "completion_10m", "", "rmse", ours="streamsvd, defaults"
    ),
    Headline("Top-10 model, 10 million clicks", "recommend_10m", "", "recall", peer="implicit, t"),
    Headline(
        "Top-10 model, lastfm (real)", "recommend_public", "lastfm-plays", "recall", peer="imp"
    ),
    Headline("Dose curve, a million rows", "r_learner", ours="streamsvd, all", in_readme=True),
    Headline("Dose curve, a million fixed effects", "r_learner_panel", "10,000,000 rows"),
    Headline("A pass over a CSV table", "table_fold", "5 million rows of CSV"),
]


def runs(line):
    rows = by_case(saved(line.job))[line.case]
    ours = next(row for row in rows if row["contender"].startswith(line.ours or ""))
    peers = [
        row
        for row in rows
        if row["contender"].startswith(line.peer or "")
        and not row["contender"].startswith("streamsvd")
    ]
    return ours, min(peers, key=lambda row: row["seconds"])


def table(for_readme=False):
    lines = [
        "| task | streamsvd | peer | speed | quality, ours / peer's |",
        "|---|--:|---|--:|---|",
    ]
    for line in HEADLINES:
        if for_readme and not line.in_readme:
            continue
        ours, peer = runs(line)
        name, quality = line.quality, ""
        if name:
            quality = (
                f"{name.replace('rmse', 'RMSE')} {float(ours[name]):.3f} / {float(peer[name]):.3f}"
            )
        cells = (
            line.task,
            f"{number(ours['seconds'])}\N{NO-BREAK SPACE}s",
            f"{peer['contender']}: {number(peer['seconds'])}\N{NO-BREAK SPACE}s",
            f"{peer['seconds'] / ours['seconds']:.2g}x",
            quality,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(path):
    from matplotlib.figure import Figure

    pairs = [runs(line) for line in HEADLINES]
    ratios = [peer["seconds"] / ours["seconds"] for ours, peer in pairs]
    figure = Figure(figsize=(8.5, 0.28 * len(pairs) + 0.8), layout="constrained")
    axes, places = figure.subplots(), range(len(pairs))
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, (_, peer), ratio in zip(places, pairs, ratios, strict=True):
        label = f"{ratio:.2g}x {peer['contender']}"
        axes.text(max(ratio, 1) * 1.05, place, label, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16], ["1/4", "1/2", 1, 2, 4, 8, 16])
    axes.minorticks_off()
    axes.set_yticks(places, [line.task for line in HEADLINES], fontsize=9)
    axes.set(xlim=(0.9 * min(*ratios, 0.5), 12 * max(ratios)), ylim=(len(pairs) - 0.4, -0.6))
    axes.set_xlabel("the peer's time divided by streamsvd's")
    figure.savefig(path, dpi=100)
