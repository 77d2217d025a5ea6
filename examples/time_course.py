"""
A time course of single cells
=============================

Sequencing destroys a cell, so each day of an experiment shows other cells. Transport between two
days estimates which cells descend from which (Schiebinger et al., 2019), and a table of the plan
tells what each type becomes.

The data are simulated, so that the true fates are known. The noise of the counts blurs the
estimate.
"""

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
from sklearn.decomposition import PCA

import otxp

# %%
# Stem cells mature at their own pace into neurons or glia. Maturity and fate set the rates of 300
# genes, of which only sparse counts are seen.

TYPES = np.array(["stem", "progenitor", "neuron", "glia"])
rng = np.random.default_rng(0)
programs = rng.normal(scale=0.7, size=(2, 300))


def state(pace, fate, day):
    """Each cell's place in a plane of maturity and fate, and its type as an index of TYPES."""
    maturity = pace + 0.5 * day
    place = np.stack([maturity - 1, fate * (0.15 + 0.5 * maturity**2)], axis=1)
    return place, np.where(maturity > 1.2, 2 + (fate > 0), maturity > 0.6)


days = []
for day in range(3):
    pace, fate = rng.uniform(0, 1, 1500), rng.choice([-1, 1], 1500)
    place, kind = state(pace, fate, day)
    counts = scipy.sparse.csr_array(rng.poisson(0.4 * np.exp(np.tanh(place @ programs))))
    days.append({"counts": counts, "type": kind, "next type": state(pace, fate, day + 1)[1]})

logs = [day["counts"].log1p() for day in days]
pca = PCA(10, random_state=0).fit(scipy.sparse.vstack(logs))
points = [pca.transform(x) for x in logs]

# %%
# As in Waddington-OT, eps and rho are multiples of the median cost. The smaller rho lets the cells
# of the earlier day grow or die. The rows and columns of a table are the sorted labels.

solution = otxp.sinkhorn(
    otxp.PointCloud(points[1], points[2]), eps=0.02, rho=(10, 50), relative="median"
)
early, late = days[1]["type"], days[2]["type"]
table = solution.table(early, late)
table /= table.sum(1, keepdims=True)
rows, columns = np.unique(early), np.unique(late)

truth = np.array([[np.mean(days[1]["next type"][early == s] == t) for t in columns] for s in rows])

# %%
# Without labels for the rows, the table gives each cell's own fates. ``project`` takes the sparse
# counts as they are, and predicts those of each cell's descendants.

fates = solution.table(column_labels=late) / solution.marginal_a[:, None]
to_neuron = fates[:, TYPES[columns] == "neuron"][:, 0]
predicted = solution.project(days[2]["counts"])
print(f"predicted counts: {predicted.shape[0]} cells x {predicted.shape[1]} genes")

_, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
axes[0].scatter(*np.vstack([points[0], points[2]])[:, :2].T, s=3, color="0.85")
dots = axes[0].scatter(*points[1][:, :2].T, s=5, c=to_neuron, vmin=0, vmax=1)
axes[0].set(title="day 1, among the other days", xticks=[], yticks=[])
plt.colorbar(dots, label="share of neurons on day 2")
for ax, shares, title in zip(axes[1:], (table, truth), ("transport", "truth"), strict=True):
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1.5)
    for (i, j), share in np.ndenumerate(shares):
        ax.text(j, i, f"{share:.0%}", ha="center", va="center")
    ax.set_xticks(range(len(columns)), TYPES[columns])
    ax.set_yticks(range(len(rows)), TYPES[rows])
    ax.set(title=title, xlabel="day 2", ylabel="day 1")
plt.show()
