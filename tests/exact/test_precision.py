"""Values and bounds against rational arithmetic, where weights are light or costs are huge."""

from fractions import Fraction

import numpy as np
import pytest
from rational import exact_value

import otxp

SWAP = np.array([[0.0, 1.0], [1.0, 0.0]])
# The weights, and the mass that has to cross.
LIGHT = [
    ([1 - 4e-7, 4e-7], [1 - 8e-7, 8e-7], 4e-7),
    ([1 - 1e-8, 1e-8], [1 - 2e-8, 2e-8], 1e-8),
    ([2e-12, 1 - 2e-12], [1e-12, 1 - 1e-12], 1e-12),
    ([1, 2e-15], [1, 1e-15], 1e-15),
]


def badly_scaled(rng, dtype, n, m):
    """A cost and weights that span many orders of magnitude."""
    cost = rng.random((n, m))
    match rng.integers(7):
        case 0:
            cost = 10 ** rng.uniform(-6, 10, (n, m))
        case 1:
            cost = np.where(rng.random((n, m)) < 0.4, rng.choice([1e4, 1e8, 1e30, np.inf]), cost)
        case 2:
            apart = rng.integers(2, size=(n, 1)) != rng.integers(2, size=m)
            cost = cost + apart * rng.choice([1e4, 1e8, 1e30])
        case 3:
            cost = cost + rng.choice([-1e6, 1e3, 1e6])
        case 4:
            cost = (cost - 0.5) * 10 ** rng.uniform(0, 8, (n, 1))
        case 5:
            cost = np.abs(rng.normal(size=(n, 1)) - rng.normal(size=m)) ** 8
    a, b = (10 ** -rng.uniform(0, rng.choice([1, 12]), k) for k in (n, m))
    if rng.random() < 0.3:
        a[rng.integers(n)] = b[rng.integers(m)] = 0
    mass = rng.choice([1, 1, 1e-3, 1e4])
    return [x.astype(dtype) for x in (cost, a * (mass / a.sum()), b * (mass / b.sum()))]


def feasible_batch(seed, dtype, count, n, m):
    rng, found = np.random.default_rng(seed), []
    while len(found) < count:
        problem = badly_scaled(rng, dtype, n, m)
        if (value := exact_value(*problem)) < np.inf:
            found.append((*problem, value))
    *arrays, values = zip(*found, strict=True)
    return *map(np.stack, arrays), values


def assert_between(xp, bounds, values):
    lower, upper = (xp.numpy(x).reshape(-1).tolist() for x in bounds)
    for k, value in enumerate(values):
        assert lower[k] <= value <= upper[k], (k, float(value))


@pytest.mark.parametrize(("a", "b", "crossing"), LIGHT)
def test_light_mass_crosses_an_expensive_pair(xp, a, b, crossing):
    close = {"rel": 1e-5, "abs": 0}
    solution = otxp.emd(xp(1e8 * SWAP), xp(a), xp(b))
    assert xp.numpy(solution.value) == pytest.approx(1e8 * crossing, **close)
    line, plane = xp([0, 1e8]), xp([[0, 0], [0, 1e8]])
    for points in line, plane:
        distance = otxp.wasserstein_distance(points, points, a=xp(a), b=xp(b))
        assert xp.numpy(distance) == pytest.approx(1e8 * crossing, **close)
    sliced = otxp.sliced_wasserstein_distance(line, line, a=xp(a), b=xp(b), directions=8)
    assert xp.numpy(sliced) == pytest.approx(1e8 * crossing**0.5, **close)


@pytest.mark.parametrize("wall", [1e30, np.inf])
@pytest.mark.parametrize("transposed", [False, True])
def test_light_mass_moves_while_rounding_stays(wall, transposed):
    # Two heavy blocks balance to an ulp, and a light point has 1e-9 to send to the first.
    cost = np.array([[0, wall, wall], [wall, 0, wall], [1e6, wall, 0]], np.float32)
    for ulps in -2, 2:
        a, b = np.float32([[0.5, 0.5, 2e-9], [0.5 + ulps * 2**-24, 0.5 - ulps * 2**-24, 1e-9]])
        solution = otxp.emd(cost.T, b, a) if transposed else otxp.emd(cost, a, b)
        assert solution.value == pytest.approx(1e-3, rel=1e-5)


