"""`assign` against SciPy and brute force."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import otxp

RNG = np.random.default_rng(0)
COST = RNG.normal(size=(3, 4, 7, 6)).astype(np.float32)
ROWS, COLUMNS = RNG.random((3, 4, 7)) < 0.7, np.arange(6) < np.array([[0], [2], [5], [6]])
JUNKED = np.where(ROWS[..., None] & COLUMNS[:, None], COST, np.nan)


def by_scipy(cost, rows, columns):
    found = np.full(rows.shape, -1)
    for k in np.ndindex(rows.shape[:-1]):
        i, j = np.flatnonzero(rows[k]), np.flatnonzero(columns[k[-1]])
        chosen = linear_sum_assignment(cost[k][np.ix_(i, j)])
        found[k][i[chosen[0]]] = j[chosen[1]]
    return found


def test_masked_batches(xp):
    expected = by_scipy(COST, ROWS, COLUMNS)
    xp.close(otxp.assign(xp(JUNKED), rows=xp(ROWS, bool), columns=COLUMNS), expected, 0)
    xp.close(otxp.assign(JUNKED, rows=xp(ROWS, bool), columns=COLUMNS.tolist()), expected, 0)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2, 2)])
def test_empty_sides(xp, shape):
    xp.close(otxp.assign(xp(np.zeros(shape))), np.full(shape[:-1], -1), 0)


def test_ties_and_forbidden_pairs():
    rng, refused = np.random.default_rng(1), 0
    for _ in range(300):
        cost = rng.choice([0, 1, 2, np.inf, np.inf, np.inf], rng.integers(1, 8, 2))
        try:
            best = cost[linear_sum_assignment(cost)].sum()
        except ValueError:
            refused += 1
            with pytest.raises(otxp.InfeasibleError):
                otxp.assign(cost)
        else:
            rows = np.flatnonzero((found := otxp.assign(cost)) >= 0)
            assert len({*found[rows]}) == min(cost.shape)
            assert cost[rows, found[rows]].sum() == best
    assert 10 < refused < 200


def test_a_problem_that_takes_several_calls():
    """Products are least in opposite orders, and take long paths to find."""
    x, y = np.random.default_rng(2).random((2, 700))
    assert (otxp.assign(np.outer(x, y))[np.argsort(x)] == np.argsort(-y)).all()


def test_a_shared_cost_in_many_tasks():
    rng = np.random.default_rng(3)
    cost, rows, columns = rng.random((300, 200)), *(rng.random((9, n)) < 0.2 for n in (300, 200))
    expected = by_scipy(np.broadcast_to(cost, (9, 300, 200)), rows, columns)
    assert (otxp.assign(cost, rows=rows, columns=columns) == expected).all()


def test_costs_near_the_largest_float():
    cost = COST[0, 0] / np.abs(COST[0, 0]).max().astype(float)
    assert (otxp.assign(cost.T * 1.7e308) == linear_sum_assignment(cost.T)[1]).all()


@pytest.mark.parametrize(
    ("error", "match", "cost", "masks"),
    [
        (ValueError, r"cost\[1, 0, 1\] is nan", [[[0, 1]], [[0, np.nan]]], {}),
        (ValueError, "is -inf", [[-np.inf]], {}),
        (ValueError, "2..53", [[2**53 + 1, 2**53]], {}),
        (ValueError, "must be", [1, 2], {}),
        (ValueError, "2 columns", np.eye(2), {"columns": [True]}),
        (TypeError, "boolean", np.eye(2), {"rows": [0, 1]}),
        (otxp.InfeasibleError, r"cost\[1\]", [[[0]], [[np.inf]]], {}),
    ],
)
def test_bad_input(error, match, cost, masks):
    with pytest.raises(error, match=match):
        otxp.assign(cost, **masks)


def test_assign_under_jit_and_vmap(on_jax):
    import jax

    cost, expected = JUNKED.copy(), by_scipy(COST, ROWS, COLUMNS)
    cost[0, 3], cost[1, 2], expected[0, 3], expected[1, 2] = np.inf, np.nan, -1, -1
    solve = jax.jit(jax.vmap(lambda cost, rows: otxp.assign(cost, rows=rows, columns=COLUMNS)))
    on_jax.close(solve(on_jax(cost), on_jax(ROWS, bool)), expected, 0)


def test_assign_under_torch_vmap(on_torch):
    import torch

    cost = on_torch(COST[0]).requires_grad_()
    solve = torch.vmap(lambda rows: otxp.assign(cost, rows=rows, columns=COLUMNS))
    on_torch.close(solve(on_torch(ROWS, bool)), by_scipy(COST[[0, 0, 0]], ROWS, COLUMNS), 0)


def exact_total(cost, pairs):
    return sum(Fraction(float(cost[pair])) for pair in pairs)


def by_brute_force(cost):
    cost = cost if len(cost) <= len(cost.T) else cost.T
    orders = itertools.permutations(range(len(cost.T)), len(cost))
    return min(exact_total(cost, enumerate(order)) for order in orders)


@pytest.mark.parametrize("sentinel", [1e18, 3e38])
def test_a_sentinel_that_must_be_paid_hides_no_small_cost(xp, sentinel):
    B = sentinel
    xp.close(otxp.assign(xp([[9, B, B], [1, B, B], [B, 2, 5]])), [2, 0, 1], 0)


@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (5, 3)])
@pytest.mark.parametrize("sentinels", [[1e12], [1.7e308], [1e18, 1e30], [-1e20]])
def test_batches_with_sentinels_against_brute_force(sentinels, shape):
    rng, size = np.random.default_rng(0), (20, *shape)
    costs = np.where(
        rng.random(size) < 0.7, rng.choice(sentinels, size), rng.normal(size=size) / 1e6
    )
    padded = np.pad(costs, ((0, 0), (0, 0), (1, 0)), constant_values=np.nan)
    for cost, found in zip(
        costs, otxp.assign(padded, columns=np.arange(shape[1] + 1) > 0), strict=True
    ):
        pairs = [(i, j - 1) for i, j in enumerate(found) if j >= 0]
        assert exact_total(cost, pairs) == by_brute_force(cost)


@pytest.mark.parametrize("method", ["simplex", "lp"])
@pytest.mark.parametrize("B", [1e18, 1.7e308])
def test_emd_finds_the_same_beside_a_sentinel(B, method):
    for cost, expected in (
        ([[9, B, B], [1, B, B], [B, 2, 5]], [2, 0, 1]),
        ([[0, B], [-2, B]], [1, 0]),
        ([[B, -2], [B, 0]], [1, 0]),
        ([[B, 0], [B, -2]], [0, 1]),
    ):
        assert otxp.emd(cost, method=method).assignment().tolist() == expected
