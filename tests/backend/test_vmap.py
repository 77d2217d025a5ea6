"""Mapping over any input gives what a loop gives, with the derivative inside or outside."""

import numpy as np
import pytest

import otxp

# Every axis has the mapped length, so that one that is taken for another gives no shape error.
SIZE = 4
RNG = np.random.default_rng(0)
INPUTS = {
    "axis": np.sort(RNG.random((SIZE, SIZE))),
    "a": RNG.uniform(0.5, 1.5, (SIZE, SIZE, SIZE)),
    "eps": RNG.uniform(0.1, 0.2, SIZE),
}
POINTS, SIGNALS = RNG.random((SIZE, 2)), RNG.random((SIZE, SIZE, 1))


def on_grid(axis, a, eps):
    return otxp.sinkhorn(otxp.Grid(axis, axis), a / a.sum(), eps=eps, tol=1e-10).value_linear


def streamed(axis, a, eps):
    cloud = otxp.PointCloud(axis[:, None] * a[:, :2], POINTS, stream=True)
    moved = otxp.sinkhorn(cloud, eps=eps, tol=1e-10).apply(SIGNALS)  # With a batch of its own.
    return (moved[0] ** 2).sum()


@pytest.mark.parametrize(
    ("loss", "name"), [*((on_grid, name) for name in INPUTS), (streamed, "axis")]
)
@pytest.mark.long_compile
def test_against_a_loop(ad64, loss, name):
    if ad64.library == "jax" and loss is on_grid and name != "a":
        pytest.skip("A grid with traced blocks takes JAX half a minute to compile three times.")
    transform = pytest.importorskip({"torch": "torch.func", "jax": "jax"}[ad64.library])

    def of(x, convert=ad64):
        return loss(**{key: convert(value[0]) for key, value in INPUTS.items()} | {name: x})

    def looped(xs):
        return np.array([of(x, np.asarray) for x in xs])

    xs, direction = INPUTS[name], np.random.default_rng(1).normal(size=INPUTS[name].shape)
    slopes = (looped(xs + 1e-5 * direction) - looped(xs - 1e-5 * direction)) / 2e-5
    ad64.close(transform.vmap(of)(ad64(xs)), looped(xs))
    inside = transform.vmap(transform.grad(of))
    outside = transform.grad(lambda xs: transform.vmap(of)(xs).sum())
    for gradient in (inside, outside):
        found = (ad64.numpy(gradient(ad64(xs))) * direction).reshape(SIZE, -1).sum(axis=1)
        np.testing.assert_allclose(found, slopes, atol=1e-4)
