"""The Sinkhorn divergence against plain iterations and closed forms."""

import pickle

import numpy as np
import pytest
from reference import P_STAR, divergence, entropic, histogram, marginal_error, objective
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
@pytest.mark.long_compile("None")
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


def test_the_solves_within_a_measure_take_few_passes():
    x = np.random.default_rng(3).random((200, 2))
    # The solve from a to b ends at once, since all mass goes to one point.
    for eps in (1e-4, 1e-2, 1):
        assert otxp.sinkhorn_divergence(otxp.PointCloud(x, [[0, 0]]), eps=eps, max_iter=14) > 0


def test_the_gradient_reaches_the_callers_points(ad):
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


def test_a_rho_for_each_side_is_refused():
    with pytest.raises(TypeError, match="symmetric"):
        otxp.sinkhorn_divergence(otxp.PointCloud([0], [1]), rho=(1, 2))


def test_a_large_mass_costs_no_digits():
    cloud, mass = otxp.PointCloud(np.float32([0, 1]), np.float32([0.1, 1.1])), np.full(2, 5e5)
    assert otxp.sinkhorn_divergence(cloud, mass, mass, eps=1) == pytest.approx(1e4, rel=1e-3)


def padded_pair(mass=1.0):
    rng = np.random.default_rng(1)
    x, y, a, b = rng.random((6, 2)), rng.random((8, 2)), histogram(rng, 6), histogram(rng, 8)
    a[2] = 0
    return x, y, a / a.sum() * mass, b * mass


@pytest.mark.parametrize("rho", [None, 0.4])
def test_the_three_solutions(xp, rho):
    if xp.library == "jax" and rho:
        pytest.skip("JAX compiles for seconds, and the other libraries take the same code")
    x, y, a, b = padded_pair(3.0)
    result = otxp.debiased_sinkhorn(otxp.PointCloud(xp(x), xp(y)), a, b, eps=0.1, rho=rho)
    rho = rho or np.inf
    xp.close(result.value, plain_divergence(x, y, a, b, 0.1, rho))
    solutions = result.across, result.within_a, result.within_b
    for solution, (p, q, u, v) in zip(
        solutions, [(x, y, a, b), (x, x, a, a), (y, y, b, b)], strict=True
    ):
        plan, f, _ = entropic(cdist(p, q, "sqeuclidean"), u, v, 0.1, (rho, rho))
        xp.same_plan(solution.plan, plan, 10 * xp.tol)
        assert xp.numpy(solution.n_iter) > 0
        if rho < np.inf:
            xp.close(solution.f, f, 10 * xp.tol)
    assert xp.numpy(result.converged)
    assert xp.numpy(result.error) == max(xp.numpy(solution.error) for solution in solutions)


@pytest.mark.parametrize("rho", [None, 0.4])
def test_a_warm_start_saves_steps_and_a_stale_one_does_no_harm(rho):
    x, y = np.random.default_rng(0).random((2, 600, 2))
    options = {"a": np.full(600, 0.01), "b": np.full(600, 0.01), "eps": 0.01, "rho": rho}
    cold = otxp.debiased_sinkhorn(otxp.PointCloud(x, y), **options)
    far = otxp.debiased_sinkhorn(otxp.PointCloud(100 * x, 100 * y), **options | {"eps": 300})
    warm, stale = (
        otxp.debiased_sinkhorn(otxp.PointCloud(x, y), init=init, **options) for init in (cold, far)
    )
    assert [warm.value, stale.value] == pytest.approx([cold.value] * 2, abs=1e-8)
    assert max(warm.across.n_iter, warm.within_a.n_iter, warm.within_b.n_iter) <= 2
    assert stale.within_a.n_iter <= 3 * cold.within_a.n_iter


def test_the_status_is_that_of_the_worst_solve():
    x, y, a, b = padded_pair()
    with pytest.warns(otxp.ConvergenceWarning):
        result = otxp.debiased_sinkhorn(otxp.PointCloud(x, y), a, b, eps=[0.003, 100], max_iter=6)
    assert result.converged.tolist() == [False, True]
    assert result.error[0] >= marginal_error(result.across.plan[0], a, b) > 1e-6


