"""
Averaging clouds
================

Three outlines, each sampled with its own number of points, share no grid. Their free barycenter is
a new cloud, whose points go wherever they are closest to all three.
"""

import matplotlib.pyplot as plt
import numpy as np

import otxp


def outline(count, radius):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return radius(angles)[:, None] * np.stack([np.sin(angles), np.cos(angles)], axis=1)


clouds = [
    outline(90, np.ones_like),
    outline(150, lambda t: 1 + 0.45 * np.cos(5 * t)) + np.array([12, 0]),
    outline(120, lambda t: 1 / np.maximum(abs(np.sin(t)), abs(np.cos(t)))) + np.array([6, 10]),
]

# %%
# Each row of ``weights`` is one problem of a batch. A barycenter lies at the weighted mean of the
# clouds' centres, so the results lay themselves out as a triangle.

weights = np.array([(i, j, 4 - i - j) for i in range(5) for j in range(5 - i)]) / 4
averages = otxp.free_barycenter(clouds, weights=weights, size=60)

_, ax = plt.subplots(figsize=(6, 5.4), layout="constrained")
for points, shares in zip(averages, weights, strict=True):
    ax.scatter(*points.T, s=6, color=0.8 * shares)
ax.set_aspect("equal")
ax.set_axis_off()
plt.show()
