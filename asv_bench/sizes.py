"""Every public function and attribute of a solution at growing sizes, to find cliffs in time."""

import numpy as np

from .cases import Case, Entry
from .targets import AtMost, Faster

STEP = 1.5
# A step takes 2.25 times as long where time is quadratic. Twice that is a cliff.
CLIFF = 2 * STEP**2
# A peer may win by a fifth.
PEER_LEAD = 1.2
# JAX compiles for seconds at each size. So it takes each call once, at the last size up to this.
JAX_SIZE = 1000

# The largest size of each call in `solvers/otxp_sizes.py`, where it takes tenths of a second.
LARGEST = {
    **dict.fromkeys(("sinkhorn-2d", "transport", "apply", "sample", "top_k"), 50_000),
    **dict.fromkeys(("sinkhorn-20d", "sinkhorn-matrix", "rho", "mass", "iters"), 3000),
    **dict.fromkeys(("plan", "log_plan", "potentials", "marginals", "project", "rows"), 3000),
    **dict.fromkeys(("value_entropy", "assignment", "certify", "divergence", "matrix"), 3000),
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
    """One library after the other, since the threads of each spin for a while after a call."""
    for library in "numpy", "torch":
        for call in LARGEST:
            yield from _curve(call, library)
    yield from map(_on_jax, LARGEST)


def _steps(largest):
    return [round(10 * STEP**step) for step in range(int(np.log(largest / 10) / np.log(STEP)) + 1)]


def _entries(call, library):
    entries = [Entry("otxp_sizes.call", library, adjust=False)]
    if library != "numpy" and call not in WITHOUT_GRADIENT:
        entries.append(Entry("otxp_sizes.call", library, {"grad": True}, "gradient", adjust=False))
    return entries


def _case(call, n, library, entries=(), targets=()):
    """The repeats are short, so a miss counts only once longer ones have confirmed it."""
    timing = {"budget": 0.01, "pause": 0, "confirm": True}
    return Case(Sized, {"call": call, "n": n}, 1e-9, entries, targets, note=library, **timing)


def _curve(call, library):
    before = None
    for n in _steps(LARGEST[call]):
        entries = _entries(call, library)
        targets = [
            AtMost(x.label, "seconds", CLIFF, of_case=before.name) for x in entries if before
        ]
        if library == "numpy" and call in PEERS and n <= LARGEST_FOR_PEERS[PEERS[call]]:
            targets.append(Faster(entries[0].label, round(1 / PEER_LEAD, 2)))
            entries.append(Entry(f"{PEERS[call]}.sized", adjust=False))
        yield (before := _case(call, n, library, entries, targets))


def _on_jax(call):
    """With a gradient if the call has one. It is a cliff if that takes far longer than on torch."""
    n = _steps(min(LARGEST[call], JAX_SIZE))[-1]
    entry, beside = (_entries(call, library)[-1] for library in ("jax", "torch"))
    target = AtMost(entry.label, "seconds", CLIFF, beside.label, _case(call, n, "torch").name)
    return _case(call, n, "jax", [entry], [target])
