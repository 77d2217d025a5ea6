"""
Sorting is transport
====================

On a line, under the squared distance, the cheapest plan never lets two paths cross. So transport to
any increasing targets sorts the input, and a blurred plan gives ranks that have derivatives. This
is Proposition 2 of Cuturi, Teboul and Vert (2019), arXiv:1905.11885, step by step.
"""

import matplotlib.pyplot as plt
import numpy as np

import otxp
import otxp.plot

# %%
# Take four values, four increasing targets and the squared distance. Every point has mass 1 / n.

x = np.array([6.5, 0.4, 1.5, 3.8])
y = np.array([0.4, 2.025, 3.65, 5.275])
n, C = len(x), (x[:, None] - y) ** 2
exact, blurred = otxp.emd(C).plan, otxp.sinkhorn(C, eps=2.0).plan

_, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
otxp.plot.cost(C, ax=axes[0]).set_title("cost")
otxp.plot.plan(exact, ax=axes[1]).set_title("exact plan")
otxp.plot.plan(blurred.round(3), ax=axes[2]).set_title("eps = 2")

# %%
# The exact plan is a permutation: it sends the k-th smallest value to the k-th target. A value's
# rank is the position that it reaches, and the k-th sorted value is what the k-th target receives.
# With the blurred plan, the same two products give averages.

b = np.full(n, 1 / n)
for name, P in ("exact", exact), ("eps = 2", blurred):
    print(f"{name:8} ranks {(n**2 * P @ b.cumsum()).round(3)}  sorted {(n * P.T @ x).round(3)}")

# %%
# `otxp.soft_rank` and `otxp.soft_sort` do just that. By default they also choose the targets and
# squash the values, so that one ``eps`` suits data of any scale.

as_above = {"targets": y, "squash": None}
print(otxp.soft_rank(x, eps=2.0, **as_above).round(3))
print(otxp.soft_sort(x, eps=2.0, **as_above).round(3))

# %%
# As ``eps`` grows, all ranks tend to the middle one and all sorted values to the mean. ``iters``
# stops the solver after a few steps, which is often enough for training. Until it has converged,
# though, a sorted value can leave the range of the data, which is dotted here.

eps = np.geomspace(0.01, 1000, 60)
_, axes = plt.subplots(2, 4, figsize=(12, 5.5), sharex=True, sharey="row", layout="constrained")
for (top, bottom), iters in zip(axes.T, [1, 3, 10, None], strict=True):
    otxp.plot.ranks(x, eps, ax=top, iters=iters, **as_above)
    otxp.plot.sorted_values(x, eps, ax=bottom, iters=iters, **as_above)
    bottom.hlines([x.min(), x.max()], eps[0], eps[-1], "k", ":")
    top.set_title(f"iters = {iters}" if iters else "converged")
    top.label_outer()
    bottom.label_outer()
axes[0, -1].legend(title="value", loc="upper left", bbox_to_anchor=(1, 1))
axes[1, -1].legend(title="position", loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# sphinx_gallery_thumbnail_number = 2
