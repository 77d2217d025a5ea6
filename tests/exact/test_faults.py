"""Exact transport and its certificates, where weights are zero, light or rounded."""

from fractions import Fraction

import numpy as np
import pytest
from rational import exact_value
from scipy.optimize import linear_sum_assignment

import otxp

SWAP = np.array([[0.0, 1.0], [1.0, 0.0]])
# The weights, and the mass that has to cross.
LIGHT = [
    ([1 - 4e-7, 4e-7], [1 - 8e-7, 8e-7], 4e-7),
    ([1 - 1e-8, 1e-8], [1 - 2e-8, 2e-8], 1e-8),
    ([2e-12, 1 - 2e-12], [1e-12, 1 - 1e-12], 1e-12),
    ([1, 2e-15], [1, 1e-15], 1e-15),
]


def hostile(rng, dtype, n, m):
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
        problem = hostile(rng, dtype, n, m)
        if (value := exact_value(*problem)) < np.inf:
            found.append((*problem, value))
    *arrays, values = zip(*found, strict=True)
    return *map(np.stack, arrays), values


def assert_between(xp, bounds, values):
    lower, upper = (xp.numpy(x).reshape(-1).tolist() for x in bounds)
    for k, value in enumerate(values):
        assert lower[k] <= value <= upper[k], (k, float(value))


@pytest.mark.parametrize("form", ["matrix", "cloud", "streamed"])
def test_a_row_of_zero_weight_goes_where_it_would(xp, form):
    x, y = np.array([0, 10, 12, -3]), np.array([1, 11, 10])
    cost = xp((x[:, None] - y) ** 2)
    if form != "matrix":
        cost = otxp.PointCloud(xp(x), xp(y), stream=form == "streamed")
    solution = otxp.emd(cost, xp([0.5, 0, 0.5, 0]), xp([0.5, 0.5, 0]))
    xp.close(solution.project(xp(y)), [1, 11, 11, 1])
    xp.close(solution.apply(xp(y)), [0.5, 0, 5.5, 0])


def test_an_empty_cell_of_a_grid_goes_where_it_would(xp):
    axis = xp([0, 1, 2, 3, 4])
    solution = otxp.emd(otxp.Grid(axis), xp([0, 1, 0, 1, 0]), xp([0, 1, 0, 1, 0]))
    assert xp.numpy(solution.project(axis))[[0, 1, 3, 4]].tolist() == [1, 1, 3, 3]


def test_a_row_of_zero_weight_with_no_allowed_pair_goes_nowhere(xp):
    solution = otxp.emd(xp([[1, 2], [np.nan, np.inf]]), xp([1, 0]))
    xp.close(solution.project(xp([3, 5])), [4, 0])


def test_rows_of_zero_weight_under_jit_and_vmap(on_jax):
    import jax

    def project(a):
        y = on_jax([1, 11])
        return otxp.emd(otxp.PointCloud(on_jax([0, 10, 12]), y), a).project(y)

    weights = on_jax([[0.5, 0, 0.5], [0.5, 0.25, 0.25]])
    on_jax.close(jax.jit(jax.vmap(project))(weights), [[1, 11, 11]] * 2)


@pytest.mark.parametrize(("a", "b", "crossing"), LIGHT)
def test_light_mass_crosses_a_dear_pair(xp, a, b, crossing):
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
def test_certificates_hold_on_hostile_problems(xp):
    *arrays, values = feasible_batch(1, xp.dtype, 60, 3, 4)
    arrays, eps = [xp(x) for x in arrays], xp(np.geomspace(1e-4, 1e6, 60))
    assert_between(xp, otxp.certify(otxp.emd(*arrays)), values)
    for options in {"iters": 2}, {"max_iter": 60, "warn": False}:
        assert_between(xp, otxp.certify(otxp.sinkhorn(*arrays, eps=eps, **options)), values)


def test_a_sentinel_that_no_rounding_can_reach_leaves_a_certificate_tight(xp):
    bounds = otxp.certify(otxp.emd(xp([[1, 1e30], [2, 3]]), xp([0.3, 0.7]), xp([0.6, 0.4])))
    for bound in bounds:
        xp.close(bound, 0.3 + 0.6 + 1.2, 2e-5)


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


def test_a_certificate_on_a_grid_allows_for_its_exponents():
    rng = np.random.default_rng(3)
    axes, a, b = np.sort(rng.random((3, 2))), np.eye(8)[2], rng.dirichlet(np.ones(8), 200)
    cells = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(8, 3)
    values = b @ ((cells - cells[2]) ** 2).sum(1)
    a, b = a.reshape(2, 2, 2), b.reshape(-1, 2, 2, 2)
    solution = otxp.sinkhorn(otxp.Grid(*axes), a, b, eps=1e-6, max_iter=3, warn=False)
    lower, upper = otxp.certify(solution)
    assert (lower <= values).all()
    assert (values <= upper).all()
    assert (upper <= values * (1 + 1e-6)).all()


@pytest.mark.parametrize("sentinel", [1e9, 1e30, np.inf])
def test_sentinels_that_can_be_avoided_leave_a_certificate_tight(sentinel):
    rng = np.random.default_rng(0)
    cost = np.where(rng.random((60, 50)) < 0.02, sentinel, rng.random((60, 50)))
    copies = np.repeat(np.repeat(np.minimum(cost, 1e3), 5, 0), 6, 1)
    value = copies[linear_sum_assignment(copies)].mean()
    lower, upper = otxp.certify(otxp.emd(cost))
    assert value - 1e-12 < lower <= value <= upper < value + 1e-12
