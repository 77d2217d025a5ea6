"""Entropic problems on which a solver was once silently wrong, or did not finish."""

import numpy as np
import pytest
import reference
from scipy.spatial.distance import cdist

import otxp
from otxp._backend import Library

FAR = [[0, 1e4], [1e4, 0]]


@pytest.mark.filterwarnings("ignore:rho is so far below")
@pytest.mark.long_compile
def test_rho_with_zero_weights(xp):
    solution = otxp.sinkhorn(xp([[4, 0], [0, 4]]), [1, 0], [1, 0], eps=0.001, rho=0.02)
    xp.close(solution.value, 0.041, 1e-6)  # No mass moves, which costs 2 rho + eps.
    cost, weights = [[1000, 1001, 0], [1001, 1000, 0], [0, 0, 0]], [0.5, 0.5, 0]
    xp.close(otxp.sinkhorn(xp(cost), weights, weights, eps=0.1, rho=1).value, 2.1, 1e-5)


@pytest.mark.filterwarnings("ignore:rho is so far below")
@pytest.mark.long_compile
def test_the_unbalanced_divergence_of_far_discs(xp):
    t = np.linspace(0, 1, 32)
    a, b = (np.hypot(t[:, None] - c, t - c) <= 0.1 for c in (0.15, 0.85))
    value = otxp.sinkhorn_divergence(
        otxp.Grid(t, t), xp(a / a.sum()), xp(b / b.sum()), eps=0.001, rho=0.01
    )
    xp.close(value, 0.018659, 3e-6)


def test_a_row_whose_mass_underflows_still_has_a_destination(xp):
    solution = otxp.sinkhorn(otxp.PointCloud(xp([1, 51]), xp([1, 100])), eps=0.1, rho=1)
    xp.close(solution.project([1, 100]), [1, 100], 1e-3)


@pytest.mark.filterwarnings("ignore:rho is so far below")
@pytest.mark.long_compile
def test_a_stale_start_costs_little(xp):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 2))

    def solve(x, init=None):
        return otxp.sinkhorn(otxp.PointCloud(xp(x), xp(y)), eps=0.05, rho=0.1, init=init)

    cold, stale = solve(x), solve(x, solve(x + 5))
    xp.close(stale.value, 0.175893, 3e-5)
    assert xp.numpy(stale.n_iter) <= 30 + 2 * xp.numpy(cold.n_iter)


def test_light_mass_that_must_go_far(xp):
    a, b = xp([1 - 4e-5, 4e-5]), xp([1 - 8e-5, 8e-5])
    solution = otxp.sinkhorn(xp(FAR), a, b, eps=0.1, warn=False)
    if xp.numpy(solution.converged) or not xp.single:
        xp.close(solution.value_linear, 0.4, 4e-3)


def test_a_plateau(xp64):
    solution = otxp.sinkhorn(xp64(FAR), [0.999, 0.001], [0.998, 0.002], eps=0.1)
    xp64.close(solution.value_linear, 10.0, 1e-2)
    assert xp64.numpy(solution.n_iter) < 500


@pytest.mark.parametrize("rho", [None, 1e7])
@pytest.mark.parametrize("kind", ["matrix", "grid"])
@pytest.mark.long_compile("matrix-None", "matrix-10000000.0")
def test_huge_eps(xp, kind, rho):
    line, third = np.arange(3.0), xp(np.full(3, 1 / 3))
    cost = xp(np.abs(line[:, None] - line)) if kind == "matrix" else otxp.Grid(line)
    mean = 8 / 9 if kind == "matrix" else 4 / 3
    xp.close(otxp.sinkhorn(cost, third, third, eps=1e8, rho=rho).value, mean, 1e-4)


