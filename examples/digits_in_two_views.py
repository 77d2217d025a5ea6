"""
Aligning two views of the digits
================================

Some digits are known by their pixels, and others only by the activations of a random layer. The
two views share no image and no feature, and no label is used. Gromov-Wasserstein aligns them by the
distances within each.

The data are scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.sparse.csgraph import shortest_path
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

import otxp

rng = np.random.default_rng(0)
images, digits = load_digits(return_X_y=True)
first, second = np.split(rng.permutation(len(images))[:1200], 2)
pixels = images[first]
activations = np.maximum((images[second] - 5) @ rng.normal(size=(64, 256)), 0)

# %%
# Straight distances in many dimensions are all much alike. Paths along near neighbours tell the
# classes apart better. Each view is scaled to a mean distance of 1.


def distances(points):
    paths = shortest_path(kneighbors_graph(points, 10, mode="distance"), directed=False)
    paths = np.minimum(paths, paths[np.isfinite(paths)].max())
    return paths / paths.mean()


solution = otxp.gromov_wasserstein(distances(pixels), distances(activations), eps=0.003, tol=1e-3)
partners = second[solution.top_k(1)[0][:, 0]]
print(f"{np.mean(digits[partners] == digits[first]):.0%} have a partner of their own class")

# %%
# The plan's mass by class shows what distances alone cannot do: classes that lie alike among the
# others may be swapped as a whole. Another sample can swap other ones.

by_class = np.eye(10)[digits[first]].T @ solution.apply(np.eye(10)[digits[second]])
figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.8), layout="constrained")
left.imshow(by_class, cmap="Blues")
left.set(xlabel="class, by activations", ylabel="class, by pixels", title="mass of the plan")
left.set(xticks=range(10), yticks=range(10))
pairs = np.stack([images[first[:32]], images[partners[:32]]]).reshape(2, 4, 8, 8, 8)
spaced = np.pad(pairs.transpose(1, 0, 3, 2, 4).reshape(4, 16, 64), [(0, 0), (3, 3), (0, 0)])
right.imshow(spaced.reshape(-1, 64), cmap="gray_r")
right.set(title="images, each above its partner", xticks=[], yticks=[])
plt.show()
