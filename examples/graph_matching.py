"""
Matching a graph with its relabelled copy
=========================================

The nodes of a graph are shuffled, and Gromov-Wasserstein finds the shuffle from the lengths of
shortest paths alone.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import Delaunay

import otxp

rng = np.random.default_rng(0)
n = 60
places = rng.random((n, 2))
edges = np.zeros((n, n))
for triangle in Delaunay(places).simplices:
    edges[triangle, np.roll(triangle, 1)] = edges[np.roll(triangle, 1), triangle] = 1
shuffle = rng.permutation(n)
shuffled = edges[shuffle][:, shuffle]

# %%
# Exact steps match the nodes one to one. An energy of 0 proves that all distances are kept, so that
# no other start could do better.

cx, cy = shortest_path(shuffled), shortest_path(edges)
exact = otxp.gromov_wasserstein(cx, cy, eps=0)
found = exact.assignment()
print(f"energy {exact.value_quadratic:.3f}; {np.sum(found == shuffle)} of {n} nodes are right")

# %%
# The copy has no places of its own, so it is first drawn on a circle. Each node has the colour of
# its partner, and is then drawn in the partner's place.

angles = 2 * np.pi * np.arange(n) / n
pictures = {
    "the graph": (edges, places, places[:, 0]),
    "its copy": (shuffled, np.column_stack([np.cos(angles), np.sin(angles)]), places[found, 0]),
    "the copy, matched": (shuffled, places[found], places[found, 0]),
}
_, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
for ax, (title, (graph, at, colours)) in zip(axes, pictures.items(), strict=True):
    ax.plot(*at[np.argwhere(np.triu(graph))].T, color="0.7", linewidth=0.6, zorder=0)
    ax.scatter(*at.T, c=colours, s=30)
    ax.set(title=title, aspect="equal")
    ax.axis("off")
plt.show()
