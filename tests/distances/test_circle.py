"""Distances on a circle against the LP, POT, closed forms and finite differences."""

import functools

import numpy as np
import pytest
from finite import differences

import otxp
from otxp import wasserstein_distance

_rng = np.random.default_rng(0)
X, Y = _rng.uniform(-9, 9, (3, 7, 1)), _rng.uniform(-9, 9, (3, 5, 1))
A, B = _rng.uniform(1, 2, (3, 7)), _rng.uniform(1, 2, (3, 5))


def arcs(x, y, period):
    gaps = np.abs(np.ravel(x)[:, None] - np.ravel(y)) % period
    return np.minimum(gaps, period - gaps)


def by_lp(x, y, a, b, *, p, period=3):
    cost = arcs(x, y, period) ** p
    return otxp.emd(cost, a / a.sum(), b / b.sum(), method="lp").value ** (1 / p)


def circle(x, y, a=None, b=None, *, p, period=3):
    return wasserstein_distance(x, y, a=a, b=b, p=p, period=period)


def test_a_padded_batch_against_the_lp(xp):
    x, a = X.copy(), A.copy()
    x[1, 2], x[2, -2:], a[1, 2], a[2, -2:] = np.nan, [[np.inf], [1e30]], 0, 0
    expected = [by_lp(X[k], Y[0], a[k], B[k], p=2.5) for k in range(3)]
    xp.close(circle(xp(x), xp(Y[0]), xp(a), xp(B), p=2.5), expected)


@pytest.mark.parametrize("p", [1, 1.01, 2, 7])
def test_ties_and_clusters_against_the_lp(p):
    rng = np.random.default_rng(1)
    for _ in range(25):
        n, m = rng.integers(1, 9, 2)
        x, y = (rng.integers(-12, 12, size) / 4 for size in (n, m))
        if rng.random() < 0.5:
            x, y = (z + rng.normal(size=len(z)) / 50 for z in (x, y))
        a, b = (rng.integers(0, 3, size) + np.eye(size)[0] for size in (n, m))
        assert circle(x, y, a, b, p=p) == pytest.approx(by_lp(x, y, a, b, p=p), abs=1e-7)
        even = by_lp(x, y, np.ones(n), np.ones(m), p=p)
        assert circle(x, y, p=p) == pytest.approx(even, abs=1e-7)


@pytest.mark.parametrize("p", [1, 2])
def test_against_pot(p):
    ot = pytest.importorskip("ot")
    rng = np.random.default_rng(2)
    x, y = rng.vonmises(0, 2, 300) / (2 * np.pi) % 1, rng.vonmises(2, 1, 200) / (2 * np.pi) % 1
    expected = ot.binary_search_circle(x, y, p=p, eps=1e-10).item() ** (1 / p)
    assert circle(x, y, p=p, period=1) == pytest.approx(expected, rel=1e-6)


def test_a_turned_polygon_moves_by_the_shorter_arc(xp):
    corners = np.arange(12.0) * 30
    turned = corners + np.array([[4.0], [26.0], [-720.0]])
    found = circle(xp(corners[:, None]), xp(turned[..., None]), p=500, period=360)
    xp.close(found, [4, 4, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [1, 2, 30])
def test_a_histogram_with_light_tails_is_at_distance_zero_from_itself(dtype, p):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False, dtype=dtype)
    for peak in range(7):
        weights = np.exp(40 * (np.cos(angles - peak) - 1))
        assert circle(angles, angles, weights, weights, p=p, period=2 * np.pi) == 0


def test_a_tight_cluster_about_zero_keeps_its_digits():
    x, y = (np.float32(1e-9 * z[0, :5]) for z in (X, Y))
    assert circle(x, y, p=2) == pytest.approx(wasserstein_distance(x, y, p=2), rel=1e-5, abs=0)


def test_timestamps_keep_their_time_of_day(ad):
    x, y = np.array([1_700_000_001, 1_500_000_003]), np.array([1_600_000_002, 1_500_000_004])
    expected = by_lp(x, y, np.ones(2), np.ones(2), p=1, period=3600)
    for source in ad(x, "int32"), x.astype(float):
        assert float(circle(source, ad(y, "int32"), p=1, period=3600)) == pytest.approx(expected)


