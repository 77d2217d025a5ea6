"""Derivatives against finite differences and closed forms, on torch and JAX."""

import numpy as np
import pytest
from reference import P_STAR, S, entropic, histogram, problem, slope

import otxp

INF, NAN = np.inf, np.nan
FIELDS = ("value", "value_linear", "value_entropy", "plan", "f", "g", "marginal_a", "marginal_b")


def outputs(x, y, a, b, eps, v, rho=None, **options):
    """Every differentiable output, from weights that are normalised here."""
    if rho is None:
        a, b = a / a.sum(-1)[..., None], b / b.sum(-1)[..., None]
    cost = x if y is None else otxp.PointCloud(x, y)
    solution = otxp.sinkhorn(cost, a, b, eps=eps, rho=rho, tol=1e-13, **options)
    return (*(getattr(solution, name) for name in FIELDS), solution.apply(v), solution.project(v))


def case(name):
    rng = np.random.default_rng(0)
    a, b, eps, v = histogram(rng, 4), histogram(rng, 3), np.array(0.4), rng.random(3)
    cost = rng.random((4, 3))
    if name == "dense":
        return lambda cost, *rest: outputs(cost, None, *rest), (cost, a, b, eps, v)
    if name == "wide batch of clouds":
        return outputs, (rng.random((2, 3, 2)), rng.random((4, 2)), b, a, np.array([0.3, 0.5]), a)
    if name == "iters":
        return lambda cost, *rest: outputs(cost, None, *rest, iters=2), (cost, a, b, eps, v)
    return lambda cost, *rest: outputs(cost, None, *rest), (cost, a, 2 * b, eps, v, np.array(0.8))


CASES = ["dense", "wide batch of clouds", "iters", "unbalanced"]


@pytest.mark.parametrize("name", CASES)
def test_torch_first_and_second_order(on_torch, name):
    import torch

    fn, args = case(name)
    args = [on_torch(x).requires_grad_() for x in args]

    def joined(*args):
        return torch.cat([x.reshape(-1) for x in fn(*args)])

    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(joined, args, fast_mode=True)
        assert torch.autograd.gradgradcheck(joined, args, fast_mode=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long_compile("dense", "iters")
def test_jax_forward_and_reverse(on_jax, name):
    import jax
    from jax.test_util import check_grads

    fn, args = case(name)
    check_grads(jax.jit(fn), tuple(map(on_jax, args)), order=1, eps=1e-5)


@pytest.mark.parametrize("field", ["value", "value_linear"])
@pytest.mark.long_compile("value")
def test_jax_second_order(on_jax, field):
    import jax

    cost, a, b = problem(0, 4, 3)

    def fn(theta):
        weights = a * (1 + theta[1] * np.arange(4))
        solution = otxp.sinkhorn(
            cost ** theta[0], weights / weights.sum(), b, eps=theta[2], tol=1e-13
        )
        return getattr(solution, field)

    theta, step = np.array([1.5, 0.2, 0.3]), 1e-4
    expected = [
        [slope(lambda t, j=j: slope(fn, t, j, step), theta, i, step) for j in np.eye(3)]
        for i in np.eye(3)
    ]
    on_jax.close(jax.jit(jax.hessian(fn))(on_jax(theta)), expected, 1e-5)


def test_the_libraries_agree():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    fn, args = case("dense")

    def loss(*args):
        return sum((k - 3.5) * (x**2).sum() for k, x in enumerate(fn(*args)[:4]))

    with jax.enable_x64():
        theirs = jax.jit(jax.grad(loss, range(4)))(*args)
    leaves = [torch.tensor(x, requires_grad=True) for x in args]
    for ours, other in zip(torch.autograd.grad(loss(*leaves), leaves[:4]), theirs, strict=True):
        np.testing.assert_allclose(ours, other, atol=1e-6)


def test_known_derivatives(ad):
    ad.close(ad.grad(lambda c: -3 * otxp.sinkhorn(c, eps=1).value, S)[0], -3 * P_STAR)
    ad.close(ad.grad(lambda c: otxp.sinkhorn(c, eps=1).plan[0, 0], S)[0], 0.049153 * (2 * S - 1))


def test_no_spread(ad):
    point = [[4.0, -4.0]]
    solution = otxp.sinkhorn(otxp.PointCloud(ad(point), point))
    ad.same_plan(solution.plan, [[1.0]])
    ad.close(solution.value, 0.0)
    ad.close(ad.grad(lambda x: otxp.sinkhorn(otxp.PointCloud(x, point)).value, point)[0], [[0, 0]])


@pytest.mark.parametrize("iters", [None, 2])
def test_padding_and_forbidden_pairs_get_zero_gradient(ad, iters):
    cost = np.array([[0, 1, NAN, INF], [NAN, -INF, INF, 7], [1, 0, 1e30, INF], [INF, INF, 7, 0]])

    def loss(cost, a, b, eps):
        solution = otxp.sinkhorn(cost, a, b, eps=eps, iters=iters, warn=False)
        return solution.value + solution.value_linear + solution.plan[0, 0]

    by_cost, *rest = map(ad.numpy, ad.grad(loss, cost, [1, 0, 1, 1], [1, 1, 0, 1], 1.0))
    assert all(np.isfinite(x).all() for x in (by_cost, *rest))
    assert not by_cost[1].any()
    assert not by_cost[:, 2].any()
    assert not by_cost[np.isinf(cost)].any()
    assert by_cost[0, 0] > 0


@pytest.mark.parametrize("field", ["value", "value_linear"])
def test_a_zero_weight_has_its_one_sided_derivative(ad64, field):
    cost, a, b = problem(1)
    a[2], b[1] = 0, 0

    def loss(a, b):
        return getattr(otxp.sinkhorn(cost, a / a.sum(), b / b.sum(), eps=0.2, tol=1e-13), field)

    by_a, by_b = map(ad64.numpy, ad64.grad(loss, a, b))
    step = 1e-7
    assert by_a[2] == pytest.approx(
        (loss(a + step * np.eye(7)[2], b) - loss(a, b)) / step, abs=1e-5
    )
    assert by_b[1] == pytest.approx(
        (loss(a, b + step * np.eye(5)[1]) - loss(a, b)) / step, abs=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"rho": 0.7}, {"mass": 0.95}], ids=str)
