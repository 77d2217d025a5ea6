"""Free barycenters against POT, sorting, closed forms and finite differences."""

import numpy as np
import pytest
from finite import differences

import otxp
from otxp import ConvergenceWarning, free_barycenter

ot = pytest.importorskip("ot")

_rng = np.random.default_rng(0)
CLOUDS = [_rng.normal(size=(n, 2)) + 2 * _rng.normal(size=2) for n in (7, 4, 6)]
A = [_rng.dirichlet(np.full(len(y), 4)) for y in CLOUDS]
WEIGHTS, INIT = np.array([0.5, 0.2, 0.3]), _rng.normal(size=(5, 2))
POINTS, MASSES = otxp.pad(CLOUDS, A)
EPS = 0.4


def by_pot(clouds=CLOUDS, a=A, weights=WEIGHTS, init=INIT, eps=0, steps=2000):
    options = {"weights": weights / weights.sum(), "numItermax": steps, "stopThr": 1e-20}
    a = [w / w.sum() for w in a]
    if eps:
        return ot.bregman.free_support_sinkhorn_barycenter(clouds, a, init, eps, **options)
    return ot.lp.free_support_barycenter(clouds, a, init, **options)


def objective(x, clouds):
    return np.mean([ot.emd2([], [], ot.dist(x, y)) for y in clouds])


def test_clouds_of_different_sizes_against_pot(xp):
    a = [xp(3 * w) for w in A]
    xp.close(free_barycenter(list(map(xp, CLOUDS)), a=a, weights=WEIGHTS, init=INIT), by_pot())


@pytest.mark.parametrize("eps", [0, EPS])
def test_plain_steps_against_pot(eps):
    found = free_barycenter(CLOUDS, a=A, weights=WEIGHTS, init=INIT, eps=eps, iters=2, tol=1e-9)
    np.testing.assert_allclose(found, by_pot(eps=eps, steps=2), atol=1e-7)


@pytest.mark.long_compile
def test_an_entropic_batch_is_left_in_place_by_pot(xp):
    """The batch has junk at padding, and in a cloud without weight."""
    points = np.where(MASSES[..., None] > 0, POINTS, np.nan)
    points, a = np.stack([points, points]), np.stack([MASSES, MASSES])
    points[1, 1], a[1, 1] = np.inf, np.nan
    weights, eps = np.array([WEIGHTS, [1, 0, 2]]), [EPS, 0.2]
    found = xp.numpy(free_barycenter(xp(points), a=xp(a), weights=xp(weights), eps=eps, size=4))
    for x, shares, blur in zip(found.astype(float), weights, eps, strict=True):
        assert x.std(0).max() > 0.3  # A single point would be left in place too.
        moved = by_pot(weights=shares, init=x, eps=blur, steps=1)
        np.testing.assert_allclose(x, moved, atol=5 * xp.tol)


@pytest.mark.long_compile
def test_an_exact_batch_with_junk(xp):
    points = np.concatenate([np.where(MASSES[..., None] > 0, POINTS, 1e30), POINTS[:1] * np.nan])
    weights = np.array([[*WEIGHTS, 0], [0, 1, 1, 0]])
    found = free_barycenter(xp(points), a=xp([*MASSES, np.zeros(7)]), weights=weights, init=INIT)
    xp.close(found, [by_pot(weights=shares[:3]) for shares in weights])