@pytest.mark.long_compile
def test_gradients(ad):
    args = X[0], Y[0], A[0], B[0]
    for which, found in enumerate(ad.grad(functools.partial(circle, p=2), *args)):
        ad.close(found, differences(functools.partial(by_lp, p=2), args, which), 10 * ad.tol)


@pytest.mark.parametrize("p", [1, 3])
def test_the_gradient_at_tied_levels_supports_the_cost(on_torch, p):
    """The cost is convex in the weights, so it lies above the plane of any valid gradient."""
    rng = np.random.default_rng(3)
    x, y, even = rng.uniform(0, 3, 8), rng.uniform(0, 3, 8), np.full(8, 1 / 8)
    (slope,) = on_torch.grad(lambda a: circle(x, y, a, p=p) ** p, even)
    base = by_lp(x, y, even, even, p=p) ** p
    for move in (np.eye(8)[:, None] - np.eye(8)).reshape(-1, 8) / 100:
        rise = by_lp(x, y, even + move, even, p=p) ** p - base
        assert rise >= on_torch.numpy(slope) @ move - 1e-12


def test_the_gradient_for_empty_bins(on_torch):
    bins, a = np.arange(24) / 8 + 0.01, np.zeros(24)
    a[[2, 11, 19]] = 0.2, 0.5, 0.3
    (found,) = on_torch.grad(lambda a: circle(bins, Y[0], a, B[0], p=2), a)
    base, *moved = (by_lp(bins, Y[0], w, B[0], p=2) for w in (a, *(a + 1e-6 * np.eye(24))))
    on_torch.close(found, (np.array(moved) - base) / 1e-6, 1e-4)


def test_second_derivatives(on_torch):
    import torch

    args = [on_torch(z[0]).requires_grad_() for z in (X, Y, A, B)]
    assert torch.autograd.gradgradcheck(functools.partial(circle, p=2), args, fast_mode=True)
    mapped = torch.vmap(functools.partial(circle, p=2))(*map(on_torch, (X, Y, A, B)))
    on_torch.close(mapped, [by_lp(*args, p=2) for args in zip(X, Y, A, B, strict=True)])


def test_bad_values_under_jit_and_vmap_give_nan_in_their_own_problem(on_jax):
    import jax

    a = A * [[1], [-1], [1]]
    found = jax.jit(jax.vmap(functools.partial(circle, p=1)))(*map(on_jax, (X, Y, a, B)))
    assert np.isnan(found[1])
    on_jax.close(found[::2], [by_lp(X[k], Y[k], A[k], B[k], p=1) for k in (0, 2)])


@pytest.mark.parametrize("period", [0, -1, np.inf, np.nan])
def test_a_bad_period(period):
    with pytest.raises(ValueError, match="must be positive and finite"):
        circle(X, Y, p=1, period=period)


def test_a_period_needs_a_number_and_one_coordinate():
    with pytest.raises(TypeError, match=r"period is .* plain number"):
        circle(X, Y, p=1, period=[1, 2])
    with pytest.raises(ValueError, match="have dimension 2"):
        circle([[0, 1]], [[1, 2]], p=1)


def test_a_flag_is_no_period():
    with pytest.raises(TypeError, match="circle's length"):
        wasserstein_distance([0.1], [0.9], period=True)


def test_a_far_point_without_weight_does_not_change_the_gradient(on_torch):
    x, y, p = X[0, :, 0] / 1000, Y[0, :, 0] / 1000, 12
    padded = functools.partial(circle, np.append(x, [1.0, -1.2]), y, b=B[0], p=p)
    (found,) = on_torch.grad(padded, np.pad(A[0], (0, 2)))
    expected = differences(lambda a: wasserstein_distance(x, y, a=a, b=B[0], p=p), [A[0]], 0)
    on_torch.close(found[:7], expected, 1e-8)
