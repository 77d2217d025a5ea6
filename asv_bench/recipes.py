"""The tables of docs/recipes.md: its own functions on real data, over eps and iters."""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch.nn.functional import cross_entropy, normalize, one_hot

import otxp

from . import report

SEEDS = range(5)
PAGE = {}
_pixels, _digits = load_digits(return_X_y=True)
PIXELS, DIGITS = torch.tensor((_pixels - _pixels.mean(0)) / 16).float(), torch.tensor(_digits)


def _trained(weights, loss, steps, rate):
    optimiser = torch.optim.Adam([weights.requires_grad_()], lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(weights).backward()
        optimiser.step()
    return weights.detach()


def _shuffled(size):
    return torch.stack([torch.randperm(size) for _ in SEEDS])


def dustbin(**how):
    """Rows that give their right column, or the dustbin, most of their mass."""
    images = PIXELS[_shuffled(len(PIXELS))[:, :400]]
    x, y = (
        normalize(p + 0.15 * torch.randn_like(p), dim=-1)
        for p in (images[:, :300], images[:, 100:])
    )
    shares = PAGE["log_matches"](x @ y.mT, 0.6, **how).exp()[:, :-1]
    truth = torch.cat([torch.full((100,), 300), torch.arange(200)])
    return (shares[:, range(300), truth] > 0.5).float().mean(-1)


def clusters(**how):
    """Images that belong to the commonest digit of their cluster, after 30 updates of 30 means."""
    x = normalize(PIXELS, dim=-1)
    means = x[_shuffled(len(x))[:, :30]]
    for _ in range(30):
        codes = PAGE["codes"](x @ means.mT, **how)
        means = normalize(codes.mT @ x, dim=-1)
    counts = one_hot(codes.argmax(-1), 30).float().mT @ one_hot(DIGITS).float()
    return counts.amax(-1).sum(-1) / len(x)


def gumbel(**how):
    """Pixels that are put back in their place, of the 48 that vary most, after 100 steps."""
    x = PIXELS[:256, PIXELS.std(0).argsort()[-48:]]
    truth = _shuffled(48)
    scrambled = x[:, truth].permute(1, 0, 2)

    def loss(logits):
        return (scrambled @ PAGE["relaxed_permutation"](logits, **how) - x).square().mean()

    logits = _trained(torch.zeros(len(SEEDS), 48, 48), loss, 100, 0.3)
    return (otxp.emd(-logits).assignment() == truth).float().mean(-1)


def _classified(loss):
    order = _shuffled(len(PIXELS))
    (x, held_x), (y, held_y) = (p[order].split([300, 1497], 1) for p in (PIXELS, DIGITS))
    weights = _trained(0.1 * torch.randn(len(SEEDS), 64, 10), lambda w: loss(x @ w, y), 100, 0.03)
    return ((held_x @ weights).topk(3).indices == held_y[..., None]).any(-1).float().mean(-1)


def top_k(**how):
    """Held-out images whose digit is among a linear classifier's first three."""
    return _classified(partial(PAGE["top_k_loss"], k=3, **how))


def spearman(iters, eps):
    """The held-out correlation of a linear score with the progress of diabetes."""
    features, labels = load_diabetes(return_X_y=True)
    order = _shuffled(len(labels))
    arrays = (torch.tensor(p).float()[order] for p in (features / features.std(0), labels))
    (x, held_x), (y, held_y) = (p.split([128, 314], 1) for p in arrays)
    how = {"eps": eps} | ({} if iters == "isotonic" else {"iters": iters})

    def loss(w):
        return PAGE["spearman_loss"]((x @ w)[..., 0], y, **how)

    scores = (held_x @ _trained(0.1 * torch.randn(len(SEEDS), 10, 1), loss, 60, 0.05))[..., 0]
    return torch.stack(
        [1 - PAGE["spearman_loss"](*p, eps=0) for p in zip(scores, held_y, strict=True)]
    )


SWEEPS = {
    dustbin: ((0.003, 0.01, 0.03, 0.1), (3, 10, 30)),
    clusters: ((0.01, 0.05, 0.1, 0.2), (1, 3, 10)),
    gumbel: ((0.1, 0.3, 1, 3), (1, 3, 10)),
    top_k: ((0.03, 0.1, 0.3, 1), (1, 3, 10)),
    spearman: ((0.001, 0.01, 0.1, 1), ("isotonic", 3, 10)),
}


def _cell(run, *args, **how):
    torch.manual_seed(0)
    shares = 100 * run(*args, **how).numpy()
    return f"{np.mean(shares):.1f} ± {np.std(shares):.1f}"


def main():
    torch.set_num_threads(1)  # So that no figure depends on the machine.
    page = Path(__file__).parents[1].joinpath("docs", "recipes.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), PAGE)
    for run, (epss, counts) in SWEEPS.items():
        if run.__name__ in sys.argv or len(sys.argv) == 1:
            lines = [
                {"iters": str(k)} | {f"eps {x}": _cell(run, iters=k, eps=x) for x in epss}
                for k in counts
            ]
            print(run.__name__, run.__doc__, "", report.table(lines, list(lines[0])), sep="\n")
            if run is top_k:
                print("cross-entropy:", _cell(_classified, lambda s, y: cross_entropy(s.mT, y)))


if __name__ == "__main__":
    main()
