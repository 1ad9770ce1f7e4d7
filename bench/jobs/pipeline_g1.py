"""The main job."""

from functools import partial

from bench import graphs, pipeline

TITLE = "G1 from text to 10 clusters, whole process"
TARGETS = {"Polars + SciPy + scikit-learn": 2}
ROUNDS = 3
CONTENDERS = {
    "streamsvd": partial(pipeline.command, "G1"),
    "streamsvd, 1 GB limit": partial(pipeline.command, "G1", "--memory-limit", "1GB"),
    "Polars + SciPy + scikit-learn": partial(pipeline.in_memory, "G1"),
}
prepare = partial(graphs.text_file, "G1")


def score(contender):
    return pipeline.agreement(graphs.model("G1"))
