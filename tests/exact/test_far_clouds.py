"""Float32 clouds that are far apart get the plans that SciPy finds for their costs in float64."""

import pickle

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import otxp
from otxp import PointCloud
from otxp._exact import precision


def far(n, d, shift=1e5, seed=0):
    x, y = np.random.default_rng(seed).normal(size=(2, n, d))
    return x.astype(np.float32), (y + shift).astype(np.float32)


def matching(x, y, metric="sqeuclidean"):
    return linear_sum_assignment(cdist(x.astype(float), y.astype(float), metric))[1]


@pytest.mark.parametrize("stream", [None, False, True])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine"])
@pytest.mark.parametrize(("n", "d", "shift"), [(20, 3, 1e4), (200, 3, 1e3), (60, 40, 1e4)])
def test_the_matching_is_that_of_float64(n, d, shift, metric, stream):
    x, y = far(n, d, shift)
    cloud, expected = PointCloud(x, y, metric=metric, stream=stream), matching(x, y, metric)
    np.testing.assert_array_equal(otxp.assign(cloud), expected)
    np.testing.assert_array_equal(otxp.assign(cloud, limit=np.inf), expected)
    solution = pickle.loads(pickle.dumps(otxp.emd(cloud)))
    np.testing.assert_array_equal(solution.assignment(), expected)
    np.testing.assert_allclose(solution.transport(), y[expected], rtol=1e-6)
    value, bounds = cdist(x, y, metric)[np.arange(n), expected].mean(), otxp.certify(solution)
    assert bounds.lower <= value <= bounds.upper
    assert solution.value == pytest.approx(value, 1e-5)
    assert solution.value.dtype == solution.plan.dtype == solution.f.dtype == np.float32


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pairs", [0, 24])
def test_partial_plans(pairs, stream):
    x, y = far(32, 2)
    costs = np.pad(cdist(x, y, "sqeuclidean"), (0, 32 - pairs))
    costs[32:, 32:] = np.inf
    expected = np.eye(len(costs))[linear_sum_assignment(costs)[1]][:32, :32] / 32
    plan = otxp.emd(PointCloud(x, y, stream=stream), mass=pairs / 32).plan
    np.testing.assert_allclose(plan, expected, atol=1e-7)


@pytest.mark.parametrize("d", [2, 9])
def test_one_far_problem_in_a_batch_with_padding(d):
    x, y = map(np.stack, zip(far(50, d, 0), far(50, d), far(50, d), strict=True))
    expected = [matching(p[:20], q[:20]) for p, q in zip(x, y, strict=True)]
    x[:, 20:] = y[:, 20:] = np.nan
    mask = np.tile(np.arange(50) < 20, (3, 1))
    found = otxp.emd(PointCloud(x, y), mask, mask).assignment()
    np.testing.assert_array_equal(found[:, :20], expected)
    mask[2], expected[2] = False, np.full(20, -1)
    found = otxp.assign(PointCloud(x, y), rows=mask, columns=mask)
    np.testing.assert_array_equal(found[:, :20], expected)


@pytest.mark.parametrize("clusters", [3, 10, 30])
def test_clouds_of_far_clusters(clusters):
    centres = np.random.default_rng(1).normal(size=(clusters, 2)).astype(np.float32) * 1e4
    x, y = (p + centres[np.arange(300) % clusters] for p in far(300, 2, 1e4))
    np.testing.assert_array_equal(otxp.assign(PointCloud(x, y)), matching(x, y))


@pytest.mark.parametrize(("metric", "shift"), [("sqeuclidean", 1e5), ("euclidean", 1e3)])
def test_a_few_far_points(metric, shift):
    x, y = far(300, 2, 0)
    y[-9:] += shift
    found = otxp.assign(PointCloud(x, y, metric=metric))
    np.testing.assert_array_equal(found, matching(x, y, metric))


def test_distances_in_the_plane_need_the_digits_soonest():
    x, y = far(300, 2, 30)
    found = otxp.assign(PointCloud(x, y, metric="euclidean"))
    np.testing.assert_array_equal(found, matching(x, y, "euclidean"))


@pytest.mark.parametrize("d", [2, 3072])
def test_ordinary_clouds_keep_their_costs(d, monkeypatch):
    monkeypatch.delattr(precision, "between")
    x, y = far(200, d, 1)
    np.testing.assert_array_equal(otxp.assign(PointCloud(x, y)), matching(x, y))


def test_gradients_in_torch():
    torch = pytest.importorskip("torch")
    x, y = far(40, 2)
    moves = x.astype(float) - y[matching(x, y)]
    p, q = torch.tensor(x, requires_grad=True), torch.tensor(y)
    for value in otxp.emd(PointCloud(p, q)).value, otxp.wasserstein_distance(p, q, p=2) ** 2:
        (gradient,) = torch.autograd.grad(value, p)
        np.testing.assert_allclose(gradient.tolist(), moves / 20, rtol=1e-6)


def test_jax_needs_no_float64_of_its_own():
    jax = pytest.importorskip("jax")
    x, y = far(40, 2)
    expected = matching(x, y)

    def both(x):
        cloud = PointCloud(x, y)
        return otxp.assign(cloud), otxp.emd(cloud).assignment()

    with jax.enable_x64(False):
        for found in jax.jit(jax.vmap(both))(np.stack([x, x * np.nan])):
            np.testing.assert_array_equal(found, [expected, np.full(40, -1)])
