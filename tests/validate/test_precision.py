"""Clouds so far apart that float32 would round their costs by a good part of eps.

The expected results are those for the matrix of the same points, computed by SciPy in float64.
"""

import pickle

import numpy as np
import pytest
from backends import assert_same_plan
from devices import fetch
from reference import entropic
from scipy.spatial.distance import cdist

import otxp
from otxp import PointCloud

EVEN = np.full(30, 1 / 30)
ROUNDED_AWAY = "float32 rounds away .* Centre each cloud"


def clouds(shift, d=2):
    x, y = np.random.default_rng(0).normal(size=(2, 30, d))
    return x.astype("f"), (y + shift).astype("f")


def balanced_plan(x, y, eps, metric="sqeuclidean"):
    cost = cdist(x, y, metric)
    cost = cost - cost.mean(0)
    return entropic(cost - cost.mean(1, keepdims=True), EVEN, EVEN, eps)[0]


def test_every_library_gives_the_right_plan_or_a_warning(xp):
    x, y = clouds(2000)
    expected = np.pad(balanced_plan(x, y, 1.0), ((1, 0), (0, 0)))
    x, a = np.r_[[[np.nan, 0]], x], np.r_[0, EVEN]

    def solve():
        return otxp.sinkhorn(PointCloud(xp(x), xp(y)), xp(a), eps=1.0)

    if xp.single and (xp.library == "jax" or xp.on_gpu):
        with pytest.warns(UserWarning, match=ROUNDED_AWAY):
            xp.numpy(solve().plan)
    else:
        solution = solve()
        xp.same_plan(solution.plan, expected)
        assert xp.numpy(solution.eps) == 1
        assert xp.numpy(solution.error) <= xp.tol


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("metric", "d", "shift"),
    [
        ("sqeuclidean", 2, 300),
        ("sqeuclidean", 9, 300),
        ("euclidean", 9, 1e5),
        ("cityblock", 2, 1e5),
    ],
)
@pytest.mark.parametrize("options", [{}, {"mass": 0.8}, {"rho": 1e7}, {"iters": 5}], ids=str)
def test_all_metrics_and_marginals(metric, d, shift, options, stream):
    x, y = clouds(shift, d)
    found = otxp.sinkhorn(PointCloud(x, y, metric=metric, stream=stream), eps=0.1, **options)
    expected = otxp.sinkhorn(cdist(x, y, metric), eps=float(np.float32(0.1)), **options)
    assert_same_plan(found.plan, expected.plan, 1e-3)
    assert found.value == pytest.approx(expected.value, 1e-5)
    assert {v.dtype for v in (found.plan, found.value, found.f, found.error)} == {x.dtype}


def test_clusters_on_both_sides_of_a_cloud_with_the_same_mean():
    x, y = clouds(0)
    x += np.float32(500) * (-1) ** np.arange(30, dtype="f")[:, None]
    expected = otxp.sinkhorn(cdist(x, y, "sqeuclidean"), eps=0.1).plan
    assert_same_plan(otxp.sinkhorn(PointCloud(x, y), eps=0.1).plan, expected, 1e-3)


