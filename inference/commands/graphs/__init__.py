"""The commands that take a graph."""

from .clustering import cluster, demo
from .embedding import embed

__all__ = ["cluster", "demo", "embed"]
