"""One object of each kind that can be stored, and all that can be read from it.

Run as a script, this writes them into the folder that it is given, with what the running version of
otxp reads from them. Names after the folder choose some of them. The files in tests/storage stand
for users' files, so never write them again. Commit 6798306 wrote format1, commit 43aaf28 wrote
format2-43aaf28, and commits between those two wrote format2.

    PYTHONPATH=src:tests python -m stored_cases tests/storage/format3
"""

import functools
import gzip
import io
import json
import pickle
import sys
from pathlib import Path

import lattices
import numpy as np
from devices import fetch

import otxp

_rng = np.random.default_rng(0)
COST, X, Y = _rng.random((4, 3)), _rng.normal(size=(3, 6)), _rng.normal(size=(4, 6))
A, B = np.array([0.1, 0.5, 0.0, 0.4]), np.array([0.25, 0.25, 0.5])
LIGHT = np.array([1e-200, 1e-9, 1 - 1e-9])
PADDED = np.where(A[:, None] == 0, np.nan, COST)


def lopsided(x, y):
    """A user's metric, which would show it if its arguments were swapped."""
    return (x[..., :, None, 0] - 2 * y[..., None, :, 1]) ** 2


def _streamed(to, d, solver=otxp.sinkhorn, **how):
    cloud = otxp.PointCloud(to(X[:, :d] + 3), to(Y[:, :d]), stream=True, **how)
    return solver(cloud, to(B), to(A))


def _sparse(to):
    columns, rows = np.nonzero(np.eye(3, 4) == 0)
    return otxp.Sparse(rows, columns, to(COST[rows, columns]), (4, 3))


