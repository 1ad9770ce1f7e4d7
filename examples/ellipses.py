"""Embed a graph, and show how well each node's position is known."""

import streamsvd as ss
from streamsvd.inference import SpectralClustering, SpectralEmbedding

ss.datasets.BlockModel(n_nodes=2000, n_edges=100_000, n_blocks=2, tail=6).write("edges.txt")

graph = ss.read_edgelist("edges.txt")
embedding = SpectralEmbedding(n_components=2, random_state=0).fit(graph)
print(embedding.ellipses([0, 1, 2], level=0.95))

labels = SpectralClustering(2, random_state=0).fit_predict(graph)
embedding.plot(labels=labels).figure.savefig("ellipses.png", dpi=80)
