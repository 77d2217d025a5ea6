"""`gromov_wasserstein(mass=)` against POT, the LP and the definition of its energy."""

import pickle

import numpy as np
import pytest
from backends import assert_same_plan
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from scipy.special import kl_div
from soak.references.gromov import energy, gradient, within

from otxp import InfeasibleError, PointCloud, gromov_wasserstein


def shapes(seed=0, n=7, m=9):
    """Two clouds, and weights of the totals 1 and 1.3."""
    rng = np.random.default_rng(seed)
    x, y = rng.exponential(size=(n, 2)) * (0.8, 0.4), rng.exponential(size=(m, 3)) * (0.7, 0.4, 0.2)
    return x, y, rng.dirichlet(np.full(n, 5)), 1.3 * rng.dirichlet(np.full(m, 5))


def least_cost(cost, a, b, mass):
    n, m = cost.shape
    sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    return linprog(cost.ravel(), sums, np.append(a, b), np.ones((1, n * m)), mass).fun


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_against_pot(seed, fused):
    pot, (x, y, a, b) = pytest.importorskip("ot").gromov, shapes(seed)
    cx, cy, cost = cdist(x, x), cdist(y, y), np.random.default_rng(seed).random((7, 9)) / 5
    options = {"mass": 0.7} | ({"cost": cost, "alpha": 0.6} if fused else {})
    if fused:
        hard = pot.partial_fused_gromov_wasserstein(cost, cx, cy, a, b, 0.7, alpha=0.6)
    else:
        hard = pot.partial_gromov_wasserstein(cx, cy, a, b, 0.7)
    exact = gromov_wasserstein(cx, cy, a, b, eps=0, init=np.outer(a, b), **options)
    theirs = energy(cx, cy, hard)
    theirs = 0.6 * theirs + 0.4 * np.sum(cost * hard) if fused else theirs
    assert exact.value == pytest.approx(theirs, 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_entropic_steps_against_pot(seed):
    """With uniform weights, POT's entropy and the KL divergence differ by a constant."""
    ot, (x, y, *_) = pytest.importorskip("ot"), shapes(seed)
    cx, cy, a, b = cdist(x, x), cdist(y, y), np.full(7, 1 / 7), np.full(9, 1.3 / 9)
    theirs = ot.gromov.entropic_partial_gromov_wasserstein(cx, cy, a, b, 0.3, 0.7)
    assert_same_plan(gromov_wasserstein(cx, cy, a, b, eps=0.3, mass=0.7).plan, theirs, 1e-4)
    cost = np.random.default_rng(seed).random((7, 9))
    plan = gromov_wasserstein(cx, cy, a, b, eps=0.2, cost=cost, alpha=0.6, mass=0.7).plan
    step = 0.6 * gradient(cx, cy, plan) + 0.4 * cost
    assert_same_plan(plan, ot.partial.entropic_partial_wasserstein(a, b, step, 0.2, 0.7), 1e-5)


@pytest.mark.parametrize("form", ["matrices", "clouds", "streamed", "mixed", "asymmetric"])
@pytest.mark.parametrize("mass", [0.4, "max"])
def test_an_exact_plan_is_stationary(form, mass):
    x, y, a, b = shapes(1)
    cx, cy = within(x), within(y)
    if form == "asymmetric":
        cx, cy = (np.random.default_rng(0).random(c.shape) for c in (cx, cy))
    given = {
        "clouds": (PointCloud(x), PointCloud(y)),
        "streamed": (PointCloud(x, stream=True), PointCloud(y)),
        "mixed": (PointCloud(x), cy),
    }.get(form, (cx, cy))
    solved = gromov_wasserstein(*given, a, b, eps=0, mass=mass)
    for solution in solved, pickle.loads(pickle.dumps(solved.T)).T:
        plan, moved = solution.plan, 1 if mass == "max" else mass
        assert (plan.sum(), solution.mass) == pytest.approx((moved, moved))
        assert np.all(np.append(plan.sum(1) - a, plan.sum(0) - b) < 1e-12)
        np.testing.assert_allclose(solution.marginal_b, plan.sum(0), atol=1e-12)
        assert solution.value == pytest.approx(energy(cx, cy, plan))
        step = gradient(cx, cy, plan)
        assert np.sum(step * plan) == pytest.approx(least_cost(step, a, b, moved), 1e-5)
        assert np.all(solution.f[:, None] + solution.g <= step + 1e-9)


@pytest.mark.long_compile
@pytest.mark.parametrize("eps", [0, 0.5])
def test_every_library_with_padding_and_a_batch(xp, eps, request):
    if xp.library == "jax" and eps and "not slow" in request.config.option.markexpr:
        pytest.skip("slow")
    x, y, a, b = shapes()
    cx, cy = cdist(x, x), cdist(y, y)
    padded = np.pad(cx, (0, 1), constant_values=np.nan), cy, np.append(a, 0), b
    found = gromov_wasserstein(*map(xp, padded), eps=eps, mass=xp([0.5, 0.8]))
    found = pickle.loads(pickle.dumps(found))
    for k, mass in enumerate([0.5, 0.8]):
        plan = gromov_wasserstein(cy, cx, b, a, eps=eps, mass=mass).plan.T
        xp.same_plan(found.plan[k, :7, :], plan, 10 * xp.tol)
        value = energy(cx, cy, plan) + eps * kl_div(plan, np.outer(a, b)).sum()
        xp.close(found.value[k], value, 10 * xp.tol)


def test_a_part_is_found_in_the_whole():
    whole = np.cumsum(np.random.default_rng(0).random((40, 2)) ** 2, axis=0)
    whole[30:] = 30 * np.random.default_rng(1).normal(size=(10, 2))
    cx, cy = cdist(whole[:30], whole[:30]), cdist(whole, whole)
    found = gromov_wasserstein(cx, cy, np.ones(30), np.ones(40), eps=0, mass="max")
    assert found.marginal_b[30:].sum() <= 1
    assert found.value < 0.05 * cx.var() * 30**2


@pytest.mark.parametrize("eps", [0, 0.3])
def test_gradients(on_torch, eps):
    x, y, a, b = shapes()
    arrays, rng = [cdist(x, x), cdist(y, y), a, b, np.array(0.6)], np.random.default_rng(1)

    def value(cx, cy, a, b, mass):
        return gromov_wasserstein(cx, cy, a, b, eps=eps, mass=mass, tol=1e-9).value

    for k, found in enumerate(on_torch.grad(value, *arrays)):
        step = 1e-5 * rng.normal(size=arrays[k].shape)
        up, down = (value(*arrays[:k], arrays[k] + s * step, *arrays[k + 1 :]) for s in (1, -1))
        assert np.sum(on_torch.numpy(found) * step) == pytest.approx((up - down) / 2, 1e-3, 1e-10)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mass": 0}, ValueError, "mass is 0.0, but must be positive"),
        ({"mass": 1.1}, ValueError, "mass is 1.1, but must lie between"),
        ({"mass": "all"}, ValueError, "or 'max'"),
        ({"mass": 0.5, "rho": 1}, ValueError, "both given"),
        (
            {"mass": 0.5, "eps": 0, "cost": [[0, np.inf, np.inf], *[[np.inf] * 3] * 2]},
            InfeasibleError,
            "lower mass",
        ),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        gromov_wasserstein(np.eye(3), np.eye(3), **options)


@pytest.mark.parametrize("form", ["matrices", "clouds", "float32"])
@pytest.mark.parametrize("whole_first", [False, True])
def test_an_exact_part_is_found_exactly(form, whole_first):
    """A descent alone ends with the part slid along the spiral."""
    t, order = np.linspace(1, 4 * np.pi, 60), np.random.default_rng(0).permutation(60)
    spiral = np.column_stack([t * np.cos(t), t * np.sin(t)])
    clouds = [spiral[:40], spiral[order]][:: -1 if whole_first else 1]
    dtype = np.float32 if form == "float32" else np.float64
    spaces = [PointCloud(x) if form == "clouds" else cdist(x, x).astype(dtype) for x in clouds]
    found = gromov_wasserstein(
        *spaces, *(np.ones(len(x), dtype) for x in clouds), eps=0, mass="max"
    )
    plan = found.plan.T if whole_first else found.plan
    np.testing.assert_allclose(plan, np.eye(60)[:40, order], atol=1e-5)