def test_a_light_point_does_not_keep_the_remainder_of_its_heavy_block():
    # Rows 0 and 2 and columns 0 and 2 form a block that balances only to float32's rounding.
    inf = np.inf
    cost = np.float32([[0.585, inf, 0.031, inf], [inf, 0.878, inf, 0.83], [0.536, inf, 0.356, inf]])
    a = np.float32([0.3, 0.7, 5.217833746995991e-14])
    b = np.float32([1.5051072369188247e-18, 0.4841223359107971, 0.3, 0.21587765216827393])
    plan = otxp.emd(cost, a, b).plan
    np.testing.assert_allclose(plan.sum(1), a, rtol=1e-6)
    np.testing.assert_allclose(plan.sum(0), b, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_emd_equals_the_rational_optimum(dtype):
    cost, a, b, values = feasible_batch(0, dtype, 300, 3, 4)
    solution = otxp.emd(cost, a, b)
    size = (solution.plan * np.abs(np.where(solution.plan > 0, cost, 0))).sum(axis=(1, 2))
    gaps = [
        abs(Fraction(float(x)) - value) for x, value in zip(solution.value, values, strict=True)
    ]
    assert (np.array(gaps, float) <= (1e-4 if dtype == np.float32 else 1e-6) * size).all()


def test_a_certificate_sees_light_mass(xp):
    cost, a, b = (np.array(x, xp.dtype) for x in (1e8 * SWAP, *LIGHT[1][:2]))
    arrays, value = [xp(x) for x in (cost, a, b)], exact_value(cost, a, b)
    assert float(value) == pytest.approx(1)
    assert_between(xp, otxp.certify(otxp.emd(*arrays)), [value])
    assert_between(xp, otxp.certify(otxp.sinkhorn(*arrays, eps=1.0, iters=20)), [value])


@pytest.mark.long_compile
def test_certificates_hold_on_badly_scaled_problems(xp):
    *arrays, values = feasible_batch(1, xp.dtype, 60, 3, 4)
    arrays, eps = [xp(x) for x in arrays], xp(np.geomspace(1e-4, 1e6, 60))
    assert_between(xp, otxp.certify(otxp.emd(*arrays)), values)
    for options in {"iters": 2}, {"max_iter": 60, "warn": False}:
        assert_between(xp, otxp.certify(otxp.sinkhorn(*arrays, eps=eps, **options)), values)


def far_and_light(rng, dtype):
    """A problem in which one light point is far from all the others, on one side or on both."""
    n, m = rng.integers(2, 6, 2)
    x, y, a, b = rng.normal(size=n), rng.normal(size=m), rng.random(n), rng.random(m)
    y[-1], b[-1] = 10 ** rng.uniform(2, 5), 10 ** rng.uniform(-10, -6)
    if rng.random() < 0.5:
        x[-1], a[-1] = y[-1], 10 ** rng.uniform(-10, -6)
    cost, a, b = (z.astype(dtype) for z in ((x[:, None] - y) ** 2, a / a.sum(), b / b.sum()))
    return (cost, a, b) if rng.random() < 0.5 else (cost.T, b, a)


@pytest.mark.parametrize("method", ["simplex", "lp"])
@pytest.mark.parametrize(("dtype", "share"), [(np.float64, 2e-12), (np.float32, 1e-5)])
def test_a_far_light_point_costs_neither_the_value_nor_the_duals_their_digits(method, dtype, share):
    rng = np.random.default_rng(2)
    for _ in range(100):
        cost, a, b = far_and_light(rng, dtype)
        solution, value = otxp.emd(cost, a, b, method=method), float(exact_value(cost, a, b))
        f, g = solution.f.astype(float), solution.g.astype(float)
        allowed = share * (value + a @ abs(f) + b @ abs(g))
        assert abs(solution.value - value) <= allowed
        assert abs(a @ f + b @ g - value) <= allowed
        assert (f[:, None] + g - cost <= share * (abs(f[:, None]) + abs(g) + value)).all()


def test_the_duals_of_a_single_row():
    cost, b = np.array([[0, 1.27399435355017]]), np.array([1 - 2.0**-25, 2.0**-25])
    solution = otxp.emd(cost, [1.0], b)
    assert solution.f[0] + b @ solution.g == pytest.approx(cost[0, 1] * b[1], rel=1e-14, abs=0)


@pytest.mark.parametrize("method", ["simplex", "lp"])
def test_the_difference_of_two_light_weights_keeps_its_digits(method):
    light = 1.5079766089330789e-09, 1.5081534412871e-09
    a, b = ([1 - w, w] for w in light)
    value = otxp.emd(SWAP, a, b, method=method).value
    assert value == pytest.approx(light[1] - light[0], rel=1e-11, abs=0)
