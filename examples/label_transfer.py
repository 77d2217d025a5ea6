"""
Carrying labels to another sample
=================================

Labelled digits were scanned upright, and unlabelled ones slanted and fainter. A transport plan
between the two samples carries the labels across, also to images that it has never seen.

The data are scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import affine_transform
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import otxp

# %%
# The three parts share no image. We make the slant and the fading ourselves.

images, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(images))
images, digits = images[order], digits[order]
shear = [[1, 0, 0], [0, 1, 0], [0, 0.35, 1]]
slanted = affine_transform(images.reshape(-1, 8, 8), shear, offset=(0, 0, -1.2), order=1)
slanted = 0.5 * slanted.reshape(-1, 64) + 2
known, seen, held_out = np.split(np.arange(len(images)), [700, 1400])

# %%
# ``relative`` states eps without knowing the scale of the costs. ``project`` averages the labels
# over each image's partners, and ``at`` does so for new images.

cloud = otxp.PointCloud(slanted[seen], images[known])
solution = otxp.sinkhorn(cloud, eps=0.02, relative="std")
labels = np.eye(10)[digits[known]]
nearest = cdist(slanted[held_out], images[known]).argmin(1)
guesses = {
    "transport, seen": (solution.project(labels).argmax(1), seen),
    "transport, held out": (solution.project(labels, at=slanted[held_out]).argmax(1), held_out),
    "nearest neighbour, held out": (digits[known][nearest], held_out),
}
for name, (guess, part) in guesses.items():
    print(f"{name:28} {np.mean(guess == digits[part]):.1%} right")

# %%
# ``top_k`` shows the evidence: each row has a slanted image, where it goes, and its main partners.

partners, masses = solution.top_k(4)
moved = solution.transport()
_, axes = plt.subplots(4, 6, figsize=(6, 4.6), layout="constrained")
for k, row in enumerate(axes):
    pictures = [slanted[seen][k], moved[k], *images[known][partners[k]]]
    titles = ["slanted", "moved", *(f"{share:.0%}" for share in masses[k] * len(seen))]
    for ax, picture, title in zip(row, pictures, titles, strict=True):
        ax.imshow(picture.reshape(8, 8), cmap="gray_r", vmin=0, vmax=16)
        ax.set(title=title, xticks=[], yticks=[])
plt.show()
