"""
Pairs for flow matching
=======================

Flow matching learns a velocity along straight paths from noise to data. If each minibatch is paired
by transport, those paths are short and seldom cross, so the flow takes fewer steps to follow (Tong
and others, 2024; Pooladian and others, 2023).

The data are the colours of scikit-learn's photograph of a flower, from the Flickr account
vultilion, under CC BY 2.0.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image
from sklearn.neighbors import KNeighborsRegressor

import otxp

# %%
# Forty minibatches are paired at once. ``assign`` pairs exactly, so every point is used once. Pairs
# that are drawn from an entropic plan, by ``sinkhorn(...).sample``, repeat some and miss others.

rng = np.random.default_rng(0)
colours = load_sample_image("flower.jpg").reshape(-1, 3)[:, :2] / 64 - 2  # Red and green.
noise, data = rng.normal(size=(40, 128, 2)), rng.choice(colours, (40, 128))
partners = otxp.assign(otxp.PointCloud(noise, data))
batch = np.arange(40)[:, None]
pairings = {"at random": (noise, data), "by transport": (noise, data[batch, partners])}

# %%
# A nearest-neighbour regression stands in for the network. We follow its velocity in two steps, and
# measure how far the result is from fresh data.

fresh_noise, fresh_data = rng.normal(size=(1000, 2)), rng.choice(colours, 1000)
_, axes = plt.subplots(1, 2, figsize=(8, 4), layout="constrained", sharex=True, sharey=True)
for ax, (name, pairs) in zip(axes, pairings.items(), strict=True):
    start, end = (points.reshape(-1, 2) for points in pairs)
    x = fresh_noise
    for t in 0, 0.5:
        velocity = KNeighborsRegressor(20).fit(start + t * (end - start), end - start)
        x = x + 0.5 * velocity.predict(x)
    distance = otxp.wasserstein_distance(x, fresh_data, p=2)
    print(f"paired {name:13} distance from the data after two steps: {distance:.2f}")
    ax.plot(*np.stack([start[:128].T, end[:128].T], 1), color="gray", linewidth=0.4)
    ax.scatter(*end[:128].T, s=8)
    ax.set(title=f"paired {name}", xticks=[], yticks=[])
plt.show()