def _grid(to, *shape, solver=otxp.sinkhorn, batch=(), **options):
    cells = np.arange(np.prod(shape)).reshape(shape)
    a, b = (x / x.sum() for x in (cells % 3, 1 + cells // shape[-1]))
    grid = otxp.Grid(*(np.linspace(1, 2, n) for n in shape))
    return solver(grid, to(np.broadcast_to(a, (*batch, *shape))), to(b), **options)


def _gromov(to, **options):
    return otxp.gromov_wasserstein(to(COST @ COST.T), to(X @ X.T), to(A), to(B), **options)


def _gromov_of_clouds(to):
    spaces = otxp.PointCloud(to(Y[:, :2] / 3)), otxp.PointCloud(to(X / 3))
    return otxp.gromov_wasserstein(*spaces, eps=0.5, cost=to(COST), alpha=0.3)


def _lattice(to):
    with lattices.preferred():
        cloud = otxp.PointCloud(to(Y.reshape(-1, 2)), to(X.reshape(-1, 2)), stream=True)
        solution = otxp.sinkhorn(cloud, eps=0.5)
        assert lattices.used(solution)
    return solution


# Each takes the function that makes an array of the library.
CASES = {
    "entropic": lambda to: otxp.sinkhorn(to(PADDED), to(A), to(B), eps=0.1),
    "flipped": lambda to: otxp.sinkhorn(to(COST.T), to(B), to(A), eps=0.1, tol=1e-5, warn=False),
    "rho": lambda to: otxp.sinkhorn(to(COST), to(A), to(2 * B), eps=0.1, rho=0.7),
    "rho-flipped": lambda to: otxp.sinkhorn(to(COST.T), to(B), eps=0.1, rho=(0.3, np.inf)),
    "iters": lambda to: otxp.sinkhorn(to(COST.T), to(B), to(A), eps=0.1, iters=2),
    "iters-rho": lambda to: otxp.sinkhorn(to(COST), eps=0.1, rho=(0.3, 2.0), iters=2),
    "batched": lambda to: otxp.sinkhorn(to(np.stack([COST, COST**2])), eps=to([0.1, 0.3])),
    "exact": lambda to: otxp.emd(to(PADDED), to(A), to(B)),
    "exact-batched": lambda to: otxp.emd(to(np.stack([COST[:3], -COST[1:]]))),
    "exact-streamed": lambda to: _streamed(to, 6, otxp.emd),
    "exact-grid": lambda to: _grid(to, 3, 2, solver=otxp.emd),
    "sparse": lambda to: otxp.sinkhorn(_sparse(to), to(A), to(B), eps=0.1, rho=0.7),
    "exact-sparse": lambda to: otxp.emd(_sparse(to), to(A), to(B)),
    "formed": lambda to: otxp.sinkhorn(otxp.PointCloud(to(X), to(Y))),
    "streamed-low": lambda to: _streamed(to, 2),
    "streamed-high": lambda to: _streamed(to, 6),
    "streamed-tall": lambda to: otxp.sinkhorn(otxp.PointCloud(to(Y), to(X), stream=True)),
    "euclidean": lambda to: _streamed(to, 6, metric="euclidean"),
    "cityblock": lambda to: _streamed(to, 2, metric="cityblock"),
    "cosine": lambda to: _streamed(to, 6, metric="cosine"),
    "user-metric": lambda to: _streamed(to, 2, metric=lopsided),
    "grid": lambda to: _grid(to, 3, 2, eps=0.2, batch=(2,)),
    "partial": lambda to: otxp.sinkhorn(to(PADDED), to(A), to(2 * B), eps=0.1, mass=0.6),
    "exact-partial": lambda to: otxp.emd(to(PADDED), to(A), to(2 * B), mass=0.6),
    "zeros": lambda to: otxp.sinkhorn(to(COST @ COST.T), to(A), to(A[::-1].copy()), eps=0.1),
    "transposed": lambda to: otxp.sinkhorn(to(COST), to(A), to(B), eps=0.1).T,
    "light": lambda to: otxp.sinkhorn(to(COST), to(A), to(LIGHT), eps=0.01),
    "huge-eps": lambda to: otxp.sinkhorn(to(COST), to(A), to(B), eps=1e6),
    "gromov": lambda to: _gromov(to, eps=0.5),
    "exact-gromov": lambda to: _gromov(to, eps=0),
    "certificate": lambda to: otxp.certify(otxp.sinkhorn(to(COST), eps=0.1)),
    "PointCloud": lambda to: otxp.PointCloud(to(X), to(Y), metric="cityblock", stream=True),
    "Grid": lambda to: otxp.Grid(to(X[0, :2]), to(Y[0, :3])),
}
NUMPY_ONLY = {
    # The smallest grid that has a coarser level.
    "grid-coarser": lambda to: _grid(lambda x: np.float32(x), 32, 256, eps=0.01),
    "lattice": _lattice,
    "gromov-fused-transposed": lambda to: _gromov_of_clouds(to).T,
    "exact-transposed": lambda to: otxp.emd(to(PADDED), to(A), to(B)).T,
    "divergence": lambda to: otxp.debiased_sinkhorn(otxp.PointCloud(to(X), to(Y)), to(B), to(A)),
    "function": lambda to: functools.partial(otxp.soft_rank, eps=0.1),
}
# JAX compiles for each of these, so there are only those in which it stores something else.
ON_JAX = ["entropic", "exact", "user-metric"]
MEMBERS = ["plan", "marginal_a", "marginal_b", "f", "g", "value", "value_linear", "value_entropy"]
STATUS = ["error", "converged", "n_iter", "eps"]


def modules(eps=0.05):
    import torch

    from otxp import nn

    changed = nn.SoftSort(descending=True)
    changed.eps = eps
    return torch.nn.ModuleDict(
        {
            "rank": nn.SoftRank(eps=torch.nn.Parameter(torch.tensor(eps))),
            "sort": changed,
            "permutation": nn.SoftPermutation(eps=torch.tensor(eps)),
            "mask": nn.SoftTopKMask(2, eps=eps),
            "quantile": nn.SoftQuantile(torch.tensor([0.2, 10 * eps])),
            "loss": nn.SinkhornLoss(metric="euclidean", eps=10 * eps, rho=2.0),
        }
    )


def read(thing):
    """Every public member, by name."""
    if isinstance(thing, otxp.Certificate):
        return {"lower": thing.lower, "upper": thing.upper, "gap": thing.gap}
    if isinstance(thing, otxp.PointCloud | otxp.Grid):
        return {"plan": otxp.sinkhorn(thing, eps=1.0, iters=3).plan}
    if isinstance(thing, otxp.Divergence):
        plans = {name: getattr(thing, name).plan for name in ("across", "within_a", "within_b")}
        return plans | {name: getattr(thing, name) for name in ("value", "error", "converged")}
    if isinstance(thing, functools.partial):
        return {"result": thing(X[0])}
    if isinstance(thing, otxp.Solution):
        return _read_solution(thing)
    import torch

    if isinstance(thing, dict):
        state, thing = thing, modules(0.07)
        thing.load_state_dict(state)
    x, y = torch.tensor(X, dtype=torch.float32), torch.tensor(Y, dtype=torch.float32)
    return {name: fn(x, y) if name == "loss" else fn(x) for name, fn in thing.items()}


def _read_solution(solution):
    f, g, axes = solution.f, solution.g, solution.error.ndim
    large = np.prod(f.shape) > 1000
    found = {name: getattr(solution, name) for name in MEMBERS[bool(large) :] + STATUS}
    u, v = (np.cos(np.arange(np.prod(x.shape[axes:]))).reshape(x.shape[axes:]) for x in (f, g))
    found |= {"apply": solution.apply(v), "apply_transpose": solution.apply_transpose(u)}
    # A row without weight has no average that the plan would define.
    found["project"] = solution.project(v) * solution.marginal_a
    if not np.any(fetch(solution.eps)):
        found |= dict(zip(("rows", "columns", "masses"), solution.sparse_plan(), strict=True))
        found |= {"assignment": solution.assignment()} if axes else {}
    return {name: x[::8, ::50] if large and x.ndim else x for name, x in found.items()}


def load(path):
    data = gzip.decompress(path.read_bytes())
    if not path.name.startswith("torch"):
        return pickle.loads(data)
    import torch

    return torch.load(io.BytesIO(data), weights_only=False)


def write(folder, names=()):
    import jax.numpy as jnp
    import torch

    things = {f"numpy-{name}": make(np.array) for name, make in (CASES | NUMPY_ONLY).items()}
    things |= {f"torch-{k}": CASES[k](lambda x: torch.tensor(np.float32(x))) for k in CASES}
    things |= {f"jax-{name}": CASES[name](jnp.asarray) for name in ON_JAX}
    things |= {"torch-modules": modules(), "torch-state-dict": modules().state_dict()}
    folder.mkdir(parents=True)
    lines = []
    for name in names or things:
        thing = things[name]
        file = io.BytesIO()
        torch.save(thing, file) if name.startswith("torch") else pickle.dump(thing, file)
        (folder / f"{name}.gz").write_bytes(gzip.compress(file.getvalue(), mtime=0))
        values = {member: fetch(x).tolist() for member, x in read(thing).items()}
        lines.append(f'"{name}": {json.dumps(values)}')
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import stored_cases  # So that the stored metric is found under this name, and not `__main__`.

    stored_cases.write(Path(sys.argv[1]), sys.argv[2:])