def test_on_a_line_it_averages_quantiles():
    clouds = [np.random.default_rng(n).normal(size=n) for n in (12, 6, 4)]
    quantiles = np.mean([np.repeat(np.sort(y), 12 // len(y)) for y in clouds], axis=0)
    for size in 12, 3:
        found = np.sort(free_barycenter(clouds, size=size)[:, 0])
        np.testing.assert_allclose(found, quantiles.reshape(size, -1).mean(1), atol=1e-12)


def test_shifted_and_scaled_copies_far_from_the_origin():
    shape = np.random.default_rng(1).normal(size=(500, 3))
    found = free_barycenter([shape + 1e8, 3 * shape[::-1] + 3e8])
    np.testing.assert_allclose(found - 2e8, 2 * shape, atol=1e-6)


@pytest.mark.parametrize("unit", [1e-200, 1e150])
def test_the_unit_of_length_does_not_matter(unit):
    found = free_barycenter(unit * POINTS, a=MASSES, weights=WEIGHTS, init=unit * INIT)
    np.testing.assert_allclose(found / unit, by_pot())


def test_the_default_start_is_as_good_as_pot_from_noise():
    rng = np.random.default_rng(2)
    clouds = [rng.normal(size=(n, 2)) * rng.uniform(0.3, 2, 2) for n in (30, 90, 60)]
    theirs = ot.lp.free_support_barycenter(
        clouds, [ot.unif(len(y)) for y in clouds], rng.normal(size=(90, 2))
    )
    assert objective(free_barycenter(clouds), clouds) <= 1.01 * objective(theirs, clouds)


@pytest.mark.parametrize("start", [{"init": np.zeros(60)}, {"size": 60}])
def test_points_that_start_together_part_and_lose_half_of_eps_in_variance(start):
    from scipy.stats import norm

    normal = norm.ppf((np.arange(200) + 0.5) / 200)
    found = free_barycenter([[0.0], normal / normal.std()], weights=[0, 1], eps=0.6, **start)
    assert found.var() == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("eps", [0, 1])
def test_single_points(eps):
    found = free_barycenter([[[0, 0]], [[2, 4]]], size=3, eps=eps)
    np.testing.assert_allclose(found, [[1, 2]] * 3, atol=1e-6)
    mean = sum(w * a @ y for w, a, y in zip(WEIGHTS, A, CLOUDS, strict=True))
    np.testing.assert_allclose(
        free_barycenter(CLOUDS, a=A, weights=WEIGHTS, size=1, eps=eps), [mean]
    )


@pytest.mark.parametrize("eps", [0, EPS])
def test_not_converging_warns(eps):
    with pytest.warns(ConvergenceWarning, match=r"still moved .* max_iter \(now 1\)"):
        free_barycenter(CLOUDS, eps=eps, max_iter=1)
    assert np.isfinite(free_barycenter(CLOUDS, eps=eps, max_iter=1, warn=False)).all()


def test_plans_that_do_not_reach_tol_warn(monkeypatch):
    monkeypatch.setattr("otxp._barycenters.free_support.INNER_ITERATIONS", 100)
    with pytest.warns(ConvergenceWarning, match="found plans only to the error"):
        free_barycenter(POINTS.astype("float32"), a=MASSES, eps=EPS, tol=1e-9)


def test_exact_gradients(ad):
    def ours(points, weights):
        return (free_barycenter(points, a=MASSES, weights=weights, init=INIT) * ad(INIT)).sum()

    def reference(points, weights):
        return np.sum(by_pot(list(points), list(MASSES), weights) * INIT)

    args = POINTS, np.array([0.6, 0, 0.4])
    for which, found in enumerate(ad.grad(ours, *args)):
        ad.close(found, differences(reference, args, which))


@pytest.mark.long_compile
def test_entropic_gradients_flow_through_iters(ad64):
    def ours(points, a, weights, eps):
        x = free_barycenter(points, a=a, weights=weights, init=INIT, eps=eps, iters=2, tol=1e-9)
        return (x * ad64(INIT)).sum()

    def reference(points, a, weights, eps):
        return np.sum(by_pot(list(points), list(a), weights, eps=eps, steps=2) * INIT)

    args = POINTS[:2, :3], MASSES[:2, :3], WEIGHTS[:2], np.array(2.0)
    for which, found in enumerate(ad64.grad(ours, *args)):
        ad64.close(found, differences(reference, args, which, 1e-4), 1e-4)


def test_other_derivatives_are_refused(on_torch):
    with pytest.raises(
        NotImplementedError, match="exact free barycenter with respect to the weights a"
    ):
        on_torch.grad(lambda a: free_barycenter(POINTS, a=a).sum(), MASSES)
    with pytest.raises(NotImplementedError, match="Pass iters="):
        on_torch.grad(lambda y: free_barycenter(y, a=MASSES, eps=EPS).sum(), POINTS)


@pytest.mark.parametrize("eps", [0, pytest.param(EPS, marks=pytest.mark.slow)])
def test_bad_values_under_jit_and_vmap_fail_only_their_own_problem(on_jax, eps):
    import jax

    def solve(weights):
        return free_barycenter(POINTS, a=MASSES, weights=weights, init=INIT, eps=eps)

    def finished():
        found = np.asarray(jax.jit(jax.vmap(solve))(on_jax([WEIGHTS, [1, -1, 1]])))
        jax.effects_barrier()
        return found

    with pytest.warns(ConvergenceWarning, match="1 of 2 problems gave NaN"):
        found = finished()
    np.testing.assert_allclose(found[0], by_pot(init=found[0], eps=eps, steps=1), atol=1e-5)
    assert np.isnan(found[1]).all()


@pytest.mark.parametrize("eps", [0, EPS])
def test_torch_vmap(on_torch, eps):
    import torch

    batch = np.stack([POINTS, 2 * POINTS[..., ::-1]])
    found = torch.vmap(lambda y: free_barycenter(y, a=MASSES, eps=eps))(on_torch(batch))
    for x, y in zip(on_torch.numpy(found), batch, strict=True):
        clouds = [cloud[a > 0] for cloud, a in zip(y, MASSES, strict=True)]
        moved = by_pot(clouds, weights=np.ones(3), init=x, eps=eps, steps=1)
        np.testing.assert_allclose(x, moved, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"clouds": []}, ValueError, "at least one cloud"),
        ({"clouds": CLOUDS[0]}, ValueError, "list of one"),
        ({"clouds": [np.zeros((0, 2))]}, ValueError, "holds no points"),
        ({"clouds": [CLOUDS[0], np.zeros((0, 2))]}, ValueError, r"clouds\[1\] has no points"),
        ({"clouds": [CLOUDS[0], np.zeros((0, 2))], "weights": [1, 1]}, ValueError, "no points"),
        ({"clouds": [CLOUDS[0], [[0, np.nan]]]}, ValueError, r"clouds\[1, 0\] is .* finite"),
        ({"clouds": POINTS, "a": MASSES[0]}, ValueError, "one weight for each point"),
        ({"weights": [1, 1]}, ValueError, "there are 3 clouds"),
        ({"weights": [1, -1, 1]}, ValueError, r"weights\[1\] is -1"),
        ({"init": np.zeros((4, 3))}, ValueError, r"\(\.\.\., size, 2\)"),
        ({"init": [[0, np.inf]]}, ValueError, r"init\[0\] is"),
        ({"init": INIT, "size": 4}, ValueError, "init has 5 points"),
        ({"size": 0}, ValueError, "at least 1"),
        ({"size": 10**13}, MemoryError, "Lower size"),
        ({"eps": -1}, ValueError, "plain number 0"),
        ({"eps": None}, TypeError, "must be 0 for exact"),
        ({"eps": [1, 1], "weights": np.ones((4, 3))}, ValueError, "do not broadcast"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        free_barycenter(**{"clouds": CLOUDS} | change)


@pytest.mark.parametrize("eps", [0, EPS])
def test_streamed_costs(eps, monkeypatch):
    monkeypatch.setattr("otxp._barycenters.free_support.MANY_PAIRS", 0)
    monkeypatch.setattr("otxp._barycenters.free_support.is_better_streamed", lambda *_: True)
    found = free_barycenter(CLOUDS, a=A, weights=WEIGHTS, eps=eps)
    np.testing.assert_allclose(found, by_pot(init=found, eps=eps, steps=1), atol=1e-5)


@pytest.mark.parametrize("first", [list, np.asarray, None])
def test_autocast_does_not_reach_into_a_list_of_clouds(first):
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(np.random.default_rng(0).normal(size=(2, 6, 2)), dtype=torch.float32)
    clouds = [first(x.tolist()) if first else x, (y + 3).requires_grad_()]

    def run():
        points = otxp.free_barycenter(clouds, size=6, eps=0.1, iters=3)
        return points, otxp.pairwise_wasserstein_distance(clouds, p=2)

    def with_gradients(results):
        return [(x, *torch.autograd.grad((x**2).sum(), clouds[1])) for x in results]

    expected = with_gradients(run())
    # Any plans move the points' mean to that of the clouds.
    torch.testing.assert_close(expected[0][0].mean(0), (x + y + 3).mean(0) / 2, atol=1e-3, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        results, inside = run(), with_gradients(run())
    torch.testing.assert_close(with_gradients(results), expected, atol=0, rtol=0)
    torch.testing.assert_close(inside, expected, atol=0, rtol=0)
