"""What is read from a solution without its plan, held to a plan from outside."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from devices import fetch
from reference import entropic, histogram, slope
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import chisquare
from stored_cases import lopsided

import otxp
from otxp._api import reading

rng = np.random.default_rng(0)
X, Y, NEW = rng.random((5, 2)), rng.random((7, 2)), rng.random((3, 2))
A, B = histogram(rng, 5), histogram(rng, 7) * (np.arange(7) != 2)
B /= B.sum()
SQUARES, V = cdist(X, Y, "sqeuclidean"), rng.normal(size=(7, 3))
AXES = np.array([0.0, 0.3, 1.0]), np.array([0.1, 0.55])
CELLS = np.stack(np.meshgrid(*AXES, indexing="ij"), -1).reshape(6, 2)
ON_CELLS = histogram(rng, 2, 6)


def exact_plan(cost, a, b):
    n, m = cost.shape
    sums = np.vstack([np.repeat(np.eye(n), m, axis=1), np.tile(np.eye(m), n)])
    return linprog(cost.ravel(), A_eq=sums, b_eq=np.append(a, b)).x.reshape(n, m)


def on_cloud(xp, metric="sqeuclidean", stream=None, solver=otxp.sinkhorn, **options):
    cloud = otxp.PointCloud(xp(X), xp(Y), metric=metric, stream=stream)
    return solver(cloud, xp(A), xp(B), **options)


def on_grid(xp):
    a, b = (xp(w.reshape(3, 2)) for w in ON_CELLS)
    return otxp.sinkhorn(otxp.Grid(*AXES), a, b, eps=0.2)


SOLUTIONS = {
    "matrix": (lambda xp: on_cloud(xp, eps=0.1), lambda: entropic(SQUARES, A, B, 0.1)[0]),
    "streamed rho": (
        lambda xp: on_cloud(xp, stream=True, eps=0.1, rho=0.5),
        lambda: entropic(SQUARES, A, B, 0.1, (0.5, 0.5))[0],
    ),
    "own metric iters": (
        lambda xp: on_cloud(xp, lopsided, True, eps=0.3, iters=2),
        lambda: entropic(lopsided(X, Y), A, B, 0.3, iters=2)[0],
    ),
    "grid": (on_grid, lambda: entropic(cdist(CELLS, CELLS, "sqeuclidean"), *ON_CELLS, 0.2)[0]),
    "exact": (lambda xp: on_cloud(xp, solver=otxp.emd), lambda: exact_plan(SQUARES, A, B)),
}


@pytest.mark.parametrize("name", SOLUTIONS)
@pytest.mark.long_compile("own metric iters", "exact")
def test_members_of_both_sides(xp, name):
    solution, plan = SOLUTIONS[name][0](xp), SOLUTIONS[name][1]()
    xp.close(solution.mass, plan.sum())
    xp.close(solution.T.T.plan, plan)
    for side, matrix in (solution, plan), (solution.T, plan.T):
        xp.close(side.plan, matrix)
        xp.close(side.rows(xp([3, -1, 3], int)), matrix[[3, -1, 3]])
        columns, masses = side.top_k(4)
        xp.close(masses, -np.sort(-matrix)[:, :4])
        xp.close(masses, np.take_along_axis(matrix, xp.numpy(columns), -1))
        assert np.diff(np.sort(xp.numpy(columns))).all()

    columns, rows = map(xp.numpy, solution.T.sample(5000, rng=0))
    counts = np.zeros(plan.shape)
    np.add.at(counts, (rows, columns), 1)
    assert not counts[plan < 1e-12].any()
    odds, counts = plan[plan > 1e-3], counts[plan > 1e-3]
    assert chisquare(counts, odds / odds.sum() * counts.sum()).pvalue > 1e-3


@pytest.mark.parametrize(("metric", "stream"), [("sqeuclidean", False), (lopsided, True)])
@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.long_compile
def test_new_points_on_both_sides(xp, metric, stream, rho):
    between = lopsided if callable(metric) else lambda x, y: cdist(x, y, metric)
    _, f, g = entropic(between(X, Y), A, B, 0.2, (rho or math.inf,) * 2)
    solution = on_cloud(xp, metric, stream, eps=0.2, rho=rho)
    odds = B * np.exp((g - between(NEW, Y)) / 0.2)
    xp.close(solution.project(xp(V), at=xp(NEW)), odds @ V / odds.sum(1)[:, None])
    xp.close(solution.transport(), xp.numpy(solution.transport(X)))
    odds = softmax(np.log(A) + (f - between(X, NEW).T) / 0.2, axis=1)
    xp.close(solution.T.transport(NEW), odds @ X)


@pytest.mark.long_compile
def test_batches_and_nan_at_zero_weights(xp):
    y, v = np.where(B[:, None] == 0, np.nan, Y), np.where(B == 0, np.inf, V[:, 0])
    cloud = otxp.PointCloud(xp([X, X + 1]), xp(y), stream=True)
    solution = otxp.sinkhorn(cloud, xp(A), xp(B), eps=0.3)
    plans, _, gs = zip(
        *(entropic(cdist(x, Y, "sqeuclidean"), A, B, 0.3) for x in (X, X + 1)), strict=True
    )
    odds = B * np.exp((np.array(gs)[:, None] - cdist(NEW, Y, "sqeuclidean")) / 0.3)
    xp.close(solution.project(xp(v), at=xp(NEW)), odds @ V[:, 0] / odds.sum(-1))
    xp.close(solution.rows([[0, 1], [4, 2]]), [plans[0][[0, 1]], plans[1][[4, 2]]])
    xp.close(solution.rows(-2), np.array(plans)[:, -2])
    xp.close(solution.top_k(7)[1], -np.sort(-np.array(plans)))
    assert solution.sample(0)[0].shape == solution.rows(slice(0)).shape[:-1] == (2, 0)


def with_nearest(x, y, a, b, new, metric="sqeuclidean"):
    """Where new points go if each moves as the nearest point with weight does."""
    x, y, a, b = x[a > 0], y[b > 0], a[a > 0], b[b > 0]
    moves = exact_plan(cdist(x, y, metric), a, b) @ y / a[:, None] - x
    return new + moves[cdist(new, x).argmin(1)]


@pytest.mark.parametrize(("metric", "d"), [("sqeuclidean", 2), ("cosine", 6)])
@pytest.mark.long_compile
def test_an_exact_plan_moves_new_points_with_their_nearest(xp, metric, d):
    x, y, new = (np.random.default_rng(k).normal(size=(2, k, d)) for k in (5, 7, 30))
    y, new[:, 0] = y[0], y[0, 2]  # The target at this new point has no weight.
    padded = np.where(B[:, None] == 0, np.nan, y)
    solution = otxp.emd(otxp.PointCloud(xp(x), xp(padded), metric=metric), xp(A), xp(B))
    expected = [with_nearest(p, y, A, B, new[0], metric) for p in x]
    xp.close(solution.transport(xp(new[0])), expected)
    expected = [with_nearest(y, p, B, A, q, metric) for p, q in zip(x, new, strict=True)]
    xp.close(solution.T.transport(xp(new)), expected)


def test_a_stored_exact_solution_moves_new_points_on_a_line():
    solution = otxp.emd(otxp.PointCloud([0, 10, 20], [300, 100, 200]))
    for side in solution, pickle.loads(pickle.dumps(solution)):
        np.testing.assert_allclose(side.transport([4, 7, 50]), [104, 197, 330])


@pytest.mark.long_compile
def test_gradients_of_new_points_beside_an_exact_plan(ad64):
    def ours(points):
        cloud = otxp.PointCloud(points[:5], points[5:12])
        return (otxp.emd(cloud, ad64(A), ad64(B)).transport(points[12:]) ** 2).sum()

    def outside(points):
        return (with_nearest(points[:5], points[5:12], A, B, points[12:]) ** 2).sum()

    points = np.concatenate([X, Y, NEW])
    direction = np.random.default_rng(1).normal(size=points.shape)
    found = np.sum(ad64.numpy(ad64.grad(ours, points)[0]) * direction)
    assert found == pytest.approx(slope(outside, points, direction), rel=1e-6)


def test_new_timestamps_keep_their_digits(on_torch):
    stamps = 1_700_000_000 + on_torch([0, 10, 20], np.int64)
    solution = otxp.sinkhorn(otxp.PointCloud(stamps, stamps + 1), eps=50.0)
    y, even = np.array([1, 11, 21]), np.full(3, 1 / 3)
    g = entropic((y - 1 - y[:, None]).T ** 2, even, even, 50.0)[2]
    expected = softmax((g - (np.array([[5], [15]]) - y) ** 2) / 50, axis=1) @ [0, 1, 2]
    for side in solution, pickle.loads(pickle.dumps(solution)):
        found = side.project([0, 1, 2], at=stamps[:2] + 5)
        np.testing.assert_allclose(fetch(found), expected, atol=1e-3)


@pytest.mark.long_compile
def test_gradients(ad64):
    def ours(x, new):
        solution = otxp.sinkhorn(otxp.PointCloud(x, ad64(Y)), ad64(A), ad64(B), eps=0.2, rho=1.0)
        parts = solution.top_k(2)[1], solution.T.rows(1), solution.mass, solution.transport(new)
        return sum((part**2).sum() for part in parts)

    def outside(points):
        plan, _, g = entropic(cdist(points[:5], Y, "sqeuclidean"), A, B, 0.2, (1.0, 1.0))
        odds = B * np.exp((g - cdist(points[5:], Y, "sqeuclidean")) / 0.2)
        parts = np.sort(plan)[:, -2:], plan[:, 1], plan.sum(), odds @ Y / odds.sum(1)[:, None]
        return sum(np.sum(part**2) for part in parts)

    move = np.random.default_rng(1).normal(size=(8, 2))
    found = np.vstack([ad64.numpy(x) for x in ad64.grad(ours, X, NEW)])
    assert np.vdot(found, move) == pytest.approx(slope(outside, np.vstack([X, NEW]), move), 1e-4)


def test_a_seed_draws_alike_everywhere(xp):
    expected = otxp.emd(SQUARES, A, B).sample(20, np.random.default_rng(3))
    found = otxp.emd(xp(SQUARES), xp(A), xp(B)).sample(20, 3)
    np.testing.assert_array_equal(list(map(xp.numpy, found)), expected)


def test_each_librarys_own_generator(ad64):
    solution = otxp.sinkhorn(ad64(SQUARES), eps=0.1, iters=2)
    if ad64.library == "torch":
        import torch

        draws = [solution.sample(9, torch.Generator().manual_seed(k))[0] for k in (0, 0, 1)]
    else:
        import jax

        draw = jax.jit(lambda solution, key: solution.sample(9, key)[0])
        draws = [draw(solution, jax.random.key(k)) for k in (0, 0, 1)]
        with pytest.raises(TypeError, match="JAX key"):
            draw(solution, None)
        with pytest.raises(TypeError, match="JAX key"):
            jax.jit(lambda: solution.sample(9))()
    assert [bool((draws[0] == other).all()) for other in draws[1:]] == [True, False]


@pytest.mark.parametrize("name", SOLUTIONS)
def test_a_transposed_solution_is_stored_whole(name):
    solution = SOLUTIONS[name][0](np.array).T
    loaded = pickle.loads(pickle.dumps(solution))
    np.testing.assert_array_equal(loaded.plan, solution.plan)
    if name != "grid":
        np.testing.assert_array_equal(loaded.transport(), solution.transport())
    if name in ("matrix", "grid", "exact"):
        np.testing.assert_allclose(otxp.certify(loaded), otxp.certify(solution.T), rtol=1e-3)


def test_later_writes_to_the_points_change_nothing():
    y = Y.copy()
    solution = otxp.sinkhorn(otxp.PointCloud(X[:, 0], y[:, 0]), eps=0.1)
    expected = solution.project(Y[:, 0])
    y[:] = 0
    np.testing.assert_allclose(solution.transport(X[:, 0]), expected)


@pytest.mark.parametrize("kernels", ["none", "all"])
def test_no_member_forms_a_streamed_plan(kernels, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    x, y = np.random.default_rng(0).random((2, 2000, 2))
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), eps=0.1, iters=1).T

    def read():
        return solution.top_k(3), solution.rows([1]), solution.sample(2000), solution.transport(x)

    read()
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2000**2 / 5


@pytest.mark.parametrize(
    ("read", "error", "words"),
    [
        (lambda s: s.top_k(8), ValueError, "only 7"),
        (lambda s: s.top_k(0), ValueError, "at least 1"),
        (lambda s: s.rows([0, 5]), ValueError, r"index\[1\] is out of range for 5"),
        (lambda s: s.rows(2**40), ValueError, "out of range"),
        (lambda s: s.rows([0.5]), TypeError, "integers"),
        (lambda s: s.rows([[0], [1]]), ValueError, "shape"),
        (lambda s: s.sample(2, "seed"), TypeError, "rng is a str"),
        (lambda s: s.transport([1.0, 2.0]), ValueError, r"\(\.\.\., k, 2\)"),
        (lambda s: s.transport([[0.0, np.nan]]), ValueError, r"^x\[0\]"),
        (lambda _: otxp.sinkhorn(SQUARES).transport(), TypeError, "PointCloud"),
        (lambda _: otxp.emd(otxp.PointCloud(X, Y)).project(V, at=X), TypeError, "exact"),
        (lambda _: otxp.emd(otxp.PointCloud(X, Y)).transport([[0, np.nan]]), ValueError, "finite"),
    ],
)
def test_refusals(read, error, words):
    with pytest.raises(error, match=words):
        read(otxp.sinkhorn(otxp.PointCloud(X, Y)))


@pytest.mark.parametrize("name", ["mean", "std", "max"])
@pytest.mark.parametrize("form", ["forbidding", "streamed", "grid"])
@pytest.mark.long_compile("grid-max")
def test_relative(xp, form, name):
    a, b, costs = A, B, np.where(np.eye(5, 7), np.inf, SQUARES) if form == "forbidding" else SQUARES
    cost, shape = (
        otxp.PointCloud(xp(X), xp(Y), stream=True) if form == "streamed" else xp(costs),
        -1,
    )
    if form == "grid":
        (a, b), costs = ON_CELLS * [[0, 1, 1, 1, 1, 0], [1] * 6], cdist(CELLS, CELLS, "sqeuclidean")
        cost, shape, b = otxp.Grid(*AXES), (3, 2), b * [1, 0, 1, 1, 0, 1]
    odds = np.outer(a, b) * np.isfinite(costs)
    seen, odds = costs[odds > 0], odds[odds > 0]
    mean = np.average(seen, weights=odds)
    unit = {"mean": mean, "std": np.average((seen - mean) ** 2, weights=odds) ** 0.5}
    unit = unit.get(name, seen.max())
    weights = (xp(w.reshape(shape)) for w in (a, b))
    solution = otxp.sinkhorn(cost, *weights, eps=0.2, rho=(2.0, math.inf), iters=2, relative=name)
    xp.close(solution.eps, 0.2 * unit)
    xp.same_plan(solution.plan, entropic(costs, a, b, 0.2 * unit, (2 * unit, math.inf), 2)[0])


def test_relative_is_a_constant_to_gradients(on_torch):
    def value(cost, **options):
        return otxp.sinkhorn(cost, **options).value

    (found,) = on_torch.grad(lambda cost: value(cost, relative="mean"), SQUARES)
    on_torch.same_plan(
        found, entropic(SQUARES, np.full(5, 0.2), np.full(7, 1 / 7), SQUARES.mean() / 20)[0]
    )
    with pytest.raises(ValueError, match="mean of the finite costs is -"):
        value(-SQUARES, relative="mean")
    with pytest.raises(ValueError, match="relative is 'mode'"):
        value(SQUARES, relative="mode")
    with pytest.raises(ValueError, match="eps is -1"):
        value(SQUARES, eps=-1, relative="max")


@pytest.mark.parametrize("side", ["rows", "columns"])
def test_new_points_at_a_huge_rho_and_unequal_masses(side):
    x, y = np.float32(X), np.float32(Y)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y), np.ones(5), np.ones(7), eps=0.01, rho=1e6)
    plan = entropic(SQUARES, np.full(5, 1 / 5), np.full(7, 1 / 7), 0.01)[0]
    found = solution.transport(x) if side == "rows" else solution.T.transport(y)
    np.testing.assert_allclose(found, 5 * plan @ Y if side == "rows" else 7 * plan.T @ X, atol=1e-3)


@pytest.mark.parametrize("side", ["rows", "columns"])
def test_a_far_point_keeps_its_place_among_the_heaviest(side):
    cost, a = np.float32([[0, 0], [0, 0], [1e9, 1e9]]), np.array([0.3, 0.2, 0.5])
    for weights in a, a[::-1]:
        solution = otxp.sinkhorn(cost, weights, [0.4, 0.6], eps=1.0, iters=1)
        if side == "rows":
            assert (solution.top_k(1)[0] == 1).all()
        else:
            assert (solution.T.top_k(1)[0] == weights.argmax()).all()


def test_new_points_with_columns_in_another_order():
    pandas = pytest.importorskip("pandas")
    x, y = (pandas.DataFrame(p, columns=["u", "v"]) for p in (X, Y))
    with pytest.warns(UserWarning, match="differ in order"):
        otxp.sinkhorn(otxp.PointCloud(x, y)).transport(x[["v", "u"]])


def test_a_stored_solution_goes_without_a_metric_that_it_does_not_need():
    solution = on_cloud(np.array, lambda x, y: lopsided(x, y), eps=0.2)
    loaded = pickle.loads(pickle.dumps(solution))
    np.testing.assert_allclose(loaded.transport(), solution.project(Y))
    with pytest.raises(TypeError, match="stream=True"):
        loaded.transport(X)


def test_without_a_generator_tensors_follow_torchs_seed():
    torch = pytest.importorskip("torch")
    solution = otxp.sinkhorn(torch.tensor(SQUARES), eps=0.1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = solution.sample(40), solution.sample(40)
    expected = solution.sample(40, torch.Generator().manual_seed(0))
    assert torch.equal(torch.stack(first), torch.stack(expected))
    assert not torch.equal(first[0], second[0])


@pytest.mark.filterwarnings("ignore:.*mass")
def test_a_plan_without_mass_has_no_sample():
    x, y = np.random.default_rng(0).random((2, 64, 3072), np.float32)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y), eps=0.05, rho=[1e4, 1])
    with pytest.raises(ValueError, match=r"plan\[1\] has no mass.*relative="):
        solution.sample(4)
    with pytest.raises(ValueError, match="plan has no mass"):
        otxp.emd(SQUARES, mass=0).T.sample(4)


def _large(name):
    n = 1200
    x, y = np.random.default_rng(0).random((2, n, 16))
    if name == "exact":
        return otxp.emd(otxp.PointCloud(x[:, 0], y[:900, 0]))
    if name == "sparse":
        rows = np.arange(n).repeat(3)
        cost = otxp.Sparse(rows, (rows + np.tile([0, 1, 7], n)) % n, x[:, :3].ravel(), (n, n))
        return otxp.sinkhorn(cost, eps=1.0, iters=2)
    return otxp.sinkhorn(otxp.PointCloud(x, y, stream=name == "streamed"), eps=1.0, iters=2).T


@pytest.mark.parametrize("name", ["dense", "streamed", "sparse", "exact"])
def test_a_large_result_takes_little_more_memory_than_its_own(name):
    solution = _large(name)

    def lean(read):
        tracemalloc.start()
        found = read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.5 * sum(x.nbytes for x in (found if isinstance(found, tuple) else [found]))
        return found

    solution.top_k(1), solution.plan, solution.log_plan
    plan = lean(lambda: solution.plan)
    np.testing.assert_allclose(plan.sum(1), solution.marginal_a, rtol=1e-9)
    np.testing.assert_allclose(np.exp(lean(lambda: solution.log_plan)), plan, rtol=1e-9)
    np.testing.assert_allclose(lean(lambda: solution.rows(slice(None))), plan, rtol=1e-9)
    columns, masses = lean(lambda: solution.top_k(800))
    np.testing.assert_allclose(masses, -np.sort(-plan)[:, :800], rtol=1e-9)
    np.testing.assert_allclose(masses, np.take_along_axis(plan, columns, 1), rtol=1e-9)
    assert np.diff(np.sort(columns)).all()


def test_members_that_would_round_a_far_points_costs_differently_warn():
    """A cloud in float32 would be solved in float64. This one has no wider float to go to."""
    x, y = np.random.default_rng(0).normal(size=(2, 8, 5))
    y[0] = 1e14
    cloud = otxp.PointCloud(x, y, metric="euclidean", stream=True)
    solution = otxp.sinkhorn(cloud, eps=0.1, iters=3).T
    for read in solution.top_k, solution.rows, solution.sample:
        with pytest.warns(UserWarning, match="times eps, where rounding the cost in float64"):
            read(1)
    weights = np.arange(8) / 28  # Without weight, the point is of no account.
    solution = otxp.sinkhorn(cloud, b=weights, eps=0.1)
    np.testing.assert_allclose(solution.rows(1), solution.plan[1], atol=1e-5)


# Tables, sparse operands, and where the cells of a grid go.

EARLY, LATE = np.array(list("babcbac")), np.array([7, -1, 7, 7, -1, -1, 7])
COUNTS = scipy.sparse.csr_array(np.random.default_rng(0).poisson(0.7, (7, 5)))


def one_hot(labels):
    return (np.asarray(labels)[..., None] == np.unique(labels)).astype(float)


@pytest.fixture
def narrow_blocks(monkeypatch):
    monkeypatch.setattr(reading, "DENSE_ENTRIES", 0)
    monkeypatch.setattr(reading, "FEWEST_COLUMNS", 2)


@pytest.mark.usefixtures("narrow_blocks")
@pytest.mark.parametrize("name", SOLUTIONS)
@pytest.mark.long_compile("exact")
def test_tables_and_sparse_operands(xp, name):
    solution, plan = SOLUTIONS[name][0](xp), SOLUTIONS[name][1]()
    (n, m), layout = plan.shape, (3, 2) if name == "grid" else (-1,)
    rows, columns = EARLY[:n].reshape(layout), xp(LATE[:m].reshape(layout), int)
    by_row, by_column, counts = one_hot(EARLY[:n]), one_hot(LATE[:m]), COUNTS[:m]
    xp.close(solution.table(rows, columns), by_row.T @ plan @ by_column)
    xp.close(solution.T.table(columns, rows), by_column.T @ plan.T @ by_row)
    xp.close(solution.table(rows), by_row.T @ plan)
    xp.close(solution.table(column_labels=columns), plan @ by_column)
    xp.close(solution.table(), plan)
    xp.close(solution.apply(counts), (plan @ counts).reshape(*layout, 5))
    means = plan @ counts / plan.sum(1)[:, None]
    xp.close(solution.project(counts.tocoo()), means.reshape(*layout, 5), 30 * xp.tol)
    xp.close(solution.apply_transpose(COUNTS[:n]), (plan.T @ COUNTS[:n]).reshape(*layout, 5))


@pytest.mark.parametrize(
    "solve",
    [
        lambda: otxp.sinkhorn(scipy.sparse.csr_array(SQUARES), A, B, eps=0.1),
        lambda: otxp.emd(scipy.sparse.csr_array(SQUARES), A, B),
        lambda: otxp.emd(SQUARES, A, B, mass=0.5),
        lambda: otxp.sinkhorn(SQUARES, A, B, eps=0.1, mass=0.5),
        lambda: otxp.gromov_wasserstein(cdist(X, X), cdist(Y, Y), A, B, eps=0),
        lambda: otxp.gromov_wasserstein(otxp.PointCloud(X), otxp.PointCloud(Y), A, B, eps=0.1),
    ],
)
def test_other_solutions_have_the_table_of_their_plan(solve):
    solution = solve()
    expected = one_hot(EARLY[:5]).T @ solution.plan @ one_hot(LATE)
    np.testing.assert_allclose(solution.table(EARLY[:5].tolist(), LATE), expected, atol=1e-12)
    np.testing.assert_allclose(solution.apply(COUNTS), solution.plan @ COUNTS, atol=1e-12)


@pytest.mark.usefixtures("narrow_blocks")
@pytest.mark.long_compile
def test_a_batch_with_labels_of_its_own_and_padding(xp):
    cloud = otxp.PointCloud(xp([X, X + 1]), xp(np.where(B[:, None] == 0, np.nan, Y)))
    solution = otxp.sinkhorn(cloud, xp(A), xp(B), eps=0.3)
    plans, _, gs = zip(
        *(entropic(cdist(x, Y, "sqeuclidean"), A, B, 0.3) for x in (X, X + 1)), strict=True
    )
    rows, plans = np.array([[0, 0, 1, 1, 1], [5, 0, 0, 0, 0]]), np.array(plans)
    table = solution.table(rows, np.where(B == 0, None, EARLY))
    xp.close(table, one_hot(rows).mT @ plans @ one_hot(EARLY))
    counts = scipy.sparse.csr_matrix(np.where(B[:, None] == 0, np.nan, COUNTS.toarray()))
    xp.close(solution.apply(counts), plans @ COUNTS.toarray())
    odds = B * np.exp((np.array(gs)[:, None] - cdist(NEW, Y, "sqeuclidean")) / 0.3)
    expected = odds @ COUNTS.toarray() / odds.sum(-1, keepdims=True)
    xp.close(solution.project(counts, at=xp(NEW)), expected, 30 * xp.tol)


def test_pandas_labels():
    pd = pytest.importorskip("pandas")
    solution, plan = otxp.emd(SQUARES, A, B), exact_plan(SQUARES, A, B)
    expected = plan @ one_hot(EARLY)
    late = pd.Series(np.where(B == 0, None, EARLY))
    for labels in late, late.astype("string"), late.astype("category"), pd.Index(late):
        np.testing.assert_allclose(solution.table(None, labels), expected, atol=1e-12)
    numbers = pd.Series(np.where(B == 0, np.nan, LATE))
    for labels in numbers, numbers.astype("Int64"):
        np.testing.assert_allclose(solution.table(None, labels), plan @ one_hot(LATE), atol=1e-12)
    ordered = pd.Categorical(late, categories=["c", "unused", "a", "b"])
    expected = np.insert(expected[:, [2, 0, 1]], 1, 0, axis=1)
    np.testing.assert_allclose(solution.table(None, ordered), expected, atol=1e-12)


@pytest.mark.usefixtures("narrow_blocks")
@pytest.mark.long_compile
def test_the_gradient_of_a_table_and_a_sparse_product(ad64):
    step = np.random.default_rng(1).normal(size=SQUARES.shape)

    def loss(cost):
        solution = otxp.sinkhorn(cost, A, B, eps=0.2, tol=1e-10)
        return (solution.table(EARLY[:5], EARLY) ** 2).sum() + (solution.apply(COUNTS) ** 2).sum()

    def expected(cost):
        plan = entropic(cost, A, B, 0.2)[0]
        table = one_hot(EARLY[:5]).T @ plan @ one_hot(EARLY)
        return (table**2).sum() + ((plan @ COUNTS) ** 2).sum()

    change = (expected(SQUARES + 1e-5 * step) - expected(SQUARES - 1e-5 * step)) / 2e-5
    gradient = ad64.numpy(ad64.value_and_grad(loss, SQUARES)[1])
    assert np.sum(gradient * step) == pytest.approx(change, abs=1e-6)


def test_traced_labels_are_refused(on_jax):
    import jax

    solution = otxp.sinkhorn(on_jax(SQUARES), eps=1, iters=1)
    with pytest.raises(TypeError, match="column_labels is traced"):
        jax.jit(lambda labels: solution.table(None, labels))(LATE)
    assert np.isnan(jax.jit(lambda s: s.table([0, 0, None, 1, 1], LATE))(solution)).all()


def test_an_unchecked_solution_reads_its_labels(on_torch):
    solution = otxp.sinkhorn(on_torch(SQUARES), A, B, eps=0.3, iters=2, check=False)
    plan = entropic(SQUARES, A, B, 0.3, iters=2)[0]
    on_torch.close(solution.table(None, on_torch(LATE, int)), plan @ one_hot(LATE))


def test_a_large_group_keeps_its_digits_in_float32():
    n = 300_000
    solution = otxp.sinkhorn(np.zeros((n, 1), np.float32), eps=1, iters=1)
    np.testing.assert_allclose(solution.table(np.arange(n) % 2, [0]), [[0.5], [0.5]], rtol=2e-5)


def test_a_sparse_operand_is_never_dense_as_a_whole(monkeypatch):
    monkeypatch.setattr(reading, "DENSE_ENTRIES", 2**16)
    solution, counts = otxp.sinkhorn(np.zeros((2, 2000)), eps=1), scipy.sparse.eye_array(2000)
    tracemalloc.start()
    means = solution.project(counts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(means, 1 / 2000)
    assert peak < 2000**2 * 8 / 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.table(EARLY), ValueError, r"row_labels has shape \(7,\).* 5 points"),
        (lambda s: s.table(None, [LATE, LATE]), ValueError, r"column_labels has shape \(2, 7\)"),
        (lambda s: s.table("cell_type"), ValueError, r"row_labels has shape \(\)"),
        (lambda s: s.table(A), TypeError, "must be integers, strings"),
        (lambda s: s.table([1, 2, "a", 1, 1]), TypeError, "both numbers and strings"),
        (lambda s: s.table([[1], 2, 3, 1, 1]), TypeError, r"holds \[1\]"),
        (lambda s: s.table(["a", np.nan, "a", "b", "b"]), ValueError, r"labels\[1\] is missing"),
        (lambda s: s.table(np.ma.masked_less(LATE[:5], 0)), ValueError, r"labels\[1\] is missing"),
        (lambda s: s.apply(COUNTS.T), ValueError, r"v is a sparse array of shape \(5, 7\)"),
        (lambda s: s.apply(COUNTS * 1j), TypeError, "real numbers"),
    ],
)
def test_bad_labels_and_sparse_operands(call, error, message):
    with pytest.raises(error, match=message):
        call(otxp.sinkhorn(SQUARES, A, B))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.long_compile
def test_where_the_cells_of_a_grid_go(xp, exact):
    a, b = histogram(np.random.default_rng(2), 2, 6), ON_CELLS[1]
    cost, grid = cdist(CELLS, CELLS, "sqeuclidean"), otxp.Grid(xp(AXES[0]), AXES[1])
    images = xp(a.reshape(2, 3, 2)), xp(b.reshape(3, 2))
    solution = otxp.emd(grid, *images) if exact else otxp.sinkhorn(grid, *images, eps=0.2)
    solution = pickle.loads(pickle.dumps(solution))
    # Many exact plans tie on a grid, so there this takes the one that was found.
    entropic_plans = np.array([entropic(cost, w, b, 0.2)[0] for w in a])
    plans = xp.numpy(solution.plan) if exact else entropic_plans
    for side, matrices in (solution, plans), (solution.T, plans.mT):
        moved = matrices @ CELLS / matrices.sum(-1, keepdims=True)
        xp.close(side.transport(), moved.reshape(2, 3, 2, 2), 10 * xp.tol)


def test_a_shifted_image_moves_by_its_shift():
    """The first axis falls, and the second is far from 0."""
    axes, a = (10 - np.arange(6), 10**9 + np.arange(7)), np.zeros((6, 7))
    a[1:3, 1:4] = np.arange(1, 7).reshape(2, 3)
    solution = otxp.emd(otxp.Grid(*axes), a, np.roll(a, (2, 1), (0, 1)))
    moves = solution.transport() - np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    np.testing.assert_allclose(moves[a > 0], np.tile([-2, 1], (6, 1)), atol=1e-6)
    with pytest.raises(TypeError, match="Grid does not take"):
        solution.transport([[0.0, 0.0]])


def test_the_gradient_of_moved_cells_for_an_axis(on_torch):
    a, b = ON_CELLS

    def moved(axis):
        grid = otxp.Grid(axis, AXES[1])
        images = (on_torch(w.reshape(3, 2)) for w in ON_CELLS)
        return otxp.sinkhorn(grid, *images, eps=0.2, tol=1e-10).transport() ** 2

    def expected(axis):
        cells = np.stack(np.meshgrid(axis, AXES[1], indexing="ij"), -1).reshape(6, 2)
        plan = entropic(cdist(cells, cells, "sqeuclidean"), a, b, 0.2)[0]
        return np.sum((plan @ cells / a[:, None]) ** 2)

    axis = AXES[0] + 1
    slopes = [(expected(axis + h) - expected(axis - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    on_torch.close(on_torch.value_and_grad(moved, axis)[1], slopes, 1e-5)
