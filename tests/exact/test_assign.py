"""`assign` against SciPy and brute force."""

import functools
import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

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
        (ValueError, "limit is nan", np.eye(2), {"limit": np.nan}),
        (ValueError, "limit is -inf", np.eye(2), {"limit": -np.inf}),
        (TypeError, "plain number", np.eye(2), {"limit": [1, 2]}),
        (ValueError, "is nan", [[0, np.nan]], {"limit": 1}),
        (ValueError, "points must be", otxp.PointCloud([0, np.nan]), {}),
        (TypeError, "boolean", otxp.PointCloud([0, 1]), {"rows": [0, 1]}),
        (TypeError, "otxp.emd", otxp.Grid([0, 1]), {}),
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


def total(cost, found, limit=0.0):
    """The sum of cost - limit over a result's pairs, which must be one to one."""
    rows = np.flatnonzero(found >= 0)
    assert len({*found[rows]}) == len(rows)
    return exact_total(cost, zip(rows, found[rows], strict=True)) - len(rows) * Fraction(limit)


def matchings(cost):
    """Every matching of allowed pairs, as a result of `assign`."""
    n, m = cost.shape
    for found in itertools.product(range(-1, m), repeat=n):
        used = [(i, j) for i, j in enumerate(found) if j >= 0]
        if len({j for _, j in used}) == len(used) and all(cost[pair] < np.inf for pair in used):
            yield np.array(found)


def as_sparse(cost):
    rows, columns = np.nonzero(cost != np.inf)
    return otxp.Sparse(rows, columns, cost[rows, columns], cost.shape)


def as_streamed(cost):
    def metric(x, y):
        return cost[x.astype(int), y.astype(int).T]

    return otxp.PointCloud(
        *(np.arange(k, dtype=float) for k in cost.shape), metric=metric, stream=True
    )


@pytest.mark.parametrize("form", [np.asarray, as_sparse, as_streamed])
@pytest.mark.parametrize("limit", [None, -1, 0, 0.5, 2, 1e9, 1e25, np.inf])
def test_limits_and_masks_against_brute_force(form, limit):
    rng = np.random.default_rng(4)
    for turn in range(24):
        shape = rng.integers(1, 5, 2)
        cost = rng.integers(-2, 4, shape) * 1.0 if turn % 2 else rng.normal(size=shape)
        cost[rng.random(shape) < 0.3 * (turn % 3 == 0)] = 1e18
        cost[rng.random(shape) < 0.35] = np.inf
        rows, columns = (rng.random(k) < 0.85 for k in shape)
        present = rows[:, None] & columns
        given = form(np.where(present, cost, np.nan))
        solve = functools.partial(otxp.assign, given, rows=rows, columns=columns, limit=limit)
        options = list(matchings(np.where(present, cost, np.inf)))
        most = max((x >= 0).sum() for x in options)
        if limit is None and most < min(rows.sum(), columns.sum()):
            with pytest.raises(otxp.InfeasibleError, match=r"limit=np\.inf"):
                solve()
            continue
        found, offset = solve(), limit
        assert any((found == x).all() for x in options)
        if limit in (None, np.inf):
            assert (found >= 0).sum() == most
            options, offset = [x for x in options if (x >= 0).sum() == most], 0
        else:
            assert (cost[found >= 0, found[found >= 0]] < limit).all()
        assert total(cost, found, offset) == min(total(cost, x, offset) for x in options)


def hard_cost(kind, n, m):
    """Costs on which many rows want the same columns, so that the searches grow long."""
    rng = np.random.default_rng(n)
    x, y = rng.normal(size=(n, 2)), rng.normal(size=(m, 2)) * (1.5, 0.5) + 2
    cost = cdist(x, y, "sqeuclidean")
    if kind == "ties":
        return cdist(np.rint(3 * x), np.rint(3 * y), "cityblock")
    if kind == "large integers":
        return np.rint(100 * cost) + rng.integers(2**51, size=(n, 1))
    if kind in ("forbidden", "sentinels"):
        cost[rng.random((n, m)) < 0.6] = np.inf if kind == "forbidden" else 1e18
    return cost * {"tiny": 1e-300, "huge": 1e305, "largest float32": 4e36}.get(kind, 1)