def test_the_result_has_a_gradient_and_can_be_stored_and_started_from(on_torch):
    def loss(y, init=None):
        return otxp.debiased_sinkhorn(otxp.PointCloud([0, 1], y), eps=1, init=init)

    stored = pickle.loads(pickle.dumps(loss(on_torch([2, 3]))))
    on_torch.close(stored.value, 4.0)
    on_torch.same_plan(stored.within_b.plan, P_STAR)
    on_torch.close(on_torch.grad(lambda y: loss(y, stored).value, [2, 3])[0], [2, 2], 1e-5)
    with pytest.raises(TypeError, match="what debiased_sinkhorn returned"):
        loss([2, 3], stored.across)
    with pytest.raises(ValueError, match="init's g has shape"):
        loss(on_torch([2, 3, 4]), stored)


def test_a_loop_under_jit_carries_the_result(on_jax):
    jax = pytest.importorskip("jax")

    def step(old, y):
        new = otxp.debiased_sinkhorn(otxp.PointCloud([0, 1], y), eps=1, init=old, warn=False)
        return new, new.value

    def values(ys):
        return jax.lax.scan(step, step(None, ys[0])[0], ys)[1]

    assert jax.eval_shape(values, on_jax([[2, 3], [3, 4]])).shape == (2,)


# The ends are far apart, though both are close to the middle. No points have these distances.
BENT = np.array([[0, 0.1, 9], [0.1, 0, 0.1], [9, 0.1, 0]])
ENDS, MIDDLE = np.array([0.5, 0, 0.5]), np.array([0, 1.0, 0])


@pytest.mark.long_compile
def test_a_negative_divergence_and_its_gradient(ad):
    """All of the ends' mass moves for 0.1, and their own plan pays the entropy log 2."""
    matrix = np.pad(BENT, (0, 1), constant_values=np.nan)
    a, b = np.append(ENDS, 0), np.append(MIDDLE, 0)
    value, gradient = ad.value_and_grad(
        lambda m: otxp.sinkhorn_divergence(m, a, b, eps=0.5), matrix
    )
    ad.close(value, 0.1 - 0.5 * np.log(2) / 2)
    ad.close(gradient, np.outer(a, b) - np.diag(a + b) / 2)


def test_three_solutions_on_one_matrix():
    a = histogram(np.random.default_rng(0), 4, 3)
    first = otxp.debiased_sinkhorn(BENT, a, a[0], eps=0.5)
    again = otxp.debiased_sinkhorn(BENT, a, a[0], eps=0.5, init=first)
    expected = [divergence(BENT, row, a[0], 0.5) for row in a]
    np.testing.assert_allclose([first.value, again.value], [expected] * 2, atol=1e-6)


def test_bad_matrices():
    for place, entry in ((0, 2), 8), ((2, 0), np.inf), ((0, 0), 1e-6), ((0, 2), np.nan):
        matrix = BENT.copy()
        matrix[place] = entry
        with pytest.raises(ValueError, match=rf"cost\[{place[0]}, {place[1]}\] is {entry:g}"):
            otxp.sinkhorn_divergence(matrix, ENDS, MIDDLE)
    with pytest.raises(ValueError, match="square"):
        otxp.sinkhorn_divergence(BENT[:2])
    assert otxp.sinkhorn_divergence(BENT + 1e-15 * np.tri(3), eps=1) == pytest.approx(0, abs=1e-6)


@pytest.mark.long_compile
def test_bad_matrices_under_jit(on_jax):
    import jax

    solve = jax.jit(lambda m: otxp.sinkhorn_divergence(m, eps=1.0, warn=False))
    found = solve(on_jax([BENT, np.triu(BENT)]))
    np.testing.assert_allclose(found, [0, np.nan], atol=1e-6)


@pytest.mark.parametrize(("eps", "mass"), [(1e5, 2), (1, 1e6)], ids=["huge eps", "huge mass"])
def test_fixed_iterations_with_rho_keep_their_digits_in_float32(eps, mass):
    x, y, a = np.array([[0.0], [1]]), np.array([[0.5], [2]]), np.full(2, mass / 2)
    cloud = otxp.PointCloud(np.float32(x), np.float32(y))
    found = otxp.sinkhorn_divergence(cloud, a, a, eps=eps, rho=1, iters=50)
    assert found == pytest.approx(plain_divergence(x, y, a, a, eps, 1), rel=1e-4)
