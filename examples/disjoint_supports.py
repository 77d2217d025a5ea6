"""
Why not KL or Jensen-Shannon?
=============================

Those divergences compare two histograms bin by bin, so they cannot tell a near miss from a far one.
Transport knows how far apart the bins are.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import rel_entr

import otxp

# %%
# Take a bump of width 2, and slide a copy of it along the line.

bins = np.arange(-120, 121) / 20
steps = np.arange(-90, 91)
bump = np.maximum(1 - bins**2, 0)
bump /= bump.sum()
copies, shifts = np.stack([np.roll(bump, step) for step in steps]), steps / 20

_, ax = plt.subplots(figsize=(7, 2), layout="constrained")
ax.fill_between(bins, bump, label="fixed")
ax.fill_between(bins, copies[shifts == 3][0], label="shifted by 3")
ax.legend(loc="upper left")

# %%
# Kullback-Leibler is infinite as soon as one histogram has mass where the other has none.
# Jensen-Shannon stays finite, but sticks at log 2 once the bumps are apart. Neither then has a
# slope to lead an optimiser back. The Wasserstein distance is the shift itself.

middle = (bump + copies) / 2
curves = {
    "Kullback-Leibler": rel_entr(bump, copies).sum(1),
    "Jensen-Shannon": (rel_entr(bump, middle) + rel_entr(copies, middle)).sum(1) / 2,
    "Wasserstein": otxp.wasserstein_distance(bins, bins, a=bump, b=copies),
}

_, axes = plt.subplots(1, 3, figsize=(10, 3), sharex=True, layout="constrained")
for ax, (name, curve) in zip(axes, curves.items(), strict=True):
    print(f"{name:17} at shift 3: {curve[shifts == 3][0]:.4f}, at 4: {curve[shifts == 4][0]:.4f}")
    ax.plot(shifts, curve, ".")
    ax.set(title=name, xlabel="shift")
axes[0].set_ylim(-0.05, 1)
axes[0].text(0, 0.5, "infinite at every\nshift but 0", ha="center")
axes[1].axhline(np.log(2), color="k", linestyle=":", label="log 2")
axes[1].legend()
plt.show()

# sphinx_gallery_thumbnail_number = 2
