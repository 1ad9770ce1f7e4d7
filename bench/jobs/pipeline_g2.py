"""The main job on 200 million edges. The peer needs about 7 GB of memory."""

from functools import partial

from bench import graphs, pipeline

TITLE = "G2 from text to 10 clusters, whole process"
TARGETS = {"Polars + SciPy + scikit-learn": 1}
CONTENDERS = {
    "streamsvd, 1 GB limit": partial(pipeline.command, "G2", "--memory-limit", "1GB"),
    "streamsvd": partial(pipeline.command, "G2"),
    "Polars + SciPy + scikit-learn": partial(pipeline.in_memory, "G2"),
}
prepare = partial(graphs.text_file, "G2")


def score(contender):
    return pipeline.agreement(graphs.model("G2"))
