"""The problems and the budgets of launches and waits to which torch and CuPy are both held."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import otxp

datasets = pytest.importorskip("sklearn.datasets")

UNCHECKED = {"iters": 3, "check": False}

each_workload = pytest.mark.parametrize("workload", ["digits", "colors", "gauss2d", "clusters10d"])
each_budget = pytest.mark.parametrize(
    ("eps", "operations", "waits"), [(0.05, 900, 8), (0.01, 2600, 18), (0.001, 13000, 55)]
)
each_unchecked_layer = pytest.mark.parametrize(
    "layer",
    [
        lambda x: otxp.sinkhorn(x, eps=[0.1, 0.2], iters=20, check=False).plan,
        lambda x: otxp.sinkhorn(x, eps=0.1, rho=(1, np.inf), **UNCHECKED).value,
        lambda x: otxp.sinkhorn(x, eps=0.1, mass=0.5, relative="std", **UNCHECKED).value,
        lambda x: otxp.sinkhorn(otxp.PointCloud(x, x + 1, stream=True), **UNCHECKED).transport(x),
        lambda x: otxp.sinkhorn_divergence(otxp.PointCloud(x, x + 1), rho=2.0, **UNCHECKED),
        lambda x: otxp.soft_sort(x, targets=[0, 0.3, 1], eps=np.float32(0.1), **UNCHECKED),
        lambda x: otxp.soft_topk_mask(x, 2, **UNCHECKED),
        lambda x: otxp.soft_quantile(x, tuple(np.arange(1, 10) / 10), **UNCHECKED),
        lambda x: otxp.soft_quantile(x, 0.5, eps=0, **UNCHECKED),
    ],
    ids=["eps", "rho", "mass", "cloud", "divergence", "targets", "k", "q", "exact q"],
)


def cost_of(workload):
    """The benchmarks' workloads, at 300 points a side."""
    rng = np.random.default_rng(0)
    if workload == "digits":
        images, labels = datasets.load_digits(return_X_y=True)
        x, y = images[labels < 5][:300], images[labels >= 5][:300]
    elif workload == "colors":
        photos = datasets.load_sample_images().images
        x, y = (rng.choice(p.reshape(-1, 3), 300, replace=False) / 255 for p in photos)
    elif workload == "gauss2d":
        x, y = rng.normal(size=(300, 2)), rng.normal(size=(300, 2)) * (1.5, 0.5) + (1, 0.5)
    else:
        x, y = (
            rng.choice(3 * rng.normal(size=(k, 10)), 300) + rng.normal(size=(300, 10))
            for k in (6, 5)
        )
    return cdist(x, y, "sqeuclidean")
