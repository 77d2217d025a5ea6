"""The distances against closed forms, SciPy, the LP and finite differences."""

import functools
import itertools
from decimal import Decimal

import numpy as np
import pytest
from finite import differences
from scipy import stats
from scipy.spatial.distance import cdist

import otxp
from otxp import sliced_wasserstein_distance, wasserstein_distance

INF, NAN = np.inf, np.nan
_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(5, 2)), _rng.normal(size=(4, 2))
A, B = _rng.uniform(1, 2, 5), _rng.uniform(1, 2, 4)

sliced = functools.partial(sliced_wasserstein_distance, directions=20, seed=3)
LINES = np.random.default_rng(3).standard_normal((20, 2))
LINES /= np.linalg.norm(LINES, axis=1, keepdims=True)


def by_lp(x, y, *, a, b, p):
    cost = cdist(x, y) ** p
    return otxp.emd(cost, a / a.sum(), b / b.sum(), method="lp").value ** (1 / p)


def sliced_by_lp(x, y, *, a, b, p):
    costs = abs((LINES @ x.T)[:, :, None] - (LINES @ y.T)[:, None]) ** p
    return otxp.emd(costs, a / a.sum(), b / b.sum()).value.mean() ** (1 / p)


routes = pytest.mark.parametrize(
    ("distance", "reference", "d"),
    [(wasserstein_distance, by_lp, 1), (wasserstein_distance, by_lp, 2), (sliced, sliced_by_lp, 2)],
    ids=["line", "plane", "sliced"],
)
# The order 1 has code of its own only on a line.
orders = pytest.mark.parametrize(
    ("distance", "d", "p"),
    [
        (wasserstein_distance, 1, 1),
        (wasserstein_distance, 1, 3),
        (wasserstein_distance, 2, 3),
        (sliced, 2, 3),
    ],
    ids=["line-1", "line-3", "plane", "sliced"],
)


def test_known_values(xp):
    xp.close(wasserstein_distance(xp([3, 0]), xp([0]), a=xp([0.1, 0.9])), 0.3)
    xp.close(wasserstein_distance(xp([0]), xp([3]), p=2), 3)


@routes
def test_equals_the_lp_on_every_library(xp, distance, reference, d):
    x, y = X[:, :d], Y[:, :d]
    found = distance(xp(x), xp(y), a=xp(A), b=xp(B), p=3)
    xp.close(found, reference(x, y, a=A, b=B, p=3), 1e-6 if xp.single else 1e-13)


@routes
@pytest.mark.parametrize("p", [1, 1.5, 2])
@pytest.mark.parametrize(
    ("n", "a", "b"), [(4, None, None), (5, None, None), (5, A, None), (4, None, B)]
)
def test_default_weights_in_a_batch(distance, reference, d, p, n, a, b):
    x, y = np.array([X, 2 * X])[:, None, :n, :d], np.array([Y, Y + 1, -Y])[..., :d]
    given = {"a": np.ones(n) if a is None else a, "b": np.ones(4) if b is None else b}
    expected = [[reference(x[i, 0], y[j], p=p, **given) for j in range(3)] for i in range(2)]
    np.testing.assert_allclose(distance(x, y, a=a, b=b, p=p), expected, rtol=1e-12)


def test_agrees_with_scipy():
    rng = np.random.default_rng(1)
    for n, m in rng.integers(1, 12, (40, 2)):
        x, y = rng.integers(5, size=(n, 6)), rng.integers(5, size=(m, 6))
        a, b = (np.append(1, rng.integers(3, size=k - 1)) for k in (n, m))
        expected = stats.wasserstein_distance(x[:, 0], y[:, 0], a, b)
        assert wasserstein_distance(x[:, 0], y[:, 0], a=a, b=b) == pytest.approx(expected, 1e-13)
        expected = stats.wasserstein_distance_nd(x, y, a, b)
        assert wasserstein_distance(x, y, a=a, b=b) == pytest.approx(expected, 1e-10)


@pytest.mark.parametrize("d", [1, 2, 6])
@pytest.mark.parametrize("p", [50, 1000, 100_000])
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e-9), ("float32", 1e9), ("float64", 1)])
def test_large_orders(d, p, dtype, scale):
    # Two clusters, so that the longest move is far shorter than the longest distance.
    points = np.random.default_rng(2).normal(size=(2, 5, d)) + 100 * (np.arange(5)[:, None] < 2)
    x, y = (scale * points).astype(dtype)
    costs = np.vectorize(lambda length: Decimal(length / scale) ** p, [object])(cdist(x, y))
    least = min(sum(costs[range(5), order]) for order in itertools.permutations(range(5)))
    expected = scale * float((least / 5) ** (1 / Decimal(p)))
    tol = 30 * float(np.finfo(dtype).eps)
    assert wasserstein_distance(x, y, p=p) == pytest.approx(expected, rel=tol, abs=0)


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_in_the_weights_does_not_cross_a_gap(d, dtype):
    x, y = np.outer([0, 100], np.eye(d)[0]), np.outer([1, 1, 101], np.eye(d)[0])
    shares = np.random.default_rng(3).uniform(0.1, 0.4, (50, 2))
    total = shares.sum(axis=1, keepdims=True)
    a, b = (np.hstack([w, 1 - total]).astype(dtype) for w in (total, shares))
    np.testing.assert_allclose(wasserstein_distance(x, y, a=a, b=b, p=40), 1, rtol=1e-6)


