"""
Learning to rank
================

Spearman's correlation compares two orders and nothing else. With `otxp.soft_rank` in place of the
ranks of the predictions, it can be maximised by gradient ascent.

The data are scikit-learn's copy of the diabetes study in Efron, Hastie, Johnstone and Tibshirani
(2004), "Least Angle Regression".
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_diabetes

import otxp

# %%
# A linear score is to order patients by how far their disease progresses. We train on 300 and hold
# out 142, for ten random splits at once.

features, progression = load_diabetes(return_X_y=True)
rng = np.random.default_rng(0)
order = np.stack([rng.permutation(len(features)) for _ in range(10)])
X = torch.tensor((features / features.std(0))[order]).float()
y = torch.tensor(progression[order]).float()[..., None]
train, test = np.s_[:, :300], np.s_[:, 300:]


def spearman(scores, labels, eps):
    """The correlation of ranks along axis 1. At eps = 0 it is Spearman's own."""
    ranks = otxp.soft_rank(scores, eps=eps, axis=1), otxp.soft_rank(labels, eps=0, axis=1)
    return torch.cosine_similarity(*(r - r.mean(1, keepdim=True) for r in ranks), dim=1)[:, 0]


w = torch.tensor(rng.normal(0, 0.1, (10, 10, 1))).float().requires_grad_()
optimiser = torch.optim.Adam([w], lr=0.05, maximize=True)
for _ in range(60):
    optimiser.zero_grad()
    spearman(X[train] @ w, y[train], eps=0.01).sum().backward()
    optimiser.step()

# %%
# The baseline is least squares. To see what ranks are good for, we also give it the labels on a
# skewed scale. That keeps their order, so the ranker would not notice. On the original scale the
# two methods tie; on the skewed one least squares falls behind.


def least_squares(labels):
    centred = (z[train] - z[train].mean(1, keepdim=True) for z in (X, labels))
    return torch.linalg.lstsq(*centred).solution


fits = {
    "soft Spearman, either scale": w.detach(),
    "least squares": least_squares(y),
    "least squares, skewed scale": least_squares(torch.exp(y / 25)),
}

_, ax = plt.subplots(figsize=(7, 2.5), layout="constrained")
print("held-out Spearman correlation, mean (deviation) over the splits")
for name, weights in fits.items():
    scores = spearman(X[test] @ weights, y[test], eps=0).numpy()
    print(f"{name:28} {scores.mean():.3f} ({scores.std():.3f})")
    ax.plot(scores, [name] * len(scores), "o", alpha=0.6)
ax.set(xlabel="held-out Spearman correlation of each split", ylim=(2.5, -0.5))
plt.show()
