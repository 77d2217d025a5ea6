"""Points whose mass is far below tol, and so hardly shows in the error."""

import numpy as np
import pytest
import reference
from devices import fetch
from scipy.special import logsumexp

import otxp
from otxp._sinkhorn import repair

COST = (np.array([0, 0.5, 3, 3.1])[:, None] - [0.1, 0.6, 3.2, 3.3]) ** 2
FAR = [[0, 1e4], [1e4, 0]]


def weights(w):
    """The two light columns want twice the mass that the two light rows have."""
    a, b = np.array([0.5, 0.5, w, w]), np.array([0.5, 0.5, 3 * w, w])
    return a / a.sum(), b / b.sum()


def potentials(cost, a, b, eps, rho=np.inf):
    """By plain iterations in the log domain, until no potential moves."""
    g, damping = np.zeros(len(b)), 1 / (1 + eps / rho)
    for _ in range(20_000):
        f = -damping * eps * logsumexp((g - cost) / eps, 1, b)
        old, g = g, -damping * eps * logsumexp((f - cost.T) / eps, 1, a)
        if np.abs(g - old).max() < 1e-9 * eps:
            shift = (b @ g - a @ f) / 2 if rho == np.inf else 0.0
            return f + shift, g - shift
    raise AssertionError("The reference has not converged.")


@pytest.mark.parametrize("w", [1e-5, 1e-20])
def test_light_points_that_are_each_others_partners(xp, w):
    a, b = weights(w)
    f, g = potentials(COST, a, b, 0.1)
    assert w != 1e-5 or f[2] == pytest.approx(-6.31, abs=0.005)
    solution = otxp.sinkhorn(xp(COST), a, b, eps=0.1)
    xp.close(solution.f, f, 1e-3)
    if xp.library != "jax":  # Each member would compile the same repair again.
        logs = np.log(np.outer(a, b)) + (f[:, None] + g - COST) / 0.1
        assert xp.numpy(solution.T.top_k(1)[0])[:, 0].tolist() == logs.argmax(0).tolist()
        xp.close(solution.log_plan, logs, 1e-2)
        xp.close(solution.T.project(np.arange(4.0)), np.arange(4) @ np.exp(logs) / b, 1e-2)


def test_a_light_column_follows_the_repair_of_the_others():
    """One light column is right when the loop ends, but shares its rows with some that are not."""
    cost = np.array(
        [
            [11, 14, 0, 13, 8],
            [18, 0, 1, 9, 13],
            [1, 18, 14, 9, 1],
            [6, 13, 12, 15, 14],
            [15, 2, 19, 2, 7],
        ],
        float,
    )
    a, b = (
        np.array([1 - sum(w), *w]) for w in ([1e-7, 1e-7, 1e-8, 1e-7], [1e-7, 2e-7, 1e-8, 1e-7])
    )
    solution = otxp.sinkhorn(cost, a, b, eps=0.2)
    soft_minima = -0.2 * logsumexp((solution.f - cost.T) / 0.2, 1, a)
    np.testing.assert_allclose(solution.g, soft_minima, atol=1e-3)


@pytest.mark.parametrize("rho", [None, 20.0])
@pytest.mark.parametrize("stream", [False, True])
def test_a_light_cluster(rho, stream):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 40, 2)) + 1.5 * (np.arange(40) >= 20)[:, None]
    a, b = (w / w.sum() for w in rng.random((2, 40)) * np.repeat([1, 1e-8], 20))
    f, _ = potentials(((x[:, None] - y) ** 2).sum(-1), a, b, 0.1, rho or np.inf)
    cloud = otxp.PointCloud(np.float32(x), np.float32(y), stream=stream)
    np.testing.assert_allclose(otxp.sinkhorn(cloud, a, b, eps=0.1, rho=rho).f, f, atol=5e-3)


