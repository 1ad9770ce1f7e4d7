"""Communities of a graph that is many times the memory limit, beside one that fits in it."""

from functools import partial

from bench import lfr, pipeline

TITLE = "C1 and C2 from text to communities under a 1 GB limit, whole process"
GRAPHS = {"streamsvd, C1": "C1", "streamsvd, C2": "C2"}


def prepare():
    for name in GRAPHS.values():
        lfr.text_file(name)


def command(name):
    return pipeline.timed_command(lfr.text_file(name), lfr.N_LINES[name], "--memory-limit", "1GB")


def score(contender):
    return pipeline.agreement(lfr.MODELS[GRAPHS[contender]])


CONTENDERS = {contender: partial(command, name) for contender, name in GRAPHS.items()}
