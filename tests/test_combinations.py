"""Each feature on each kind of cost, alone and batched, with its gradient.

All kinds describe the same cost, so the answers must be those that reference.py gives for the
plain matrix.
"""

import functools

import numpy as np
import pytest
import reference
from array_api_compat import array_namespace
from reference import histogram, slope
from scipy.spatial.distance import cdist

import otxp

AXES = np.array([0.0, 0.4, 1.0]), np.array([0.0, 0.5])
POINTS = np.stack(np.meshgrid(*AXES, indexing="ij"), -1).reshape(6, 2)
COSTS = {
    "dense": cdist(POINTS, POINTS, "sqeuclidean"),
    "cloud": otxp.PointCloud(POINTS, POINTS),
    "streamed": otxp.PointCloud(POINTS, POINTS, stream=True),
    "grid": otxp.Grid(*AXES),
}
EPS = 0.2
OPTIONS = {"eps": EPS, "tol": 1e-11}


def barycenter(cost, a, b):
    xp, batch = array_namespace(a), a.shape[: a.ndim - b.ndim]
    result = otxp.barycenter(cost, xp.stack([a, a**3], axis=len(batch)), iters=5, **OPTIONS)
    return xp.sum(xp.reshape(result**2, (*batch, 6)), axis=-1)


FEATURES = {
    "balanced": lambda *args: otxp.sinkhorn(*args, **OPTIONS).value_linear,
    "unbalanced": lambda *args: otxp.sinkhorn(*args, rho=(0.5, 2.0), **OPTIONS).value_linear,
    "iters": lambda *args: otxp.sinkhorn(*args, iters=2, **OPTIONS).value,
    "exact": lambda *args: otxp.emd(*args).value,
    "divergence": lambda *args: otxp.sinkhorn_divergence(*args, **OPTIONS),
    "unbalanced divergence": lambda *args: otxp.sinkhorn_divergence(*args, rho=0.5, **OPTIONS),
    "barycenter": barycenter,
}
REFERENCES = {
    "balanced": lambda c, a, b: np.sum(c * reference.entropic(c, a, b, EPS)[0]),
    "unbalanced": lambda c, a, b: np.sum(c * reference.entropic(c, a, b, EPS, (0.5, 2.0))[0]),
    "iters": lambda *args: reference.entropic_value(*args, EPS, iters=2),
    "exact": reference.exact_value,
    "divergence": lambda *args: reference.divergence(*args, EPS),
    "unbalanced divergence": lambda *args: reference.divergence(*args, EPS, 0.5),
    "barycenter": lambda c, a, b: np.sum(
        reference.debiased_barycenter(c, np.stack([a, a**3]), EPS, 5) ** 2
    ),
}


@functools.cache
def expected(feature, batch):
    """The weights, the feature's values, a direction for a, and their sum's slope along it."""
    rng = np.random.default_rng(0)
    a, b = histogram(rng, *batch, 6), histogram(rng, 6)
    direction = rng.normal(size=a.shape)
    direction -= direction.mean(-1, keepdims=True)

    def plain(a):
        values = [REFERENCES[feature](COSTS["dense"], row, b) for row in a.reshape(-1, 6)]
        return np.reshape(values, batch)

    return a, b, plain(a), direction, slope(plain, a, direction).sum()


@pytest.mark.parametrize("batch", [(), (2,)], ids=["alone", "batched"])
@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.long_compile(
    "balanced-dense-batched",
    "balanced-streamed-batched",
    "unbalanced-dense-batched",
    "iters-dense-batched",
    "iters-streamed-batched",
    "exact-dense-batched",
    "exact-streamed-batched",
    "divergence-streamed-batched",
    "barycenter-dense-batched",
    "barycenter-streamed-batched",
)
def test_feature_on_cost(xp64, feature, kind, batch):
    if xp64.library == "jax" and not batch and kind != "dense":
        pytest.skip("JAX compiles for seconds, and a batch takes the same code")
    a, b, values, direction, rate = expected(feature, batch)
    cells = (3, 2) if kind == "grid" else (6,)

    def ours(a):
        return FEATURES[feature](COSTS[kind], a, b.reshape(cells))

    if xp64.library in ("torch", "jax"):
        value, gradient = xp64.value_and_grad(ours, a.reshape(*batch, *cells))
        xp64.close(value, values, 1e-9)
        along = np.sum(xp64.numpy(gradient).reshape(a.shape) * direction)
        assert along == pytest.approx(rate, abs=1e-6)
    else:
        xp64.close(ours(xp64(a.reshape(*batch, *cells))), values, 1e-9)
