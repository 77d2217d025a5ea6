"""
Distances between digits
========================

A digit is a cloud of ink. The Wasserstein distance between two of them says how far the ink must
move, while the Euclidean distance between their pixels only sees where they overlap.
`otxp.pairwise_wasserstein_distance` takes clouds of any sizes, and solves all pairs in one call.

The data are scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import otxp

# %%
# We label 150 digits by their nearest neighbour among five known ones of each class. Each cloud has
# one point for each pixel with ink, and the ink as its weight.

data, rng = load_digits(), np.random.default_rng(0)
order = rng.permutation(len(data.images))
known = np.concatenate([order[data.target[order] == digit][:5] for digit in range(10)])
unknown = order[~np.isin(order, known)][:150]


def as_clouds(images):
    """The points about their centre of mass, and their weights."""
    points, weights = [np.argwhere(x) for x in images], [x[x > 0] for x in images]
    return [x - w @ x / w.sum() for x, w in zip(points, weights, strict=True)], weights


def centred_distances(images, others):
    (x, a), (y, b) = as_clouds(images), as_clouds(others)
    return otxp.pairwise_wasserstein_distance(x, y, a=a, b=b)


def pixel_distances(images, others):
    return cdist(images.reshape(len(images), -1), others.reshape(len(others), -1))


# %%
# These digits have been fitted to their frames, and there the Euclidean distance wins. It depends
# on that fit: moving each digit by up to a pixel ruins it. A cloud can be centred exactly, so its
# distances are the same wherever the digit stands.

framed = np.pad(data.images, ((0, 0), (1, 1), (1, 1)))
moved = np.stack([np.roll(x, rng.integers(-1, 2, 2), (0, 1)) for x in framed])
nearest = {
    "Wasserstein": centred_distances(moved[unknown], moved[known]).argmin(1),
    "Euclidean, moved": pixel_distances(moved[unknown], moved[known]).argmin(1),
    "Euclidean, in place": pixel_distances(framed[unknown], framed[known]).argmin(1),
}
rows = {"unknown": moved[unknown]}
for name, index in nearest.items():
    accuracy = np.mean(data.target[known[index]] == data.target[unknown])
    print(f"{name:20} {accuracy:.0%} right")
    rows[f"{name}\n{accuracy:.0%} right"] = (framed if "place" in name else moved)[known[index]]

# %%
# The first unknown digits, and below each its nearest neighbours.

_, ax = plt.subplots(figsize=(8, 3), layout="constrained")
ax.imshow(np.vstack([np.hstack(images[:10]) for images in rows.values()]), cmap="gray_r")
ax.set(xticks=[], yticks=10 * np.arange(len(rows)) + 4.5, yticklabels=list(rows))
plt.show()
