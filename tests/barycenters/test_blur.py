"""How far eps may blur a debiased barycenter: its default, and the warnings above that."""

import numpy as np
import pytest

import otxp


@pytest.mark.long_compile
def test_the_barycenter_of_an_image_with_itself(xp):
    image = (np.add.outer(np.arange(32) // 4, np.arange(32) // 4) % 2) / 512
    t = np.linspace(0, 1, 32)
    found = otxp.barycenter(otxp.Grid(t, t), xp([image, image]))
    assert np.abs(xp.numpy(found) - image).sum() < 0.02


@pytest.mark.parametrize("eps", [0.003, 0.01, 0.1])
def test_a_debiased_barycenter_that_has_not_settled_warns(eps):
    t = np.linspace(0, 1, 32)
    box = ((t > 0.2) & (t < 0.5)).astype(np.float32)
    with pytest.warns(otxp.ConvergenceWarning, match="too large to debias.*more steps move"):
        otxp.barycenter(otxp.Grid(t), np.stack([box, box]), eps=eps)
    found = otxp.barycenter(otxp.Grid(t), np.stack([box, box]))
    assert np.abs(found - box / box.sum()).sum() < 0.005


def test_a_debiased_barycenter_of_scattered_dots_warns():
    """The dots do have a lower mean divergence than the shape that an early stop gives."""
    t = np.linspace(0, 1, 24)
    x, y = np.abs(np.meshgrid(t - 0.5, t - 0.5))
    ring = np.abs(np.hypot(x, y) - 0.3) < 0.05
    cross = (np.minimum(x, y) < 0.05) & (np.maximum(x, y) < 0.35)
    with pytest.warns(otxp.ConvergenceWarning, match="too large to debias.*spikier"):
        otxp.barycenter(otxp.Grid(t, t), np.stack([ring, cross]), eps=0.03, tol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_smooth_measures_are_debiased_without_a_warning(dtype):
    t = np.linspace(0, 1, 100, dtype=dtype)
    left, middle, right = (np.exp(-((t - m) ** 2) / 0.005) for m in (0.3, 0.5, 0.7))
    for eps in None, 0.01:
        found = otxp.barycenter(otxp.Grid(t), np.stack([left, right]), eps=eps)
        assert np.abs(found - middle / middle.sum()).sum() < 1e-3
    wide = np.stack([left**0.05, right**0.03])  # The ends of the grid cut these off.
    assert otxp.barycenter(otxp.Grid(t), wide).argmax() in range(45, 56)


def test_the_default_eps_of_a_barycenter_does_not_depend_on_the_form_of_the_cost():
    t, measures = np.linspace(0, 1, 24), np.random.default_rng(0).random((3, 24)) ** 4
    on_grid = otxp.barycenter(otxp.Grid(t), measures)
    for cost in (t[:, None] - t) ** 2, otxp.PointCloud(t, t, stream=True):
        np.testing.assert_allclose(otxp.barycenter(cost, measures), on_grid, atol=1e-5)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 0.02), ("float64", 0.002)])
def test_the_default_eps_keeps_the_detail_of_irregular_cells(dtype, bound):
    """A few isolated cells must not set the blur. A histogram is its own debiased barycenter."""
    rng = np.random.default_rng(1)
    cells, histogram = rng.normal(size=(60, 2)).astype(dtype), rng.random(60).astype(dtype)
    found = otxp.barycenter(otxp.PointCloud(cells), np.stack([histogram, histogram]))
    assert np.abs(found - histogram / histogram.sum()).sum() < bound