@pytest.mark.parametrize("options", [{}, {"warn": False}, {"check": False}], ids=str)
def test_new_points_and_stored_solutions(options):
    x, y = clouds(100)
    expected = 30 * balanced_plan(x, y, 0.3) @ y
    solution = otxp.sinkhorn(PointCloud(x, y), eps=0.3, tol=2e-6, **options)
    again = otxp.sinkhorn(PointCloud(x, y), eps=0.3, tol=2e-6, init=solution)
    for found in solution, again, pickle.loads(pickle.dumps(solution)):
        assert found.converged
        assert found.transport(x).dtype == x.dtype
        np.testing.assert_allclose(found.transport(x), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shift", [100, 1e3, 1e5])
def test_the_default_eps_does_not_follow_the_shift(shift):
    x, y = clouds(shift)
    solution = otxp.sinkhorn(PointCloud(x, y))
    assert solution.eps == pytest.approx(otxp.sinkhorn(PointCloud(*clouds(0))).eps, 0.01)
    assert_same_plan(solution.plan, balanced_plan(x, y, float(solution.eps)), 3e-4)


def test_the_divergence_and_its_plans():
    x, y = clouds(1000)
    found = otxp.debiased_sinkhorn(PointCloud(x, y), eps=0.3)
    assert_same_plan(found.across.plan, balanced_plan(x, y, 0.3), 3e-4)
    assert_same_plan(found.within_b.plan, balanced_plan(y, y, 0.3), 3e-4)
    value = otxp.sinkhorn_divergence(PointCloud(x, y), eps=0.3)
    assert value == pytest.approx(np.sum((x.mean(0) - y.mean(0)) ** 2), 1e-5)
    assert {v.dtype for v in (value, found.value, found.error, found.within_a.f)} == {x.dtype}


def test_points_with_more_digits_keep_them_and_gradients_flow(on_torch):
    if on_torch.on_gpu:
        pytest.skip("a GPU does not widen")
    x, y = clouds(0)
    y = y.astype(float) + 1e5
    points, plan = on_torch(x, np.float32).requires_grad_(), balanced_plan(x, y, 0.3)
    solution = otxp.sinkhorn(PointCloud(points, y), eps=0.3)
    assert_same_plan(fetch(solution.plan.detach()), plan, 3e-4)
    solution.value.backward()
    np.testing.assert_allclose(fetch(points.grad), 2 * (x / 30 - plan @ y), rtol=1e-5)


def test_jax_widens_if_it_has_float64_and_knows_the_values(xp64):
    if xp64.library != "jax" or xp64.on_gpu:
        pytest.skip("it is about JAX's x64 on a CPU")
    x, y = clouds(1000)
    plan = otxp.sinkhorn(PointCloud(xp64(x, "f"), xp64(y, "f")), eps=0.3).plan
    assert plan.dtype == x.dtype
    assert_same_plan(plan, balanced_plan(x, y, 0.3), 3e-4)


@pytest.mark.parametrize("options", [{}, {"mass": 0.5}, {"rho": 1e9}], ids=str)
def test_what_cannot_be_computed_again_warns(options):
    x, y = clouds(1e4)

    def metric(x, y):
        return ((x[:, None] - y) ** 2).sum(-1)

    with pytest.warns(UserWarning, match=ROUNDED_AWAY):
        otxp.sinkhorn(PointCloud(x, y, metric=metric), eps=10.0, iters=1, **options)
    with pytest.warns(UserWarning, match=ROUNDED_AWAY):
        otxp.sinkhorn(metric(x, y), iters=1, **options)
    # Costs that the plan does not pay are no reason to warn.
    y[1:] -= 1e4
    x[0] += 1e4
    otxp.sinkhorn(PointCloud(x, y, metric=metric), eps=1.0, iters=1, **options)


def test_equal_costs_need_no_warning():
    assert_same_plan(otxp.sinkhorn(np.full((2, 2), 1e6, "f")).plan, np.full((2, 2), 0.25), 1e-4)


def test_a_widened_solve_that_fails_quotes_the_callers_tol():
    with pytest.warns(otxp.ConvergenceWarning, match=r"with tol=0\.0001\."):
        otxp.sinkhorn(PointCloud(*clouds(1000)), eps=0.01, max_iter=2)


def test_a_warm_start_keeps_the_digits_of_a_widened_solution():
    x, y = np.random.default_rng(0).normal(size=(2, 20, 2)).astype(np.float32)
    cloud = otxp.PointCloud(x, y + 3000)
    expected = otxp.sinkhorn(otxp.PointCloud(x.astype(float), cloud.y.astype(float)), eps=0.3)
    found = otxp.sinkhorn(cloud, eps=0.3, iters=1, init=otxp.sinkhorn(cloud, eps=0.3))
    assert np.abs(found.plan - expected.plan).sum() < 1e-3


def test_a_barycenter_between_far_clusters():
    x, y = clouds(3000)
    support = np.concatenate([x, y, y / 2])
    measures, options = np.repeat(np.eye(2, 3, dtype="f"), 30, axis=1), {"eps": 1, "debias": False}
    found = otxp.barycenter(PointCloud(support), measures, **options)
    expected = otxp.barycenter(cdist(support, support, "sqeuclidean"), measures, **options)
    assert found.dtype == np.float32
    assert np.abs(found - expected).sum() < 1e-3


@pytest.mark.parametrize("eps", [None, 0])
def test_fused_gromov_wasserstein_between_far_features(eps):
    x, y = clouds(3000)
    spaces = PointCloud(x), PointCloud(y)
    found = otxp.gromov_wasserstein(*spaces, cost=PointCloud(x, y), eps=eps)
    expected = otxp.gromov_wasserstein(*spaces, cost=cdist(x, y, "sqeuclidean"), eps=eps)
    assert found.plan.dtype == found.value.dtype == found.error.dtype == np.float32
    assert np.abs(found.plan - expected.plan).sum() < 1e-3


def test_fused_gromov_wasserstein_warns_where_it_cannot_widen():
    x, y = clouds(3000)
    cost = PointCloud(x, y, metric=lambda p, q: cdist(p, q, "sqeuclidean"))
    with pytest.warns(UserWarning, match=ROUNDED_AWAY):
        otxp.gromov_wasserstein(PointCloud(x), PointCloud(y), cost=cost, eps=0)


@pytest.mark.parametrize("mass", [0.9, 0.76])
def test_a_widened_partial_certificate_holds_for_the_given_weights(mass):
    """Three near points move whole, and the rest of the mass must come from the outlier."""
    x, y = np.float32([[0], [0], [0], [2**14]]), np.zeros((2, 1), np.float32)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y), eps=0.5, mass=np.float32(mass))
    lower, upper = map(float, otxp.certify(solution))
    assert lower <= (float(np.float32(mass)) - 0.75) * 2**28 <= upper < 1.01 * lower
