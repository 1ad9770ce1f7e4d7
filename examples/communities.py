"""Find the communities of an edge list, without saying how many there are."""

from matplotlib import pyplot

import streamsvd as ss
from streamsvd.inference import SpectralClustering

ss.datasets.BlockModel(n_nodes=20_000, n_edges=200_000, n_blocks=6).write("edges.txt")

graph = ss.read_edgelist("edges.txt")
found = SpectralClustering("auto", random_state=0).fit(graph)
print(f"{found.n_clusters_} communities of sizes {found.cluster_sizes_}")
print(f"modularity {found.modularity_:.3f}, {found.n_unlabelled_} nodes unlabelled")
print(found.describe())
print(found.to_frame(details=True).head())

figure, axes = pyplot.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
found.plot_spectrum(axes[0])
found.plot_convergence(axes[1])
found.plot_blocks(axes[2])
figure.savefig("communities.png", dpi=80)
