"""
Regression that ignores outliers
================================

Least squares minimises the mean of the squared residuals, so a few wild labels can drag it
anywhere. A quantile of the residuals does not care how wild the worst are, and
`otxp.soft_quantile` gives it a gradient.

The data are scikit-learn's copy of the diabetes study in Efron, Hastie, Johnstone and Tibshirani
(2004), "Least Angle Regression". The outliers are ours.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_diabetes

import otxp

# %%
# We train on 300 patients and hold out 142, for ten random splits at once. A fifth of the training
# labels are raised by 4 standard deviations. The held-out labels stay clean.

features, progression = load_diabetes(return_X_y=True)
features = np.column_stack([features / features.std(0), np.ones(len(features))])
progression = (progression - progression.mean()) / progression.std()
rng = np.random.default_rng(0)
order = np.stack([rng.permutation(len(features)) for _ in range(10)])
X, y = torch.tensor(features[order]), torch.tensor(progression[order])[..., None]
train, test = np.s_[:, :300], np.s_[:, 300:]
spoilt = y[train].clone()
spoilt[:, :60] += 4


def minimise(loss):
    w = torch.zeros(10, 11, 1, dtype=X.dtype, requires_grad=True)
    optimiser = torch.optim.Adam([w], lr=0.02)
    for _ in range(100):
        optimiser.zero_grad()
        loss((X[train] @ w - spoilt)[..., 0].abs()).sum().backward()
        optimiser.step()
    return w.detach()


# %%
# Least absolute deviations is the usual remedy, so it competes too. Least squares on the clean
# labels shows the best that one could hope for. The soft median recovers most of what the outliers
# cost least squares, and does about as well as the usual remedy.

fits = {
    "least squares": torch.linalg.lstsq(X[train], spoilt).solution,
    "least absolute deviations": minimise(lambda residuals: residuals.mean(-1)),
    "least soft median": minimise(lambda residuals: otxp.soft_quantile(residuals, 0.5, eps=0.05)),
    "least squares, no outliers": torch.linalg.lstsq(X[train], y[train]).solution,
}

_, ax = plt.subplots(figsize=(7, 2.8), layout="constrained")
print("held-out root mean squared error, mean (deviation) over the splits")
for name, w in fits.items():
    errors = (X[test] @ w - y[test]).square().mean((1, 2)).sqrt().numpy()
    print(f"{name:27} {errors.mean():.3f} ({errors.std():.3f})")
    ax.plot(errors, [name] * len(errors), "o", alpha=0.6)
ax.set(xlabel="held-out root mean squared error of each split", ylim=(3.5, -0.5))
plt.show()
