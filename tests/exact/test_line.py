"""`emd` between points on a line, which it sorts."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

import otxp


def line(kind):
    rng = np.random.default_rng(0)
    x, y, a, b = rng.normal(size=200), rng.normal(size=230) + 1, rng.random(200), rng.random(230)
    if kind == "ties":
        x, y, a, b = x.round(), y[:200].round(), np.ones(200), np.ones(200)
    if kind == "even":
        y, a, b = y[:200], np.ones(200), np.ones(200)
    if kind == "padding":
        a[::3], b[::4], x[0], y[0] = 0, 0, -1e9, 1e9
    return x[:, None], y[:, None], 3 * a / a.sum(), 3 * b / b.sum()


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cityblock"])
@pytest.mark.parametrize("kind", ["plain", "ties", "even", "padding"])
def test_the_plan_and_the_duals_prove_each_other_optimal(kind, metric):
    x, y, a, b = line(kind)
    solution, cost = otxp.emd(otxp.PointCloud(x, y, metric=metric), a, b), cdist(x, y, metric)
    plan, f, g = solution.plan, solution.f, solution.g
    assert plan.min() >= 0
    np.testing.assert_allclose(plan.sum(1), a, atol=1e-14)
    np.testing.assert_allclose(plan.sum(0), b, atol=1e-14)
    assert (f[:, None] + g <= cost * (1 + 1e-12) + 1e-12).all()
    np.testing.assert_allclose([(plan * cost).sum(), a @ f + b @ g], solution.value, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gap_between_far_clusters_spoils_neither_value_nor_duals(dtype):
    x = np.repeat([0, 1e7, 1e7], 70).astype(dtype)[:, None]
    y = np.repeat([1, 1e7 + 1, 1e7 + 1], 110).astype(dtype)[:, None]
    solution = otxp.emd(otxp.PointCloud(x, y))
    dual = solution.f.mean() + solution.g.mean()
    np.testing.assert_allclose([solution.value, dual], 1, rtol=1e-6)


def test_a_far_point_does_not_round_the_duals_of_the_others():
    x, y, a, b = line("padding")
    a[0] = 1e-20
    solution = otxp.emd(otxp.PointCloud(x, y), a, b)
    slack = cdist(x, y, "sqeuclidean") - solution.f[:, None] - solution.g
    assert slack[1:, 1:].min() > -1e-12
    assert np.abs(slack[1:, 1:][solution.plan[1:, 1:] > 0]).max() < 1e-12


def test_a_long_line_agrees_with_scipy():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=100_000), rng.exponential(size=90_000)
    solution = otxp.emd(otxp.PointCloud(x[:, None], y[:, None], metric="euclidean"))
    np.testing.assert_allclose(solution.value, wasserstein_distance(x, y), rtol=1e-10)