@pytest.mark.parametrize("shape", [(150, 150), (300, 320), (320, 300)])
@pytest.mark.parametrize(
    "kind",
    [
        "clouds",
        "ties",
        "large integers",
        "forbidden",
        "sentinels",
        "tiny",
        "huge",
        "largest float32",
    ],
)
def test_long_searches_against_scipy(kind, shape):
    cost = hard_cost(kind, *shape)
    # SciPy would round the large integers, and overflow on the huge costs.
    plain = cost - cost.min(1, keepdims=True) if kind == "large integers" else cost / 1024
    if kind == "large integers" and shape[0] > shape[1]:
        cost = plain
    best = exact_total(cost, zip(*linear_sum_assignment(plain), strict=True))
    found = otxp.assign(cost)
    assert (found >= 0).sum() == min(shape)
    assert total(cost, found) == best


@pytest.mark.parametrize("shape", [(200, 200), (300, 330)])
@pytest.mark.parametrize("limit", [0.1, 3.0, 12.0])
def test_a_limit_against_a_padded_matrix(shape, limit):
    """Each point gets a partner of its own at half the limit, as in `lap.lapjv`."""
    cost, (n, m) = hard_cost("clouds", *shape), shape
    padded = np.pad(cost, ((0, m), (0, n)), constant_values=limit / 2)
    padded[n:, m:] = 0
    columns = linear_sum_assignment(padded)[1][:n]
    for given in cost, as_sparse(cost):
        assert (otxp.assign(given, limit=limit) == np.where(columns < m, columns, -1)).all()


@pytest.mark.parametrize("form", [np.asarray, as_sparse, as_streamed])
@pytest.mark.parametrize(("offset", "limit"), [(2.0**30, 1e18), (-(2.0**30), 1e18), (0, 1.7e308)])
def test_a_huge_limit_hides_no_digits(form, offset, limit):
    whole = np.random.default_rng(7).integers(100, size=(20, 24))
    cost = whole / 128 + offset if offset else whole * 1e-300
    found = otxp.assign(form(cost), limit=limit)
    assert found.min() >= 0
    assert total(whole, found) == whole[linear_sum_assignment(whole)].sum()


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
@pytest.mark.parametrize(
    ("dtype", "limit"), [("float32", 0.7), ("float32", 1e18), ("float32", -0.1), ("float16", 0.8)]
)
def test_a_cost_that_is_clipped_to_the_limit_is_left_out(form, dtype, limit):
    """The dtype rounds each of these limits down."""
    cost = np.full((2, 2), limit, dtype)
    cost[1, 0] = np.nextafter(cost[1, 0], cost.dtype.type(-np.inf))
    assert otxp.assign(form(cost), limit=limit).tolist() == [-1, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_clouds_with_masks(xp, stream):
    rng = np.random.default_rng(5)
    x, y = rng.normal(size=(3, 4, 7, 6)), rng.normal(size=(6, 6))
    expected = by_scipy(((x[..., None, :] - y) ** 2).sum(-1), ROWS, COLUMNS)
    cloud = otxp.PointCloud(xp(np.where(ROWS[..., None], x, np.nan)), xp(y), stream=stream)
    xp.close(otxp.assign(cloud, rows=xp(ROWS, bool), columns=COLUMNS), expected, 0)


def test_sparse_costs_with_masks(xp):
    rows, columns = np.indices((7, 6)).reshape(2, -1)
    cost = otxp.Sparse(rows, columns, xp(JUNKED.reshape(3, 4, -1)), (7, 6))
    xp.close(otxp.assign(cost, rows=ROWS, columns=COLUMNS), by_scipy(COST, ROWS, COLUMNS), 0)


def test_scipy_sparse_costs():
    assert otxp.assign(csr_array([[1.0, 2.0], [5.0, 0.0]])).tolist() == [1, 0]


@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0)])
def test_empty_clouds(xp, n, m):
    cloud = otxp.PointCloud(xp(np.zeros((n, 2))), xp(np.zeros((m, 2))))
    xp.close(otxp.assign(cloud, limit=1), np.full(n, -1), 0)


@pytest.mark.parametrize("limit", [None, 1e-4, np.inf])
def test_a_large_cloud_is_searched(limit):
    """Points on a jittered lattice match their own copies, which lie 1e-3 or 0.1 away."""
    rng = np.random.default_rng(6)
    x = np.indices((46, 46)).reshape(2, -1).T + 0.2 * rng.random((46 * 46, 2))
    order, far = rng.permutation(len(x))[:2000], rng.random(2000) < 0.3
    y = x[order] + np.where(far, 0.1, 1e-3)[:, None]
    expected = np.where(far & (limit == 1e-4), -1, order)
    assert (otxp.assign(otxp.PointCloud(y, x), limit=limit) == expected).all()