def test_rho_far_below_eps(xp):
    rng = np.random.default_rng(0)
    cost = cdist(rng.normal(size=(300, 30)), rng.normal(size=(50, 30)), "sqeuclidean")
    solution = otxp.sinkhorn(xp(cost), eps=10, rho=0.001)
    a, b = np.full(300, 1 / 300), np.full(50, 1 / 50)
    xp.same_plan(solution.plan, reference.entropic(cost, a, b, 10, (0.001, 0.001))[0])
    assert xp.numpy(solution.n_iter) < 10


@pytest.mark.long_compile
def test_a_held_side_keeps_its_digits_beside_one_far_point(xp):
    cost, a, b = np.array([[0.3, -1, 2e5], [0.1, 0.5, 2e5]]), [0.6, 0.4], [0.3, 0.4, 0.3]
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.5, rho=(0.1, np.inf), warn=False)
    g = reference.entropic(cost - [0, 0, 2e5], np.array(a), np.array(b), 0.5, (0.1, np.inf))[2]
    np.testing.assert_allclose(xp.numpy(solution.g)[:2], g[:2], atol=5e-3)


@pytest.mark.long_compile
def test_the_barycenter_of_an_image_with_itself(xp):
    image = (np.add.outer(np.arange(32) // 4, np.arange(32) // 4) % 2) / 512
    t = np.linspace(0, 1, 32)
    found = otxp.barycenter(otxp.Grid(t, t), xp([image, image]))
    assert np.abs(xp.numpy(found) - image).sum() < 0.02


@pytest.mark.parametrize("eps", [0.003, 0.01, 0.1])
def test_a_debiased_barycenter_that_has_not_settled_is_told(eps):
    t = np.linspace(0, 1, 32)
    box = ((t > 0.2) & (t < 0.5)).astype(np.float32)
    with pytest.warns(otxp.ConvergenceWarning, match="too large to debias.*more steps move"):
        otxp.barycenter(otxp.Grid(t), np.stack([box, box]), eps=eps)
    found = otxp.barycenter(otxp.Grid(t), np.stack([box, box]))
    assert np.abs(found - box / box.sum()).sum() < 0.005


def test_a_debiased_barycenter_of_scattered_dots_is_told():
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


def test_counts_that_differ_by_one_are_refused(xp):
    a, b = xp([500_000, 500_000], np.int32), xp([500_000, 500_001], np.int32)
    with pytest.raises(ValueError, match="sums to 1000001"):
        otxp.sinkhorn(xp(np.eye(2)), a, b)


def test_the_divergence_is_not_negative_before_it_is_clamped(monkeypatch):
    monkeypatch.setattr(Library, "kept_within", lambda self, x, low, high: x)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 12, 2))
    y = x + np.logspace(-6, 0, 40)[:, None, None] * rng.normal(size=x.shape)
    for rho in None, 0.5:
        values = otxp.sinkhorn_divergence(otxp.PointCloud(x, y), eps=0.5, rho=rho, tol=1e-12)
        assert np.all(values > 0)


def test_a_far_row_without_weight_is_projected(xp):
    cloud = otxp.PointCloud(xp([0, 1, -1e9]), xp([0, 1, 2, 3]))
    solution = otxp.sinkhorn(cloud, [0.5, 0.5, 0], [0, 0, 1, 0], eps=0.01)
    xp.close(solution.project([5, 6, 7, 8]), [7, 7, 7])


def test_a_divergence_of_plain_steps_keeps_its_digits_at_a_huge_eps(xp):
    """There a plan is a x b, and the divergence the squared distance between the means."""
    cloud = otxp.PointCloud(xp([0, 1]), xp([2, 5]))
    xp.close(otxp.sinkhorn_divergence(cloud, eps=1e9, rho=1, iters=1), 9.0, 1e-3)


def test_a_constant_in_the_start_of_plain_steps_costs_no_digits(xp):
    cost, a, b = reference.problem(0)
    start = xp(np.full(len(a), 2.0**16)), xp(0 * b)
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.1, iters=3, init=start)
    xp.same_plan(solution.plan, reference.entropic(cost, a, b, 0.1, iters=3)[0])
