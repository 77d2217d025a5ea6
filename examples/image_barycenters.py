"""
Averaging images
================

The mean of two images is a double exposure. Their barycenter under transport moves the mass
instead, and gives a shape in between.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit

import otxp

# %%
# An image is a histogram on a `otxp.Grid`, which never forms the cost between all pairs of pixels.

axis = np.linspace(-1, 1, 48)
row, column = np.meshgrid(axis, axis, indexing="ij")
ring = expit(30 * (0.12 - np.abs(np.hypot(row + 0.35, column + 0.35) - 0.4)))
u, v = np.abs(row - 0.35), np.abs(column - 0.35)
cross = expit(30 * (0.14 - np.minimum(u, v))) * expit(30 * (0.5 - np.maximum(u, v)))
images = np.stack([ring / ring.sum(), cross / cross.sum()])

# %%
# Each row of ``weights`` is one problem of a batch. By default `otxp.barycenter` takes out the blur
# that ``eps`` would cause.

shares = np.linspace(0, 1, 5)
weights = np.stack([1 - shares, shares], axis=1)
grid, options = otxp.Grid(axis, axis), {"weights": weights, "eps": 0.01, "tol": 1e-3}
averages = {
    "mean of pixels": np.tensordot(weights, images, 1),
    "debias=False": otxp.barycenter(grid, images, debias=False, **options),
    "barycenter": otxp.barycenter(grid, images, **options),
}

_, axes = plt.subplots(3, 5, figsize=(9, 5.6), layout="constrained")
for line, (name, pictures) in zip(axes, averages.items(), strict=True):
    line[0].set_ylabel(name)
    for ax, picture in zip(line, pictures, strict=True):
        ax.imshow(picture, cmap="Blues", vmin=0, vmax=1.2 * images.max())
        ax.set(xticks=[], yticks=[])
for ax, share in zip(axes[0], shares, strict=True):
    ax.set_title(f"{share:.0%} cross")
plt.show()