def test_a_streamed_cloud_under_jit_and_vmap(on_jax):
    import jax

    x = np.array([[[0.0], [1.0], [9.0]], [[0.0], [np.nan], [2.0]]])
    solve = jax.vmap(lambda x: otxp.assign(otxp.PointCloud(x, [1.1, 0.1], stream=True), limit=1))
    on_jax.close(jax.jit(solve)(on_jax(x)), [[1, 0, -1], [-1, -1, -1]], 0)


def test_a_shared_cloud_under_torch_vmap(on_torch):
    import torch

    cloud = otxp.PointCloud(on_torch([0.0, 1.0]), on_torch([1.1, 0.1]), stream=True)
    solve = torch.vmap(lambda rows: otxp.assign(cloud, rows=rows))
    on_torch.close(solve(on_torch([[True, True], [False, True]], bool)), [[1, 0], [-1, 0]], 0)


@pytest.mark.parametrize("kind", ["clouds", "ties", "forbidden", "sentinels", "tiny", "huge"])
@pytest.mark.parametrize("copies", [(1, 1), (2, 1), (1, 2), (3, 3)])
def test_emd_after_an_auction(kind, copies):
    """With whole weights, the value is that of an assignment between copies of the points."""
    rng = np.random.default_rng(7)
    n, m = (360 // k for k in copies)
    a, b = (1 + rng.multinomial(360 - k, np.full(k, 1 / k)) for k in (n, m))
    cost = hard_cost(kind, n, m)
    whole = cost.repeat(a, 0).repeat(b, 1)
    best = (whole[linear_sum_assignment(whole / 1024)] / 360).sum()
    solution = otxp.emd(cost, a / 360, b / 360)
    assert solution.value == pytest.approx(best, rel=1e-13, abs=0)
    assert solution.error < 1e-14
    assert (solution.f[:, None] + solution.g - cost).max() <= 1e-13 * best
    assert a / 360 @ solution.f + b / 360 @ solution.g == pytest.approx(best, rel=1e-12, abs=0)


def test_even_and_uneven_problems_in_one_batch():
    rng = np.random.default_rng(8)
    cost, a = rng.random((5, 6, 6)), np.where(np.arange(5)[:, None] % 2, rng.random((5, 6)), 1)
    a, cost[2, 0] = a / a.sum(1, keepdims=True), 1e18
    batch = otxp.emd(cost, a)
    assert np.allclose(batch.value, otxp.emd(cost, a, method="lp").value, rtol=1e-12)
    for k in range(5):
        alone = otxp.emd(cost[k], a[k])
        assert (alone.plan == batch.plan[k]).all()
        assert (alone.g == batch.g[k]).all()
        assert alone.error == batch.error[k]


@pytest.mark.parametrize("mass", [1e-300, 1e300])
def test_an_auction_takes_any_total_mass(mass):
    """Products are least in opposite orders, and each row takes two columns."""
    x, y = np.arange(1, 101) / 100, np.arange(1, 201) / 200
    solution = otxp.emd(np.outer(x, y), np.full(100, mass / 100), np.full(200, mass / 200))
    assert solution.value / mass == pytest.approx(np.mean(x.repeat(2) * y[::-1]), rel=1e-13)


@pytest.mark.parametrize("shape", [(150, 150), (200, 200)])
def test_large_offsets_of_columns_hide_no_whole_cost(shape):
    cost = np.rint(10 * hard_cost("clouds", *shape))
    offsets = np.random.default_rng(9).integers(2**51, size=shape[1])
    assert total(cost, otxp.assign(cost + offsets)) == cost[linear_sum_assignment(cost)].sum()


def test_plain_arrays_and_lists_give_the_same_solution():
    """Plain arrays take a shorter way through validation."""
    rng = np.random.default_rng(10)
    cost, a, b = rng.random((5, 7)), rng.dirichlet(np.ones(5)), rng.dirichlet(np.ones(7))
    listed, plain = otxp.emd(cost.tolist(), a.tolist(), b.tolist()), otxp.emd(cost, a, b)
    for array in cost, a, b:
        array[:] = np.nan
    for name in "value", "plan", "f", "g", "marginal_b", "error", "converged", "n_iter", "eps":
        found, expected = getattr(plain, name), getattr(listed, name)
        assert type(found) is type(expected)
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
@pytest.mark.parametrize("shape", [(12, 12), (9, 14), (14, 9), (150, 400), (200, 180)])
@pytest.mark.parametrize("kind", ["whole", "offsets", "subnormal", "sentinel"])
def test_costs_whose_last_digits_decide(form, shape, kind):
    """Each change of the small costs keeps their best matching, for which SciPy is exact."""
    rng = np.random.default_rng(11)
    for _ in range(10 if shape[0] < 100 else 1):
        small = np.rint(9 * hard_cost("clouds", *shape)) + rng.integers(9, size=shape)
        # Each point of the short side is matched, and so pays whatever is added to all its costs.
        line = (shape[0], 1) if shape[0] <= shape[1] else (1, shape[1])
        first = np.arange(min(shape)).reshape(line) == 0
        small = np.where(first, 0.0, small)
        cost = {
            "whole": small + 2.0**52,
            "offsets": small + rng.integers(2**52, size=line),
            "subnormal": small * 5e-324,
            "sentinel": np.where(first, 1e18, small + 1e9),
        }[kind]
        best = small[linear_sum_assignment(small)].sum()
        for limit in None, np.inf:
            assert total(small, otxp.assign(form(cost), limit=limit)) == best


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
@pytest.mark.parametrize(("offset", "unit"), [(2.0**52, 1.0), (0.0, 5e-324)])
def test_a_limit_among_costs_whose_last_digits_decide(form, offset, unit):
    for small in np.random.default_rng(12).integers(30, size=(20, 8, 9)).astype(float):
        found = otxp.assign(form(offset + unit * small), limit=offset + unit * 7)
        gains = np.minimum(small - 7, 0)
        assert total(small, found, 7) == gains[linear_sum_assignment(gains)].sum()


@pytest.mark.parametrize("form", [np.asarray, as_sparse, as_streamed])
@pytest.mark.parametrize("sentinels", [[1e18] * 5, [1e18, 2e18, 3e18, 4e18, 5e18]])
def test_points_that_compete_to_avoid_a_sentinel(form, sentinels):
    for small in np.random.default_rng(13).integers(99, size=(10, 12, 9)).astype(float):
        found = otxp.assign(form(np.hstack([small + 1e9, np.tile(sentinels, (12, 1))])))
        best = small[linear_sum_assignment(small)].sum()
        assert total(small, np.where(found < 9, found, -1)) == best


@pytest.mark.parametrize("limit", [None, 30.0, np.inf])
def test_padding_to_a_square_with_masks_and_forbidden_pairs(limit):
    """Each problem has another number of rows, on either side of the least that is padded."""
    cost = hard_cost("clouds", 420, 400)
    cost[np.random.default_rng(14).random(cost.shape) < 0.3] = np.inf
    counts = 420, 399, 300, 299, 200, 400
    found = otxp.assign(cost, rows=np.arange(420) < np.c_[list(counts)], limit=limit)
    paid = np.minimum(cost, limit or np.inf) - (limit if limit == 30 else 0)
    for count, columns in zip(counts, found, strict=True):
        best = paid[linear_sum_assignment(paid[:count])].sum()
        assert (columns[count:] == -1).all()
        assert float(total(paid, columns)) == pytest.approx(best, 1e-12)


def test_a_limit_beyond_all_floats():
    assert otxp.assign([[1, np.inf], [2, np.inf]], limit=10**400).tolist() == [0, -1]
    with pytest.raises(ValueError, match="limit is -1000"):
        otxp.assign([[1.0]], limit=-(10**400))


@pytest.mark.parametrize(
    "cost",
    [
        otxp.PointCloud(np.array([0, np.nan]), np.zeros(2)),
        otxp.PointCloud([0.0], [1.0], metric=lambda x, y: np.nan * (x - y.T)),
        otxp.Sparse([0], [0], [np.nan], (1, 1)),
    ],
)
def test_the_advice_for_nan_is_a_mask(cost):
    with pytest.raises(ValueError, match="Correct it, or mask it"):
        otxp.assign(cost)


@pytest.mark.parametrize("unit", [1e-300, 1e-320])
@pytest.mark.parametrize("is_paid", [False, True])
def test_the_largest_sentinel_hides_not_even_the_tiniest_costs(unit, is_paid):
    rng = np.random.default_rng(0)
    whole, barred = rng.integers(1, 100, (10, 6, 7)), rng.random((10, 6, 7)) < 0.3
    barred[:, 0] |= is_paid
    found = otxp.assign(np.where(barred, 1.7e308, whole * unit))
    for cost, chosen in zip(np.where(barred, 10**6, whole), found, strict=True):
        assert cost[np.arange(6), chosen].sum() == cost[linear_sum_assignment(cost)].sum()
