"""Every public function and attribute of a solution at growing sizes, to find cliffs in time."""

import numpy as np

from .cases import Case, Entry
from .targets import AtMost

STEP = 1.5
# A step takes 2.25 times as long where time is quadratic. Twice that is a cliff.
CLIFF = 2 * STEP**2
# JAX compiles for seconds at each size, so it takes only every so many.
JAX_EVERY = 8

# The largest size of each call in `solvers/otxp_sizes.py`, where it takes tenths of a second.
LARGEST = {
    **dict.fromkeys(("sinkhorn-2d", "transport", "apply", "sample", "top_k"), 50_000),
    **dict.fromkeys(("sinkhorn-20d", "sinkhorn-matrix", "rho", "mass", "iters"), 3000),
    **dict.fromkeys(("plan", "log_plan", "potentials", "marginals", "project", "rows"), 3000),
    **dict.fromkeys(("value_entropy", "assignment", "certify", "divergence"), 3000),
    **dict.fromkeys(("emd-2d", "wasserstein"), 10_000),
    **dict.fromkeys(("emd-20d", "assign", "gromov"), 2000),
    **dict.fromkeys(("sliced", "barycenter"), 10_000),
    **dict.fromkeys(("line", "rank", "sort", "quantile", "topk_mask", "isotonic"), 100_000),
    **dict.fromkeys(("permutation", "free_barycenter", "gaussian", "pairwise"), 600),
    "gromov-exact": 400,
}
WITHOUT_GRADIENT = {"sample", "assignment", "certify", "assign", "free_barycenter", "gromov-exact"}
# Only exact results can be compared without tuning a peer to an equal error.
PEERS = {"emd-2d": "pot", "emd-20d": "pot", "wasserstein": "pot", "pairwise": "pot"}
PEERS |= {"assign": "scipy", "line": "scipy"}
LARGEST_FOR_PEERS = {"pot": 2000, "scipy": 100_000}


class Sized:
    """Two float32 clouds that nothing was tuned on: a skewed one, and a noisy closed curve."""

    def __init__(self, call, n):
        self.call, rng, d = call, np.random.default_rng(n), 20 if "20d" in call else 2
        angles = rng.uniform(0, 2 * np.pi, (n, 1)) * np.arange(1, d + 1) + np.arange(d)
        self.x = rng.gamma(4.0, 0.25, (n, d))
        self.y = 0.5 + np.sin(angles) + 0.2 * rng.normal(size=(n, d))

    def errors(self, result):
        return {"not finite": np.mean([not np.isfinite(x).all() for x in result.values()])}


def sizes():
    for call, largest in LARGEST.items():
        before, steps = None, int(np.log(largest / 10) / np.log(STEP))
        for step in range(steps + 1):
            n = round(10 * STEP**step)
            libraries = ["numpy", "torch"] + ["jax"] * (step % JAX_EVERY == JAX_EVERY // 2)
            entries = [Entry("otxp_sizes.call", library, adjust=False) for library in libraries]
            entries += [
                Entry("otxp_sizes.call", library, {"grad": True}, "gradient", adjust=False)
                for library in libraries[1:]
                if call not in WITHOUT_GRADIENT
            ]
            targets = [
                AtMost(entry.label, "seconds", CLIFF, of_case=before.name)
                for entry in entries
                if before and entry.library != "jax"
            ]
            if call in PEERS and n <= LARGEST_FOR_PEERS[PEERS[call]]:
                entries.append(Entry(f"{PEERS[call]}.sized", adjust=False))
            inputs = {"call": call, "n": n}
            yield (before := Case(Sized, inputs, 1e-9, entries, targets, budget=0.01, pause=0))
