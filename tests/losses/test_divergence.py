import numpy as np
import pytest
from reference import entropic, histogram, objective
from scipy.spatial.distance import cdist

import otxp


def plain_divergence(x, y, a, b, eps, rho=np.inf, metric="sqeuclidean"):
    def value(x, y, a, b):
        cost = cdist(x, y, metric)
        return objective(entropic(cost, a, b, eps, (rho, rho))[0], cost, a, b, eps, (rho, rho))

    mass_term = eps * (a.sum() - b.sum()) ** 2
    return value(x, y, a, b) + (mass_term - value(x, x, a, a) - value(y, y, b, b)) / 2


def test_a_shift_costs_its_square_at_every_eps(xp):
    x = np.random.default_rng(0).random((15, 2))
    cloud = otxp.PointCloud(xp([[x], [x]]), xp([[x], [x + np.array([0.3, 0.4])]]))
    xp.close(
        otxp.sinkhorn_divergence(cloud, eps=[0.002, 0.1, 10]), [[0] * 3, [0.25] * 3], xp.tol / 10
    )


@pytest.mark.parametrize("rho", [None, 0.4])
def test_against_plain_iterations(xp64, rho):
    rng = np.random.default_rng(1)
    x, y, a, b = rng.random((6, 2)), rng.random((8, 2)), histogram(rng, 6), histogram(rng, 8)
    a[2] = 0
    a = a / a.sum() * (1.5 if rho else 1)
    value = otxp.sinkhorn_divergence(otxp.PointCloud(xp64(x), xp64(y)), a, b, eps=0.1, rho=rho)
    xp64.close(value, plain_divergence(x, y, a, b, 0.1, rho or np.inf), 1e-9)


def test_it_is_not_negative():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(40, 12, 2))
    y = x + rng.normal(size=x.shape) * np.geomspace(1e-9, 1, 40)[:, None, None]
    for metric in ("sqeuclidean", "euclidean"):
        for rho in (None, 1.0):
            assert (
                otxp.sinkhorn_divergence(otxp.PointCloud(x, y, metric=metric), rho=rho).min() >= 0
            )


def test_the_self_terms_take_few_passes():
    x = np.random.default_rng(3).random((200, 2))
    # The term across is over at once, as all of it goes to one point.
    for eps in (1e-4, 1e-2, 1):
        assert otxp.sinkhorn_divergence(otxp.PointCloud(x, [[0, 0]]), eps=eps, max_iter=14) > 0


def test_the_callers_leaf(ad):
    def loss(y):
        return otxp.sinkhorn_divergence(otxp.PointCloud([0, 1], y))

    ad.close(loss(ad([2, 3])), 4.0)
    ad.close(ad.grad(loss, [2, 3])[0], [2, 2], 10 * ad.tol)


def test_coincident_points(ad):
    def loss(x):
        return otxp.sinkhorn_divergence(otxp.PointCloud(x, [3, 4], metric="euclidean"), eps=1)

    ad.close(loss(ad([0, 1])), 2.620115)
    ad.close(ad.grad(loss, [0, 1])[0], [-0.365529, -0.634471])


def test_an_asymmetric_metric():
    x, y, w = np.array([[0.0], [1], [3]]), np.array([[2.0], [4], [5]]), np.full(3, 1 / 3)

    def uphill(p, q):
        return np.maximum(q.T - p, 0) ** 2 + np.abs(q.T - p) ** 1.5

    expected = plain_divergence(x, y, w, w, 1.0, metric=lambda p, q: uphill(p, q).item())
    assert otxp.sinkhorn_divergence(otxp.PointCloud(x, y, metric=uphill), eps=1) == pytest.approx(
        expected
    )


def test_what_makes_no_sense():
    with pytest.raises(TypeError, match="PointCloud or a Grid"):
        otxp.sinkhorn_divergence(np.eye(2))
    with pytest.raises(TypeError, match="symmetric"):
        otxp.sinkhorn_divergence(otxp.PointCloud([0], [1]), rho=(1, 2))


def test_a_large_mass_does_not_drown_it():
    cloud, mass = otxp.PointCloud(np.float32([0, 1]), np.float32([0.1, 1.1])), np.full(2, 5e5)
    assert otxp.sinkhorn_divergence(cloud, mass, mass, eps=1) == pytest.approx(1e4, rel=1e-3)