def test_a_light_and_long_move_lets_no_rounding_cross_a_gap():
    x, a = np.float32([[-2000, 0, 1, 1000, 1001], [1e-9, 0.1, 0.2, 0.3, 0.4]])
    y, b = np.float32([[-1000, 0.5, 1000.5], [1e-9, 0.3, 0.7]])
    expected = (1e-9 * 1000**2 + 0.5**2) ** 0.5
    assert wasserstein_distance(x, y, a=a, b=b, p=2) == pytest.approx(expected, rel=1e-5)


def test_levels_that_are_close_by_chance_keep_their_mass():
    rng = np.random.default_rng(5)
    (x, y), (a, b) = rng.normal(size=(2, 300_000)), rng.uniform(0.5, 1.5, (2, 300_000))
    expected = stats.wasserstein_distance(x, y + 1, a, b)
    assert wasserstein_distance(x, y + 1, a=a, b=b) == pytest.approx(expected, rel=1e-10)


@functools.cache
def a_million_weights():
    rng = np.random.default_rng(4)
    x, a = np.float32(rng.normal(size=10**6)), np.float32(rng.random(10**6))
    y = np.float32(rng.normal(size=1000))
    return x, y, a, stats.wasserstein_distance(x, y, a)


def test_a_million_weights(xp):
    if not xp.single or xp.library == "strict" or xp.place == "none":
        pytest.skip("Each library's float32 sums are what is tested.")
    x, y, a, expected = a_million_weights()
    xp.close(wasserstein_distance(xp(x), xp(y), a=xp(a)), expected, 1e-6)


@routes
def test_an_offset_costs_no_digits(distance, reference, d):
    x, y = (np.float32(points[:, :d] + 1e5) for points in (X, Y))
    expected = reference(np.float64(x), np.float64(y), a=A, b=B, p=2)
    assert distance(x, y, a=A, b=B, p=2) == pytest.approx(expected, rel=1e-6)


@orders
def test_gradients_ignore_padding(ad64, distance, d, p):
    args = X[:, :d], Y[:, :d], A, B
    x = np.vstack([np.outer([NAN, INF, -1e100], np.ones(d)), args[0]])

    def value(x, y, a, b, fn=distance):
        return fn(x, y, a=a, b=b, p=p)

    found = [ad64.numpy(g) for g in ad64.grad(value, x, args[1], np.pad(A, (3, 0)), B)]
    assert (found[0][:3] == 0).all()
    assert np.isfinite(found[2]).all()
    for which, gradient in enumerate(found):
        expected = reference_gradients(distance, d, p)[which]
        np.testing.assert_allclose(gradient[-len(expected) :], expected, atol=1e-7)


@functools.cache
def reference_gradients(distance, d, p):
    args = X[:, :d], Y[:, :d], A, B
    value = lambda x, y, a, b: distance(x, y, a=a, b=b, p=p)  # noqa: E731
    return [differences(value, args, which) for which in range(4)]


@orders
def test_the_gradient_at_distance_zero(ad64, distance, d, p):
    x = np.vstack([Y, Y + 1])[:, :d]
    args = x, Y[::-1, :d], np.pad(B, (0, 4)), 3 * B[::-1]
    assert distance(*args[:2], a=args[2], b=args[3], p=p) == 0
    for gradient in ad64.grad(lambda x, y, a, b: distance(x, y, a=a, b=b, p=p), *args):
        assert (ad64.numpy(gradient) == 0).all()


@routes
def test_tracing_gives_nan_for_bad_values(on_jax, distance, reference, d):
    import jax

    x, a = np.array([X[:, :d]] * 4), np.array([A, A, -A, 0 * A])
    x[1, 2] = NAN
    run = jax.jit(jax.vmap(lambda x, a: distance(x, Y[:, :d], a=a, b=B, p=2)))
    found = on_jax.numpy(run(on_jax(x), on_jax(a)))
    np.testing.assert_allclose(found, [reference(x[0], Y[:, :d], a=A, b=B, p=2), NAN, NAN, NAN])


@routes
def test_torch_func(on_torch, distance, reference, d):
    from torch.func import grad, vmap

    def value(x):
        return distance(x, Y[:, :d], a=A, b=B, p=3)

    expected = [reference_gradients(distance, d, 3)[0]] * 2
    on_torch.close(vmap(grad(value))(on_torch([X[:, :d]] * 2)), expected)


def test_the_seed_alone_decides_the_directions():
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    values = [sliced_wasserstein_distance(X, Y, seed=seed) for seed in (0, 0, 1)]
    assert values[0] == values[1] != values[2]
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002


def test_slices_of_a_shift_in_several_tiles():
    x, shift = np.random.default_rng(5).normal(size=(5000, 2)), np.array([3, 4])
    assert sliced(x, x + shift) == pytest.approx(np.sqrt(np.mean((LINES @ shift) ** 2)))


