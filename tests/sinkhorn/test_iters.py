"""iters= has the values of the log domain, however many iterations share a kernel."""

import warnings

import numpy as np
import pytest
import reference
from reference import entropic, histogram, problem, slope

import otxp


def far_apart(n):
    """A chain of tight pairs, along which the factors grow as fast as they can."""
    places = np.arange(n) ** 2 / n
    return np.abs(places[:, None] - places - 0.3) + 5 * (np.arange(n) == 0)


def skewed(n, least):
    weights = np.geomspace(least, 1, n)
    return weights / weights.sum()


HARD = {
    "even": (far_apart(12), np.full(12, 1 / 12), np.full(12, 1 / 12)),
    "skewed": (far_apart(12), skewed(12, 1e-3), skewed(12, 1e-3)[::-1]),
    "too skewed for products": (far_apart(12), skewed(12, 1e-12), skewed(12, 1e-12)[::-1]),
    "padded": (far_apart(12), np.arange(12) % 3 / 12, np.arange(12) % 2 / 6),
}


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("check", [True, False])
def test_costs_far_beyond_a_kernels_span(xp, name, check):
    cost, a, b = HARD[name]
    weights = () if name == "even" else (xp(a), xp(b))
    for iters in (12,) if xp.library == "jax" else (1, 4, 5, 6, 12):
        plan, f, g = entropic(cost, a, b, 0.02, iters=iters)
        solution = otxp.sinkhorn(xp(cost), *weights, eps=0.02, iters=iters, check=check)
        xp.same_plan(solution.plan, plan, 1e-4 if xp.single else 1e-11)
        found = xp.numpy(solution.f)[:, None] + xp.numpy(solution.g)
        np.testing.assert_allclose(found, f[:, None] + g, atol=2e-5 if xp.single else 1e-11)


@pytest.mark.parametrize("check", [True, False])
def test_gradients_against_differences(ad64, check):
    (cost, a, b), rng = problem(0), np.random.default_rng(1)
    cotangent, moves = rng.normal(size=cost.shape), rng.normal(size=cost.shape)

    def loss(cost):
        plan = otxp.sinkhorn(cost, ad64(a), ad64(b), eps=0.03, iters=7, check=check).plan
        return (plan * ad64(cotangent)).sum()

    expected = slope(lambda c: np.vdot(entropic(c, a, b, 0.03, iters=7)[0], cotangent), cost, moves)
    found = np.vdot(ad64.numpy(ad64.value_and_grad(loss, cost)[1]), moves)
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"rho": 1.0}])
def test_a_tape_keeps_no_matrix_for_each_step(on_torch, options):
    import torch

    def matrices(iters):
        kept = {}

        def keep(x):
            kept[x.untyped_storage().data_ptr()] = x  # Alive, so that no address is used again.
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            cost = on_torch(problem(0, 60, 70)[0]).requires_grad_()
            assert otxp.sinkhorn(cost, eps=0.1, iters=iters, **options).plan.requires_grad
        return sum(x.numel() >= cost.numel() for x in kept.values())

    assert matrices(30) == matrices(2) <= 5


@pytest.mark.parametrize("iters", [None, 2])
def test_unchecked_bad_values_give_nan_in_their_own_problem_without_a_warning(xp, iters):
    if xp.library == "jax" and iters is None:
        pytest.skip("JAX takes the same path as under jit, and compiles for seconds")
    costs, a = np.stack([problem(0)[0]] * 6), histogram(np.random.default_rng(0), 6, 7)
    eps = np.array([0.5, 0.5, 0.5, 0.5, 0.5, -0.5])
    costs[1, 0, 0], costs[2, 3], a[3, :2], a[4] = np.nan, np.inf, (-a[3, 0], 1.0), 2 * a[4]
    with warnings.catch_warnings(action="error"):
        solution = otxp.sinkhorn(xp(costs), xp(a), eps=xp(eps), iters=iters, check=False)
    plans = xp.numpy(solution.plan)
    assert np.isnan(plans[1:]).all()
    assert not xp.numpy(solution.converged)[1:].any()
    expected = entropic(costs[0], a[0], np.full(5, 0.2), 0.5, iters=iters)[0]
    np.testing.assert_allclose(plans[0], expected, atol=1e-4)


def test_shapes_are_checked_all_the_same():
    with pytest.raises(ValueError, match="a has shape"):
        otxp.sinkhorn(np.ones((3, 2)), np.ones(2), eps=1.0, iters=2, check=False)
    with pytest.raises(ValueError, match="progress"):
        otxp.sinkhorn(np.ones((3, 2)), progress=True, check=False)


@pytest.mark.long_compile
def test_a_point_far_beyond_a_huge_rho_changes_nothing(xp):
    cost, a, b = problem(0)
    cost[-1] = 1e17
    expected = entropic(cost, a, b, 0.1, (1e8, 1e8), iters=3)[0]
    xp.same_plan(otxp.sinkhorn(xp(cost), xp(a), xp(b), eps=0.1, rho=1e8, iters=3).plan, expected)


@pytest.mark.parametrize("options", [{"iters": 3}, {"iters": 3, "rho": 1.0}, {}])
@pytest.mark.parametrize("member", ["plan", "log_plan"])
def test_a_plan_may_be_scaled_in_place(on_torch, member, options):
    def loss(cost, scale):
        return scale(getattr(otxp.sinkhorn(cost, eps=0.3, **options), member)).sin().sum()

    (found,) = on_torch.grad(lambda cost: loss(cost, lambda x: x.mul_(6)), problem(0)[0])
    (expected,) = on_torch.grad(lambda cost: loss(cost, lambda x: x * 6), problem(0)[0])
    on_torch.close(found, on_torch.numpy(expected), 1e-12)


def test_a_large_cost_that_is_changed_in_place_has_no_gradient(on_torch, monkeypatch):
    monkeypatch.setattr("otxp._core.checksum.COPIED_UP_TO", 0)
    cost = on_torch(problem(0)[0]).requires_grad_() * 1
    solution = otxp.sinkhorn(cost, eps=0.3, iters=3)
    cost *= 2
    with pytest.raises(RuntimeError, match="changed in place"):
        solution.plan.square().sum().backward()


def test_a_loop_can_carry_solutions_of_any_count_and_weights(on_jax):
    import jax

    x, a = np.arange(3.0), on_jax([0.5, 0.0, 0.5])

    def structure(x, a, iters):
        return jax.tree.structure(otxp.sinkhorn(otxp.PointCloud(x, x), a, eps=1.0, iters=iters))

    inside = []
    jax.eval_shape(lambda *given: inside.append(structure(*given, 1)), x, a)
    assert inside == [structure(np.arange(3), a, 7)]


def test_torchs_older_vectorised_jacobian(on_torch):
    from torch.autograd.functional import jacobian

    (cost, a, b), move = problem(0), np.random.default_rng(1).normal(size=(7, 5))

    def plan(cost):
        return otxp.sinkhorn(cost, a, b, eps=0.3, iters=3).plan

    found = np.tensordot(on_torch.numpy(jacobian(plan, on_torch(cost), vectorize=True)), move)
    expected = slope(lambda cost: entropic(cost, a, b, 0.3, iters=3)[0], cost, move)
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_a_constant_in_the_start_of_plain_steps_costs_no_digits(xp):
    cost, a, b = reference.problem(0)
    start = xp(np.full(len(a), 2.0**16)), xp(0 * b)
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.1, iters=3, init=start)
    xp.same_plan(solution.plan, reference.entropic(cost, a, b, 0.1, iters=3)[0])
