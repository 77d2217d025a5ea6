"""The logarithm of a plan, far below where the plan underflows."""

import numpy as np
import pytest
from reference import S, entropic, problem, slope
from scipy.special import expit

import otxp


def reference(cost, a, b, eps, rho=np.inf, iters=None):
    _, f, g = entropic(cost, a, b, eps, (rho, rho), iters)
    with np.errstate(divide="ignore"):
        return np.log(np.outer(a, b)) + (f[:, None] + g - cost) / eps


def hard_problem():
    """A far pair, row and column, a forbidden pair, and a point without weight on each side."""
    cost, a, b = problem(0, 5, 6)
    cost[0, 1], cost[1, 2], a[4], b[5] = 300, np.inf, 0, 0
    cost[3], cost[:, 4] = cost[3] + 200, cost[:, 4] + 150
    return cost, a / a.sum(), b / b.sum()


@pytest.mark.parametrize(("rho", "iters"), [(None, None), (0.5, None), (None, 3), (0.5, 3)])
@pytest.mark.long_compile("None-None")
def test_values_at_every_depth(xp, rho, iters):
    cost, a, b = hard_problem()
    expected = reference(cost, a, b, 0.3, rho or np.inf, iters)
    assert np.exp(expected[0, 1]) == 0
    cost[4, 0] = np.nan
    found = xp.numpy(otxp.sinkhorn(*map(xp, (cost, a, b)), eps=0.3, rho=rho, iters=iters).log_plan)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=20 * xp.tol)


@pytest.mark.parametrize(("rho", "iters"), [(None, None), (0.5, None), (None, 3), (0.5, 3)])
def test_derivatives_at_every_depth(on_torch, rho, iters):
    rng, given = np.random.default_rng(0), (*hard_problem(), np.array(0.3))
    finite = np.isfinite(reference(*given))
    probe = rng.normal(size=finite.sum())

    def loss(cost, a, b, eps):
        a, b = a / a.sum(), b / b.sum()
        solution = otxp.sinkhorn(cost, a, b, eps=eps, rho=rho, iters=iters, tol=1e-11)
        return solution.log_plan[on_torch(finite, bool)] @ on_torch(probe)

    for k, gradient in enumerate(map(on_torch.numpy, on_torch.grad(loss, *given))):

        def expected(x, k=k):
            cost, a, b, eps = *given[:k], x, *given[k + 1 :]
            return (
                reference(cost, a / a.sum(), b / b.sum(), eps, rho or np.inf, iters)[finite] @ probe
            )

        direction = rng.normal(size=gradient.shape) * (given[k] != 0)
        assert np.isfinite(gradient).all()
        wanted = slope(expected, given[k], direction)
        assert np.sum(gradient * direction) == pytest.approx(wanted, rel=1e-4)


def test_the_gradient_where_the_plan_is_zero(ad):
    def corner(cost):
        return otxp.sinkhorn(cost, eps=1, iters=3).log_plan[0, 1]

    def expected(cost):
        return reference(cost, *np.full((2, 2), 0.5), 1, iters=3)[0, 1]

    value, gradient = ad.value_and_grad(corner, 200 * S)
    ad.close(value, -200 - np.log(2), 1e-4)
    ad.close(
        gradient, [[slope(expected, 200 * S, np.outer(i, j)) for j in np.eye(2)] for i in np.eye(2)]
    )


def test_an_exact_plan_has_its_logarithm():
    assert otxp.emd(S).log_plan.tolist() == [[-np.log(2), -np.inf], [-np.inf, -np.log(2)]]


@pytest.mark.long_compile
def test_permutations_and_masks(xp):
    x, weights = np.array([0.9, 0.1, 0.5, 0.3, np.nan]), [1, 1, 1, 1, 0]
    options = {"weights": weights, "squash": None, "eps": 0.004, "log": True, "iters": 5}
    a = np.full(4, 0.25)
    for operator, y, b in (
        (otxp.soft_permutation, np.linspace(0, 1, 4), a),
        (lambda x, **options: otxp.soft_topk_mask(x, 1, **options), [0, 1], [0.75, 0.25]),
    ):
        logs = np.full((5, 5), -np.inf)
        logs[:4, : len(y)] = reference((x[:4, None] - y) ** 2, a, b, 0.004, iters=5) + np.log(4)
        found = xp.numpy(operator(xp(x), **options))
        assert np.min(found, where=np.isfinite(found), initial=0) < -110
        np.testing.assert_allclose(found, logs if len(y) == 4 else logs[:, 1], rtol=1e-5, atol=1e-4)


def test_a_converged_mask_of_two_is_a_logistic_function_and_its_limit_is_hard():
    found = otxp.soft_topk_mask([0.0, 1.0], 1, squash=None, eps=0.001, log=True)
    np.testing.assert_allclose(found, [-1000, np.log(expit(1000))], atol=1e-5)
    assert otxp.soft_topk_mask([0.0, 1.0], 1, eps=0, log=True).tolist() == [-np.inf, 0]