@pytest.mark.parametrize("distance", [wasserstein_distance, sliced_wasserstein_distance])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"p": 0.5}, ValueError, "p is 0.5"),
        ({"p": INF}, ValueError, "p is inf"),
        ({"p": "2"}, TypeError, "p is '2'"),
        ({"x": []}, ValueError, r"x has shape \(0,\)"),
        ({"x": X[:, 0]}, ValueError, "differ in dimension"),
        ({"y": [[0, 1], [NAN, 0]]}, ValueError, r"y\[1\] is"),
        ({"a": B}, ValueError, r"a has shape \(4,\), but x has 5 points"),
        ({"b": -B}, ValueError, r"b\[0\] is -"),
        ({"a": 0 * A}, ValueError, "a sums to 0"),
        ({"a": [A] * 2, "b": [B] * 3}, ValueError, "do not broadcast"),
    ],
)
def test_bad_input(distance, change, error, message):
    with pytest.raises(error, match=message):
        distance(**{"x": X, "y": Y} | change)


@pytest.mark.parametrize("change", [{"directions": 0}, {"seed": -1}, {"seed": None}])
def test_bad_slices(change):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(change))} is"):
        sliced_wasserstein_distance(X, Y, **change)


def test_own_directions_are_normalised_and_may_be_a_batch(xp):
    lines = np.stack([LINES * np.logspace(-30, 30, 20)[:, None], np.tile([0, -2.0], (20, 1))])
    found = sliced_wasserstein_distance(xp(X), xp(Y), a=xp(A), b=xp(B), directions=xp(lines))
    upright = by_lp(X[:, 1:], Y[:, 1:], a=A, b=B, p=2)
    xp.close(found, [sliced_by_lp(X, Y, a=A, b=B, p=2), upright])


def test_own_directions_against_pot():
    ot = pytest.importorskip("ot")
    expected = ot.sliced_wasserstein_distance(X, Y, projections=LINES.T)
    assert sliced_wasserstein_distance(X, Y, directions=LINES.tolist()) == pytest.approx(expected)


def test_the_gradient_for_own_directions(ad):
    def reference(line):
        unit = line.T / np.linalg.norm(line)
        return by_lp(X @ unit, Y @ unit, a=np.ones(5), b=np.ones(4), p=2)

    line = np.array([[3.0, -1.0]])
    (found,) = ad.grad(lambda line: sliced_wasserstein_distance(X, Y, directions=line), line)
    ad.close(found, differences(reference, [line], 0))


@pytest.mark.parametrize(
    ("directions", "message"),
    [
        ([1, 0], r"directions has shape \(2,\)"),
        (LINES.T, r"\(\.\.\., k, 2\)"),
        (LINES[:0], r"directions has shape \(0, 2\)"),
        ([[1, 0], [0, 0]], r"directions\[1\] is .* not zero"),
        ([[NAN, 1]], r"directions\[0\] is .* finite"),
        (np.ones((3, 1, 2)), r"directions has \(3,\)"),
    ],
)
def test_bad_directions(directions, message):
    with pytest.raises(ValueError, match=message):
        sliced_wasserstein_distance([X, X], Y, directions=directions)


def test_moves_that_are_too_short_for_float64_beside_the_spread_are_refused():
    with pytest.raises(ValueError, match="float64 cannot hold their costs"):
        wasserstein_distance([[0, 0], [1, 1]], [[1e-200, 0], [1, 1]], p=2)


def test_a_huge_coordinate_that_all_points_share_changes_nothing():
    x, y = (np.c_[points * 1e-10, np.full(len(points), 1e150)] for points in (X, Y))
    expected = 1e-10 * by_lp(X, Y, a=A, b=B, p=2)
    assert wasserstein_distance(x, y, a=A, b=B, p=2) == pytest.approx(expected, rel=1e-12, abs=0)


def test_whole_numbers_at_the_last_digit_of_float64_are_not_rounded():
    x, y = np.random.default_rng(6).integers(12, size=(2, 8, 12, 2)).astype(float)
    expected = [by_lp(*pair, a=np.ones(12), b=np.ones(12), p=2) for pair in zip(x, y, strict=True)]
    np.testing.assert_allclose(wasserstein_distance(x + 9e15, y + 9e15, p=2), expected, rtol=1e-12)


@pytest.mark.parametrize("p", [1, 3])
def test_far_padding_gives_no_weight_a_huge_gradient(on_torch, p):
    x, y = (np.append(points[:, 0], [-1e100, 1e100]) for points in (X, Y))

    def value(a, b):
        return wasserstein_distance(x, y, a=a, b=b, p=p)

    gradients = on_torch.grad(value, np.pad(A, (0, 2)), np.pad(B, (0, 2)))
    expected = reference_gradients(wasserstein_distance, 1, p)[2:]
    for found, wanted in zip(gradients, expected, strict=True):
        on_torch.close(found[:-2], wanted, 1e-7)
        assert found[-2:].abs().max() < 100
