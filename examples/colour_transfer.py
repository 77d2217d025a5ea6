"""
Recolouring a photograph
========================

A photograph's colours are a cloud of points in red, green and blue. Transport that cloud to the one
of another photograph, and the first takes on the second's palette.

The photographs are scikit-learn's samples, from the Flickr accounts danielbuechele (the temple) and
vultilion (the flower), under CC BY 2.0.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import otxp

# %%
# A thousand pixels from each describe the palettes well enough. A large ``eps`` keeps the sky
# smooth, where a small one would tear it between the flower's two main colours.

temple, flower = (
    load_sample_image(f"{name}.jpg") / np.float32(255) for name in ("china", "flower")
)
rng = np.random.default_rng(0)
x, y = (rng.choice(image.reshape(-1, 3), 1000, replace=False) for image in (temple, flower))
solution = otxp.sinkhorn(otxp.PointCloud(x, y), eps=0.05)

# %%
# The solution then says where any other colour goes, so it serves for all the pixels.

recoloured = solution.transport(temple.reshape(-1, 3)).reshape(temple.shape).clip(0, 1)

_, axes = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
pictures = {"source": temple, "palette": flower, "recoloured": recoloured}
for ax, (title, picture) in zip(axes, pictures.items(), strict=True):
    ax.imshow(picture)
    ax.set(title=title, xticks=[], yticks=[])
plt.show()
