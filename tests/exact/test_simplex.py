"""The network simplex against the LP, closed forms, SciPy and exact rational arithmetic."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

import otxp
from otxp._errors import InfeasibleError
from otxp._exact.lp import solve_lp
from otxp._exact.simplex import Rows, pricing, rounds, solve_simplex
from otxp._exact.vertex import Vertex

INF, BIG, LARGEST = np.inf, 1e30, np.finfo(float).max
SENTINELS = np.array([[2, 1, BIG], [1, 2, BIG], [BIG, BIG, 0]])

COSTS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "points": lambda rng, shape: cdist(*(rng.normal(size=(k, 2)) for k in shape), "sqeuclidean"),
    "duplicates": lambda rng, shape: cdist(*(rng.integers(3, size=(k, 2)) for k in shape)),
    "ties": lambda rng, shape: 0.1 * rng.integers(3, size=shape),
    "constant": lambda rng, shape: np.full(shape, rng.choice([0, 0.3])),
    "offset": lambda rng, shape: 1e9 + rng.random(shape),
    "wide": lambda rng, shape: 10 ** rng.uniform(-15, 15, shape),
    "sentinels": lambda rng, shape: np.where(rng.random(shape) < 0.6, BIG, rng.random(shape)),
    "forbidden": lambda rng, shape: np.where(rng.random(shape) < 0.4, INF, rng.random(shape)),
}


def whole_weights(rng, n, m):
    """Return small integers with equal sums: many zeros, and many ties among partial sums."""
    total = rng.integers(1, 3 * (n + m))
    return (1.0 * rng.multinomial(total, np.full(k, 1 / k)) for k in (n, m))


def real_weights(rng, n, m):
    return ((w := rng.uniform(0.1, 1, k)) / w.sum() for k in (n, m))


def uniform(n):
    return np.full(n, 1 / n)


def solve(cost, a, b, guess=None):
    return solve_simplex(Rows(lambda lo, hi: cost[lo:hi], cost.shape), a, b, guess)


def value_of(vertex, cost):
    used = vertex.masses > 0
    return vertex.masses[used] @ cost[vertex.rows[used], vertex.columns[used]]


def check(vertex, cost, a, b):
    """Prove the vertex optimal by duality, with small duals, and return its value."""
    n, m = cost.shape
    rows, columns, masses, f, g = vertex
    assert rows.shape == columns.shape == masses.shape == (n + m - 1,)
    assert (masses >= 0).all()
    for weights, index in (a, rows), (b, columns):
        marginal = np.bincount(index, masses, len(weights))
        assert abs(marginal - weights).sum() <= 5e-14 * a.sum()
        assert ((marginal > 0) == (weights > 0)).all()
    assert np.isfinite(f).all()
    assert np.isfinite(g).all()
    assert (f[:, None] + g - cost <= 1e-15 * (abs(f[:, None]) + abs(g))).all()
    value = value_of(vertex, cost)
    largest = abs(cost[rows, columns][masses > 0]).max()
    assert abs(a @ f + b @ g - value) <= 1e-13 * largest * a.sum()
    return value


def has_plan(cost, a, b):
    """Decide by an integer maximum flow whether whole weights have a plan."""
    n, m = cost.shape
    capacity = np.zeros((n + m + 2, n + m + 2), np.int32)
    capacity[:n, n:-2] = np.isfinite(cost) * a.sum()
    capacity[-2, :n], capacity[n:-2, -1] = a, b
    return maximum_flow(csr_array(capacity), n + m, n + m + 1).flow_value == a.sum()


def can_be_improved(vertex, cost):
    """Search for a cycle of negative cost by Bellman and Ford, in rational arithmetic."""
    n = len(cost)
    arcs = [(i, n + j, Fraction(c)) for (i, j), c in np.ndenumerate(cost) if c < INF]
    for i, j, mass in zip(*vertex[:3], strict=True):
        if mass > 0:
            arcs.append((n + j, i, -Fraction(cost[i, j])))
    distance = [0] * sum(cost.shape)
    for _ in range(len(distance) + 1):
        before = distance.copy()
        for tail, head, length in arcs:
            distance[head] = min(distance[head], distance[tail] + length)
        if distance == before:
            return False
    return True


@pytest.mark.parametrize(
    ("cost", "a", "b", "expected"),
    [
        ([[0, 3], [2, 0]], [0.25, 0.75], uniform(2), 0.5),
        (SENTINELS, uniform(3), uniform(3), 2 / 3),
        (SENTINELS * 1e-20, uniform(3), uniform(3), 2e-20 / 3),
        (SENTINELS * 1e-300, uniform(3), uniform(3), 2e-300 / 3),
        ([[0, BIG], [BIG, 0]], uniform(2), uniform(2), 0),
        ([[1, INF], [2, 3]], uniform(2), uniform(2), 2),
        ([[1, 4], [2, 0]], [1, 0], [0, 1], 4),
        ([[1, INF], [INF, INF]], [1, 0], [1, 0], 1),
        ([[1, BIG], [2, 3]], [0.75, 0.25], uniform(2), BIG / 4),
        ([[-5]], [3e-200], [3e-200], -15e-200),
        ([[1, 2]], [3e200], [1e200, 2e200], 5e200),
    ],
)
def test_known_values(cost, a, b, expected):
    problem = [np.array(x, float) for x in (cost, a, b)]
    assert check(solve(*problem), *problem) == pytest.approx(expected, rel=1e-15, abs=0)


@pytest.mark.parametrize(("a", "expected"), [([0.5, 0.5], 2), ([0.75, 0.25], LARGEST / 4)])
def test_the_largest_float_as_a_sentinel(a, expected):
    cost = np.array([[1, LARGEST], [2, 3]])
    vertex = solve(cost, np.array(a), uniform(2))
    assert value_of(vertex, cost) == pytest.approx(expected)
    assert a @ vertex.f + vertex.g.mean() == pytest.approx(expected)


@pytest.mark.parametrize("kind", COSTS)
def test_small_degenerate_problems_are_proved_optimal_or_infeasible(kind):
    rng = np.random.default_rng(0)
    for n, m in rng.integers(1, 14, (400, 2)):
        cost, (a, b) = COSTS[kind](rng, (n, m)), whole_weights(rng, n, m)
        feasible = kind != "forbidden" or has_plan(cost, a, b)
        a, b = a / a.sum(), b / b.sum()
        if feasible:
            check(solve(cost, a, b), cost, a, b)
        else:
            with pytest.raises(InfeasibleError, match="forbidden"):
                solve(cost, a, b)


@pytest.mark.parametrize("kind", [kind for kind in COSTS if kind != "forbidden"])
def test_equals_the_lp(kind):
    rng = np.random.default_rng(1)
    for n, m in rng.integers(1, 14, (25, 2)):
        cost, (a, b) = COSTS[kind](rng, (n, m)), real_weights(rng, n, m)
        expected = value_of(solve_lp(cost, a, b), cost)
        assert check(solve(cost, a, b), cost, a, b) == pytest.approx(expected, rel=1e-11, abs=0)


@pytest.mark.parametrize("kind", ["wide", "sentinels"])
def test_every_scale_of_the_cost_is_optimal(kind):
    rng = np.random.default_rng(2)
    for n, m in rng.integers(2, 8, (200, 2)):
        cost, (a, b) = COSTS[kind](rng, (n, m)), whole_weights(rng, n, m)
        assert not can_be_improved(solve(cost, a, b), cost)


@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize("shape", [(150, 170), (7, 3000), (3000, 7), (60, 500)])
def test_problems_too_large_to_pivot_on_every_pair(kind, shape):
    rng = np.random.default_rng(3)
    cost, (a, b) = COSTS[kind](rng, shape), real_weights(rng, *shape)
    if kind == "forbidden":
        cost[:3], cost[:, :3] = 1, 1
    check(solve(cost, a, b), cost, a, b)


@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize("n", [30, 211])
def test_uniform_weights_give_the_best_permutation_whatever_pads_them(kind, n):
    rng = np.random.default_rng(4)
    cost = COSTS[kind](rng, (n, n))
    padded = rng.choice([-BIG, 0, BIG, INF], (n + 3, n + 2))
    padded[3:, :n] = cost
    a, b = np.pad(uniform(n), (3, 0)), np.pad(np.nextafter(uniform(n), 1), (0, 2))
    vertex = solve(padded, a, b)
    expected = cost[linear_sum_assignment(cost)].mean()
    assert check(vertex, padded, a, b) == pytest.approx(expected, rel=1e-13, abs=0)
    assert vertex.masses[vertex.masses > 0].tolist() == [1 / n] * n


@pytest.mark.parametrize("wall", [INF, BIG])
@pytest.mark.parametrize("size", [4, 60])
def test_blocks_whose_masses_agree_only_to_rounding(wall, size):
    rng = np.random.default_rng(5)
    for _ in range(20):
        x, y = rng.random((2, 3, size))
        a, b = rng.random((2, 3, size)) ** 8
        a, b = (w / w.sum(1, keepdims=True) * [[0.1], [0.2], [0.7]] for w in (a, b))
        expected = np.dot([0.1, 0.2, 0.7], list(map(wasserstein_distance, x, y, a, b)))
        same = np.kron(np.eye(3), np.ones((size, size))) > 0
        problem = np.where(same, abs(x.reshape(-1, 1) - y.ravel()), wall), a.ravel(), b.ravel()
        assert check(solve(*problem), *problem) == pytest.approx(expected, rel=1e-12)


def test_a_small_real_imbalance_between_blocks_is_infeasible():
    with pytest.raises(InfeasibleError):
        solve(np.array([[1, INF], [INF, 1]]), uniform(2), np.array([0.5 + 1e-12, 0.5 - 1e-12]))


def test_weights_far_below_rounding_are_still_served():
    x = np.linspace(-1, 1, 160)
    a, b = ((w := np.exp(-200 * (x - centre) ** 2)) / w.sum() for centre in (-0.3, 0.4))
    cost = abs(x[:, None] - x)
    expected = wasserstein_distance(x, x, a, b)
    assert check(solve(cost, a, b), cost, a, b) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("noise", [0, 1e-3, 1, 1e12, 1e200, 1e300, INF, np.nan])
def test_a_guess_never_changes_the_value(noise):
    rng = np.random.default_rng(6)
    cost, a = COSTS["points"](rng, (200, 200)), uniform(200)
    g = solve(cost, a, a).g
    vertex = solve(cost, a, a, g + noise * rng.normal(size=200))
    expected = cost[linear_sum_assignment(cost)].mean()
    assert check(vertex, cost, a, a) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("kind", ["points", "sentinels"])
def test_rows_are_read_in_blocks_from_any_view(kind, monkeypatch):
    monkeypatch.setattr(pricing, "_BLOCK_PAIRS", 1000)
    rng = np.random.default_rng(7)
    cost, (a, b) = COSTS[kind](rng, (280, 150))[::2].T, real_weights(rng, 150, 140)
    cost[0] = BIG
    cost.flags.writeable = False

    def read_rows(lo, hi):
        assert 0 <= lo < hi <= min(lo + 8, 150)
        return cost[lo:hi]

    check(solve_simplex(Rows(read_rows, cost.shape), a[::-1], b), cost, a[::-1], b)


@pytest.mark.parametrize(("count", "n", "m"), [(0, 3, 4), (1, 5, 5), (700, 9, 6), (3, 400, 350)])
def test_batches(count, n, m):
    rng = np.random.default_rng(8)
    kinds = rng.choice(["points", "ties", "wide", "sentinels"], count)
    costs = np.reshape([COSTS[kind](rng, (n, m)) for kind in kinds], (count, n, m))
    a, b = rng.dirichlet(np.ones(n), count), np.broadcast_to(uniform(m), (count, m))
    solution = otxp.emd(costs, a, b)
    vertices = Vertex(*solution.sparse_plan(), solution._coupling.f, solution._coupling.g)
    assert vertices.masses.shape == (count, n + m - 1)
    for k in range(count):
        check(Vertex(*(field[k] for field in vertices)), costs[k], a[k], b[k])


def test_one_infeasible_problem_fails_its_batch():
    costs, weights = np.ones((900, 4, 4)), np.ones((900, 4))
    costs[500, :2, 1:] = INF
    with pytest.raises(InfeasibleError, match=r"problem \[500\]"):
        otxp.emd(costs, weights, weights)


def test_threads_share_nothing():
    costs, a = np.random.default_rng(9).random((16, 150, 150)), uniform(150)
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda cost: value_of(solve(cost, a, a), cost), costs))
    assert values == pytest.approx([cost[linear_sum_assignment(cost)].mean() for cost in costs])


def test_every_route_shares_one_compiled_loop():
    """Each further signature would add seconds to a first call."""
    rng = np.random.default_rng(10)
    cost = rng.random((6, 5))
    for variant in cost, cost.T, np.float32(cost), np.stack([cost] * 2), rng.random((1000, 2)):
        otxp.emd(variant)
    otxp.emd(cost, mass=0.5)
    otxp.emd(csr_array(cost))
    otxp.pairwise_wasserstein_distance([cost, cost[:3]])
    assert len(rounds.advance.signatures) == 1


def test_compiles_where_no_cache_can_be_written():
    # Numba finds no place to cache a function that has no source file.
    program = "from otxp._compiled.numba_ import jit\ndef two(): return 2\nassert jit()(two)() == 2"
    subprocess.run([sys.executable, "-c", program], check=True)
