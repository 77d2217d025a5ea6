"""
From a blurred plan to the exact one
====================================

`otxp.sinkhorn` blurs the plan by an amount ``eps``, which makes it smooth in the input. As ``eps``
falls the plan sharpens into that of the linear program, and `otxp.certify` says how near it is.
"""

import matplotlib.pyplot as plt
import numpy as np

import otxp
import otxp.plot

# %%
# Two humps are to become one. The cost is the squared distance.

x = np.linspace(0, 1, 60)
a = np.exp(-(((x - 0.2) / 0.1) ** 2)) + 0.6 * np.exp(-(((x - 0.65) / 0.15) ** 2))
b = np.exp(-(((x - 0.55) / 0.25) ** 2))
a, b, cloud = a / a.sum(), b / b.sum(), otxp.PointCloud(x, x)
exact = otxp.emd(cloud, a, b, method="lp")

_, axes = plt.subplots(1, 4, figsize=(12, 3.2), layout="constrained")
for ax, eps in zip(axes, [0.1, 0.01, 0.001], strict=False):
    otxp.plot.plan(otxp.sinkhorn(cloud, a, b, eps=eps), ax=ax).set_title(f"eps = {eps}")
otxp.plot.plan(exact, ax=axes[-1]).set_title("linear program")

# %%
# A certificate is an interval that holds the exact cost, and it takes no linear program. ``eps``
# may be an array, so one call solves a whole batch.

eps = np.geomspace(1e-4, 0.1, 13)
batch = otxp.sinkhorn(cloud, np.tile(a, (len(eps), 1)), b, eps=eps)
lower, upper = otxp.certify(batch)
for k in 12, 8, 4, 0:
    print(f"eps {eps[k]:<6.4g}  {lower[k]:.5f} <= {exact.value:.5f} <= {upper[k]:.5f}")

_, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
ax.fill_between(eps, lower, upper, alpha=0.4, label="certified interval")
ax.axhline(exact.value, color="k", label="exact cost")
ax.set(xscale="log", xlabel="eps", ylabel="cost")
ax.legend(loc="upper left")
plt.show()
