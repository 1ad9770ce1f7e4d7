"""The main job on over 2^31 stored entries. It needs about 55 GB of disk."""

from functools import partial

from bench import graphs, pipeline

TITLE = "G3 from text to 10 clusters, whole process"

CONTENDERS = {
    "streamsvd, 4 GB limit": partial(pipeline.command, "G3", "--memory-limit", "4GB"),
}
prepare = partial(graphs.text_file, "G3")


def score(contender):
    return pipeline.agreement(graphs.model("G3"))
