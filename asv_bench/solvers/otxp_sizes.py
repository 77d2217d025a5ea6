"""One call of each public function on two clouds, with its defaults.

The time of an attribute includes the solve.
"""

import math

import numpy as np
from array_api_compat import array_namespace

import otxp

from ..arrays import bind


def _matrix(x, y):
    return (x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * x @ y.T


def _barycenter(x, y):
    """Of two images with as many pixels as there are points."""
    xp, side = array_namespace(x), math.isqrt(len(x))
    images = xp.stack([xp.reshape(xp.exp(p[: side**2, 0]), (side, side)) for p in (x, y)])
    images = images / xp.sum(images, axis=(1, 2), keepdims=True)
    grid = otxp.Grid(np.linspace(0, 1, side), np.linspace(0, 1, side))
    return otxp.barycenter(grid, images, debias=False)


def _gaussian(x, y):
    """In as many dimensions as there are points."""
    xp = array_namespace(x)
    x_cov, y_cov = (p @ p.T + xp.eye(len(p), dtype=p.dtype) for p in (x, y))
    return otxp.gaussian_transport(x[:, 0], x_cov, y[:, 0], y_cov).distance


def _gromov(x, y, **options):
    return otxp.gromov_wasserstein(otxp.PointCloud(x, x), otxp.PointCloud(y, y), **options).value


# The options of a solve of the two clouds, and what is read from its solution s.
MEMBERS = {
    "sinkhorn-2d": ({}, lambda s, x, y: s.value),
    "sinkhorn-20d": ({}, lambda s, x, y: s.value),
    "rho": ({"rho": 1.0}, lambda s, x, y: s.value),
    "mass": ({"mass": 0.7}, lambda s, x, y: s.value),
    "iters": ({"eps": 0.1, "iters": 10}, lambda s, x, y: s.value),
    "transport": ({}, lambda s, x, y: s.transport(x + 0.01)),
    "apply": ({}, lambda s, x, y: s.apply(y) + s.apply_transpose(x)),
    "sample": ({}, lambda s, x, y: s.sample(len(x) // 10, rng=0)[1]),
    "top_k": ({}, lambda s, x, y: s.top_k(5)[1]),
    "plan": ({}, lambda s, x, y: s.plan),
    "log_plan": ({}, lambda s, x, y: s.log_plan),
    "potentials": ({}, lambda s, x, y: s.f + s.g),
    "marginals": ({"rho": 1.0}, lambda s, x, y: s.marginal_a + s.marginal_b),
    "project": ({}, lambda s, x, y: s.project(y)),
    "rows": ({}, lambda s, x, y: s.rows([0, 5])),
    "value_entropy": ({}, lambda s, x, y: s.value_entropy),
    "certify": ({}, lambda s, x, y: otxp.certify(s).upper),
}
CALLS = {
    "sinkhorn-matrix": lambda x, y: otxp.sinkhorn(_matrix(x, y)).value_linear,
    "matrix": lambda x, y: otxp.PointCloud(x, y).matrix(),
    "assignment": lambda x, y: otxp.emd(otxp.PointCloud(x, y)).assignment(),
    "divergence": lambda x, y: otxp.sinkhorn_divergence(otxp.PointCloud(x, y)),
    "emd-2d": lambda x, y: otxp.emd(otxp.PointCloud(x, y)).value,
    "emd-20d": lambda x, y: otxp.emd(otxp.PointCloud(x, y)).value,
    "wasserstein": otxp.wasserstein_distance,
    "assign": lambda x, y: otxp.assign(otxp.PointCloud(x, y)),
    "gromov": _gromov,
    "gromov-exact": lambda x, y: _gromov(x, y, eps=0),
    "sliced": otxp.sliced_wasserstein_distance,
    "barycenter": _barycenter,
    "line": lambda x, y: otxp.wasserstein_distance(x[:, 0], y[:, 0]),
    "rank": lambda x, y: otxp.soft_rank(x[:, 0]),
    "sort": lambda x, y: otxp.soft_sort(x[:, 0]),
    "quantile": lambda x, y: otxp.soft_quantile(x[:, 0], 0.3),
    "topk_mask": lambda x, y: otxp.soft_topk_mask(x[:, 0], 3),
    "isotonic": lambda x, y: otxp.soft_rank(x[:, 0], method="isotonic"),
    "permutation": lambda x, y: otxp.soft_permutation(x[:, 0]),
    "free_barycenter": lambda x, y: otxp.free_barycenter([x, y], size=len(x)),
    "gaussian": _gaussian,
    "pairwise": lambda x, y: otxp.pairwise_wasserstein_distance([x, y, x + y]),
}


def _member(p, library):
    options, read = MEMBERS[p.call]
    if library == "jax":  # Finding the default eps would take most of the time to compile.
        options = options | {"eps": otxp.sinkhorn(otxp.PointCloud(p.x, p.y), **options).eps}
    return lambda x, y: read(otxp.sinkhorn(otxp.PointCloud(x, y), **options), x, y)


def call(p, library, threshold, grad=False):
    fn = _member(p, library) if p.call in MEMBERS else CALLS[p.call]

    def run(x, y):
        return {"value": (fn(x, y) ** 2).sum() if grad else fn(x, y)}

    return bind(library, "float32", run, p.x, p.y, grad=grad)