def test_zero_weights_have_their_one_sided_second_derivatives(on_torch, options):
    import torch

    cost, a, b = problem(1)
    a[2], b[1] = 0, 0
    score = on_torch(np.random.default_rng(0).normal(size=cost.shape))
    weights = on_torch(np.concatenate([a, b])).requires_grad_()

    def gradient(weights):
        a, b = (x / x.sum() for x in weights.split(cost.shape))
        plan = otxp.sinkhorn(on_torch(cost), a, b, eps=0.2, tol=1e-13, **options).plan
        return torch.autograd.grad((plan * score).sum(), weights, create_graph=True)[0]

    direction, step = on_torch(np.linspace(1, 2, len(weights))), 1e-7
    (found,) = torch.autograd.grad(gradient(weights), weights, direction)
    expected = (gradient(weights + step * direction) - gradient(weights)) / step
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_grids_empty_cells_have_the_derivatives_that_a_matrix_gives(on_torch):
    import torch

    rng, axis = np.random.default_rng(0), np.linspace(0, 1, 4)
    a, b = histogram(rng, 4), histogram(rng, 4)
    a[1], b[2] = 0, 0

    def derivatives(cost):
        given = [on_torch(x).requires_grad_() for x in (a, b, np.array(0.1))]
        shares = (x / x.sum() for x in given[:2])
        solution = otxp.sinkhorn(cost, *shares, eps=given[2], tol=1e-12)
        first = torch.autograd.grad(solution.f[1] + 2 * solution.g[2], given, create_graph=True)
        second = torch.autograd.grad(first[2], given)
        return np.hstack([on_torch.numpy(x.detach()) for x in (*first, *second)])

    expected = derivatives((axis[:, None] - axis) ** 2)
    assert derivatives(otxp.Grid(axis)) == pytest.approx(expected, abs=1e-8)


def test_iterative_solve(ad):
    """Past the size of the direct solve."""
    rng = np.random.default_rng(2)
    x, y, direction = rng.random((140, 2)), rng.random((135, 2)), rng.normal(size=(140, 2))

    def loss(x, tol=None):
        return otxp.sinkhorn(otxp.PointCloud(x, y), eps=0.005, tol=tol).project(y)[:9, 0].sum()

    expected = slope(lambda x: loss(x, 1e-13), x, direction, 1e-6)
    assert np.sum(ad.numpy(ad.grad(loss, x)[0]) * direction) == pytest.approx(
        expected, rel=100 * ad.tol
    )


@pytest.mark.parametrize("n", [6, 140])
@pytest.mark.long_compile
def test_a_plan_that_is_nearly_a_permutation(ad, n):
    cost = 1 - np.eye(n) + 0.1 * np.random.default_rng(3).random((n, n))
    gradient = ad.grad(lambda c: otxp.sinkhorn(c, eps=0.01).value_linear, cost)[0]
    ad.close(gradient, np.eye(n) / n)


def test_a_failed_linear_solve_warns(ad64):
    x, y = np.random.default_rng(4).random((2, 140, 2))
    start = otxp.sinkhorn(otxp.PointCloud(x, y), eps=0.005, tol=1e-9)

    def loss(x):
        return (
            otxp.sinkhorn(otxp.PointCloud(x, y), eps=0.005, init=start, max_iter=2)
            .plan[0, :70]
            .sum()
        )

    with pytest.warns(otxp.ConvergenceWarning, match="linear solve"):
        ad64.numpy(ad64.grad(loss, x)[0])


def test_default_eps_is_a_constant(ad64):
    cost, a, b = problem(5)
    plan = entropic(cost, a, b, otxp.sinkhorn(cost, a, b).eps)[0]
    ad64.same_plan(ad64.grad(lambda c: otxp.sinkhorn(c, a, b).value, cost)[0], plan)


def test_weights_across_a_nearly_empty_cut(ad):
    def solve(b):
        return otxp.sinkhorn(S, None, b / b.sum(), eps=0.03)

    ad.close(ad.grad(lambda b: solve(b).marginal_b[0], [0.5, 0.5])[0], [0.5, -0.5])
    with pytest.warns(otxp.ConvergenceWarning, match="splits the points into groups"):
        ad.numpy(ad.grad(lambda b: solve(b).plan[0, 1], [0.5, 0.5])[0])


def test_huge_padding_leaves_the_derivative_for_weights(ad):
    def loss(a):
        a = a * ad([1, 1, 0])
        cost = [[0, 1, 2, 3], [1, 0, 1, 2], [1e30] * 4]
        return otxp.sinkhorn(cost, a / a.sum(), eps=0.5).value_linear

    def unpadded(a):
        return otxp.sinkhorn(
            [[0, 1, 2, 3], [1, 0, 1, 2]], a / a.sum(), eps=0.5, tol=1e-12
        ).value_linear

    expected = [slope(unpadded, np.ones(2), d) for d in np.eye(2)]
    ad.close(ad.grad(loss, [1, 1, 1])[0], [*expected, 0], 10 * ad.tol)
