"""
The barycenter of some graphs
=============================

Six rings differ in their sizes, their numbering and a few stray edges. Their Gromov-Wasserstein
barycenter keeps what they have in common, from the lengths of shortest paths alone.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.sparse.csgraph import shortest_path

import otxp

rng = np.random.default_rng(0)


def noisy_ring(n):
    edges = np.roll(np.eye(n), 1, axis=1)
    starts = rng.choice(n, 3, replace=False)
    edges[starts, (starts + rng.integers(2, 4, 3)) % n] = 1
    shuffle = rng.permutation(n)
    return np.maximum(edges, edges.T)[shuffle][:, shuffle]


graphs = [noisy_ring(n) for n in (16, 18, 19, 21, 22, 25)]
paths = [shortest_path(graph) for graph in graphs]
spaces = [lengths / lengths.max() for lengths in paths]

# %%
# The barycenter is a matrix of lengths too. It is closer to the graphs, on average, than they are
# to each other.

mean = otxp.gromov_barycenter(spaces, size=16)
between = otxp.pairwise_gromov_wasserstein(spaces)[np.triu_indices(len(spaces), 1)]
to_mean = otxp.pairwise_gromov_wasserstein([mean], spaces)
print(
    f"mean energy {between.mean():.4f} between the graphs, and {to_mean.mean():.4f} to their mean"
)

# %%
# To make it a graph, each node is joined to its two nearest. All are drawn by classical scaling,
# which places the nodes in the plane so that their distances are about those lengths.

nearest = np.argsort(mean + np.diag(np.full(len(mean), np.inf)), axis=1)[:, :2]
mean_graph = np.eye(len(mean))[nearest].sum(axis=1)


def draw(ax, graph, lengths, colour):
    centring = np.eye(len(lengths)) - 1 / len(lengths)
    values, vectors = np.linalg.eigh(-centring @ lengths**2 @ centring)
    at = vectors[:, -2:] * np.sqrt(values[-2:])
    ax.plot(*at[np.argwhere(graph)].T, color="0.6", linewidth=0.8, zorder=0)
    ax.scatter(*at.T, color=colour, s=20)
    ax.set(aspect="equal")
    ax.axis("off")


_, axes = plt.subplot_mosaic("abcMM;defMM", figsize=(9, 3.8), layout="constrained")
for name, graph, lengths in zip("abcdef", graphs, spaces, strict=True):
    draw(axes[name], graph, lengths, "C0")
draw(axes["M"], mean_graph, mean, "C1")
axes["M"].set(title="their barycenter")
plt.show()