def test_the_gradient_for_a_light_weight_is_its_potential(ad):
    a, b = weights(1e-5)
    f, _ = potentials(COST, a, b, 0.1)
    found = ad.grad(lambda a: otxp.sinkhorn(ad(COST), a / a.sum(), b, eps=0.1).value, a)[0]
    ad.close(found, f - a @ f, 2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_tails_of_gaussians_are_right_and_quiet(dtype):
    t = np.linspace(0, 1, 100)
    a, b = (w / w.sum() for w in np.exp(-((t - [[0.2], [0.6]]) ** 2) / [[0.008], [0.02]]))
    f, _ = potentials((t[:, None] - t) ** 2, a, b, 1e-3)
    solution = otxp.sinkhorn(otxp.Grid(t), a.astype(dtype), b.astype(dtype), eps=1e-3)
    np.testing.assert_allclose(solution.f, f, atol=1e-5)


def test_potentials_that_do_not_settle_are_told_when_they_are_read(monkeypatch):
    monkeypatch.setattr(repair, "MOST_ITERATIONS", 2)
    solution = otxp.sinkhorn(np.float32(COST), *weights(1e-5), eps=0.1)
    assert solution.converged
    with pytest.warns(otxp.ConvergenceWarning, match="very small weights have not converged"):
        solution.f  # noqa: B018


def test_a_partial_value_does_not_depend_on_a_start_that_leaves_a_column_empty():
    cost, a, b = np.array([[0.0, 2.0], [0.1, 3.0]]), [0.5, 0.5], [0.8, 0.2]
    solution = otxp.sinkhorn(
        cost, a, b, eps=0.05, mass=0.3, init=(np.zeros(2), np.array([0, -1.0]))
    )
    plan, product = np.exp(-cost / 0.05) * b, np.outer(a, b)
    plan *= 0.3 / plan.sum()  # No row or column is full.
    entropy = np.sum(plan * np.log(plan / product) - plan + product)
    assert solution.value == pytest.approx(np.sum(plan * cost) + 0.05 * entropy, abs=1e-7)


def test_a_far_row_and_a_far_column_that_rho_drops():
    """They have only each other, so f = d (C - g - eps log b) and the same for g."""
    cost, eps, rho = np.array([[0.0, np.inf], [np.inf, 1e9]]), 0.01, 1.0
    solution, d = otxp.sinkhorn(cost, eps=eps, rho=rho), rho / (rho + eps)
    assert solution.g[1] == pytest.approx(d * (1e9 + eps * np.log(2)) / (1 + d), rel=1e-12)


def test_a_value_at_a_huge_eps_is_the_same_with_a_derivative_for_padded_weights(ad64):
    cost, b = np.array([[0.0, np.inf, 1], [1, 0, 1], [0.5, 2, 1]]), [0.9, 0.1, 0]

    def value(a):
        return otxp.sinkhorn(ad64(cost), a / a.sum(), b, eps=1e4).value

    a = np.array([0.2, 0.5, 0.3])
    f, g = potentials(cost[:, :2], a, np.array(b[:2]), 1e4)
    ad64.close(ad64.value_and_grad(value, a)[0], a @ f + g @ b[:2], 1e-3)


def test_light_mass_that_must_go_far(xp):
    a, b = xp([1 - 4e-5, 4e-5]), xp([1 - 8e-5, 8e-5])
    solution = otxp.sinkhorn(xp(FAR), a, b, eps=0.1, warn=False)
    if xp.numpy(solution.converged) or not xp.single:
        xp.close(solution.value_linear, 0.4, 4e-3)


def test_a_plateau(xp64):
    solution = otxp.sinkhorn(xp64(FAR), [0.999, 0.001], [0.998, 0.002], eps=0.1)
    xp64.close(solution.value_linear, 10.0, 1e-2)
    assert xp64.numpy(solution.n_iter) < (1500 if xp64.on_gpu else 500)  # Its runs are longer.


def test_a_far_row_without_weight_is_projected(xp):
    cloud = otxp.PointCloud(xp([0, 1, -1e9]), xp([0, 1, 2, 3]))
    solution = otxp.sinkhorn(cloud, [0.5, 0.5, 0], [0, 0, 1, 0], eps=0.01)
    xp.close(solution.project([5, 6, 7, 8]), [7, 7, 7])


@pytest.mark.parametrize("shape", [(4, 6), (6, 4)])
@pytest.mark.parametrize("iters", [None, 5])
@pytest.mark.parametrize(("cheaper", "rho"), [(85, 0.1), (95, 1.0), (1e4, 10.0)])
def test_a_cheap_row_without_weight_spares_other_gradients(on_torch, shape, iters, cheaper, rho):
    """The derivative for its own weight is beyond float32."""
    cost, (n, m) = np.random.default_rng(0).random(shape), shape
    cost[0] -= cheaper
    a, b = np.arange(n) / np.arange(n).sum(), np.full(m, 1 / m)

    def loss(a):
        plan = reference.entropic(cost[1:], a, b, 0.1, (rho, rho), iters)[0]
        return 1e6 * np.sum(plan * cost[1:])

    weights = on_torch(a, np.float32).requires_grad_()
    solution = otxp.sinkhorn(on_torch(cost, np.float32), weights, eps=0.1, rho=rho, iters=iters)
    (1e6 * solution.value_linear).backward()
    expected = [reference.slope(loss, a[1:], direction) for direction in np.eye(n - 1)]
    np.testing.assert_allclose(fetch(weights.grad[1:]), expected, rtol=5e-3, atol=1e3)
