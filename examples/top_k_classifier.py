"""
Training for top-k accuracy
===========================

Whether the right class is among the k best scores is a step function, with no useful gradient.
`otxp.soft_topk_mask` smooths it, so that a classifier can be trained on it directly.

The data are scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits

import otxp

# %%
# We train a linear classifier on 300 images and hold out the other 1497, for five random splits at
# once: the split is a batch axis.

pixels, digits = load_digits(return_X_y=True)
rng = np.random.default_rng(0)
order = np.stack([rng.permutation(len(digits)) for _ in range(5)])
X, y = torch.tensor(pixels[order] / 16 - 0.3).float(), torch.tensor(digits[order])[..., None]
train, test = np.s_[:, :300], np.s_[:, 300:]
start = torch.tensor(rng.normal(0, 0.1, (5, 64, 10))).float()


def cross_entropy(scores, labels):
    return -scores.log_softmax(-1).gather(-1, labels).mean()


def top_3_loss(scores, labels):
    return -otxp.soft_topk_mask(scores, 3, eps=0.3, iters=1, log=True).gather(-1, labels).mean()


def held_out_accuracy(loss):
    """For each split, and each k from 1 to 10."""
    W = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([W], lr=0.03)
    for _ in range(100):
        optimiser.zero_grad()
        loss(X[train] @ W, y[train]).backward()
        optimiser.step()
    hits = (X[test] @ W).argsort(descending=True) == y[test]
    return 100 * hits.cumsum(-1).float().mean(1).numpy()


# %%
# Both losses get the same start, optimiser and number of steps. The soft loss asks only for a place
# among the first three, so it has no reason to put the right class first. Cross-entropy wins here:
# clearly at k = 1, and narrowly even at k = 3.

_, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
print("held-out accuracy in %, mean (deviation) over the splits")
for name, loss in ("cross-entropy", cross_entropy), ("top-3 loss", top_3_loss):
    accuracy = held_out_accuracy(loss)
    mean, spread = accuracy.mean(0), accuracy.std(0)
    print(f"{name:17} top-1 {mean[0]:.1f} ({spread[0]:.1f})  top-3 {mean[2]:.1f} ({spread[2]:.1f})")
    ax.errorbar(range(1, 6), mean[:5], spread[:5], marker="o", capsize=3, label=name)
ax.set(xlabel="k", ylabel="held-out top-k accuracy (%)", xticks=range(1, 6))
ax.legend(loc="lower right")
plt.show()
