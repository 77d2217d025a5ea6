"""Clouds in a few dimensions, which start from coarse cells and are priced through boxes."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import otxp
from otxp._costs.streamed import Streamed
from otxp._exact import clouds, solve
from otxp._exact.simplex import dissection, search
from otxp._exact.simplex.search import Boxes, Cloud, spatial_order
from otxp._exact.simplex.state import Lanes, views

METRICS = "sqeuclidean", "euclidean"


@pytest.fixture
def searched(monkeypatch):
    """Small problems take the route of large ones, with several levels and many parts."""
    monkeypatch.setattr(solve, "FEWEST_SEARCHED_PAIRS", 0)
    monkeypatch.setattr(clouds, "COARSEST", 16)
    monkeypatch.setattr(dissection, "FEWEST_ROWS", 4)
    calls, original = [], search.search
    monkeypatch.setattr(search, "search", lambda *given: calls.append(original(*given)))
    yield calls
    assert calls


def draw(kind, rng, n, m, d):
    x, y, a, b = rng.normal(size=(n, d)), 1 + 2 * rng.normal(size=(m, d)), *map(rng.random, (n, m))
    match kind:
        case "copies":
            x, y = np.rint(3 * x), np.rint(y)
        case "even copies":
            x, y, a, b = np.rint(3 * x), np.rint(y), np.ones(n), np.ones(m)
        case "light copies":
            x, y, a, b = np.rint(3 * x), np.rint(y), a**40, b**40
        case "zeros":
            x, y, a, b = np.round(x, 1), np.round(y), a * (a > 0.4), b * (y[:, 0] > 0)
        case "outliers":
            x[0], y[:2], a[0] = 1e7, -1e4 * y[:2], 1e-12
        case "offset":
            x, y = x + 1e9, y + 1e9
        case "apart":
            y += 1e4
        case "clusters":
            x, y = x + 1e3 * rng.integers(3, size=(n, 1)), y + 1e3 * rng.integers(2, size=(m, 1))
        case "line":
            x[:, 1:] = y[:, 1:] = 0
        case "orthogonal":
            x[:, 1:] = y[:, :1] = 0
        case "same":
            y, b = x, a
        case "tiny":
            x, y = 1e-120 * x, 1e-120 * y
        case "huge":
            x, y = 1e150 * x, 1e150 * y
    return x, y, a / a.sum(), b / b.sum()


KINDS = (
    "plain", "copies", "even copies", "light copies", "zeros", "outliers", "offset", "apart",
    "clusters", "line", "same", "tiny", "huge", "orthogonal",
)  # fmt: skip


def assert_proved(solution, cost, a, b, tol=1e-11):
    """The plan is feasible, and duals that are feasible for all pairs close the gap."""
    plan, f, g = (np.asarray(x, np.float64) for x in (solution.plan, solution.f, solution.g))
    assert (plan >= 0).all()
    assert not plan[a == 0].any()
    assert not plan[:, b == 0].any()
    assert np.abs(plan.sum(1) - a).sum() + np.abs(plan.sum(0) - b).sum() < tol / 100
    sizes = np.abs(f)[:, None] + np.abs(g) + cost
    assert (f[:, None] + g - cost <= tol * sizes).all()
    assert abs((plan * cost).sum() - (a @ f + b @ g)) <= tol * (plan * sizes).sum()


@pytest.mark.usefixtures("searched")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_duals_prove_the_plan(kind, metric):
    rng = np.random.default_rng(KINDS.index(kind))
    for shape in (300, 300, 2), (90, 410, 3), (260, 70, 4):
        x, y, a, b = draw(kind, rng, *shape)
        solution = otxp.emd(otxp.PointCloud(x, y, metric=metric), a, b)
        assert_proved(solution, cdist(x, y, metric), a, b)


@pytest.mark.usefixtures("searched")
@pytest.mark.parametrize("kind", ["plain", "copies", "zeros", "outliers"])
@pytest.mark.parametrize("mass", [None, 0, 0.3, 0.999, "max"])
def test_the_value_is_that_of_highs(kind, mass):
    x, y, a, b = draw(kind, np.random.default_rng(1), 70, 50, 2)
    b, cost = b if mass is None else 1.3 * b, cdist(x, y, "sqeuclidean")
    solution = otxp.emd(otxp.PointCloud(x, y, stream=True), a, b, mass=mass)
    expected = otxp.emd(cost, a, b, mass=mass, method="lp").value
    assert solution.value == pytest.approx(expected, rel=1e-10)
    assert solution.error < 1e-13
    f, g = solution.f[:, None], solution.g
    assert (f + g - cost <= 1e-14 * (np.abs(f) + np.abs(g) + cost.mean())).all()


@pytest.mark.usefixtures("searched")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_copies_of_equal_weight_are_paired_one_to_one(dtype):
    x, y, *_ = draw("copies", np.random.default_rng(2), 700, 700, 2)
    cost = cdist(x, y, "sqeuclidean")
    partners = otxp.emd(otxp.PointCloud(x.astype(dtype), y.astype(dtype))).assignment()
    assert sorted(partners) == list(range(700))
    assert cost[range(700), partners].sum() == cost[linear_sum_assignment(cost)].sum()


@pytest.mark.usefixtures("searched")
def test_light_copies_keep_their_digits():
    x, y, a, b = draw("copies", np.random.default_rng(3), 300, 300, 2)
    a[::7] *= 1e-30
    plan = otxp.emd(otxp.PointCloud(x, y), a / a.sum(), b).plan
    np.testing.assert_allclose(plan.sum(1), a / a.sum(), rtol=1e-10)


@pytest.mark.usefixtures("searched")
def test_a_far_pair_does_not_blur_the_near_ones():
    rng = np.random.default_rng(4)
    x, y = rng.random((2, 200, 2))
    x[0], y[0] = (1e9, 0), (2e9, 0)
    cost = cdist(x[1:], y[1:], "sqeuclidean")
    partners = otxp.emd(otxp.PointCloud(x, y)).assignment()
    assert partners.tolist() == [0, *(1 + linear_sum_assignment(cost)[1])]


@pytest.mark.usefixtures("searched")
@pytest.mark.parametrize("p", [1, 1.5, 2, 7, 60])
def test_a_batch_of_distances(p):
    x, y = np.random.default_rng(5).normal(size=(2, 3, 150, 3))
    costs = [cdist(*pair) ** p for pair in zip(x, y, strict=True)]
    expected = [cost[linear_sum_assignment(cost)].mean() ** (1 / p) for cost in costs]
    np.testing.assert_allclose(otxp.wasserstein_distance(x, y, p=p), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("p", "dtype"), [(1, "f4"), (2, "f4"), (1, "f8"), (2, "f8"), (1.1, "f8"), (3, "f8"), (30, "f8")]
)
@pytest.mark.parametrize("kind", ["plain", "copies", "outliers", "apart", "line", "tiny"])
def test_a_search_misses_no_minimum_by_a_single_bit(kind, p, dtype):
    rng = np.random.default_rng(6)
    x, y = (z.astype(dtype) for z in draw(kind, rng, 200, 1500, 3)[:2])
    x, y = x[spatial_order(x)], y[spatial_order(y)]
    cost = ((x[:, None] - y) ** 2).sum(-1)
    cost = np.float64(cost ** (p / 2))
    sides = [Cloud(Boxes.around(z, p), np.zeros((0, len(z)))) for z in (x, y)]
    if p not in (1, 2):  # These powers round in their own way. With a lane each, all are listed.
        found = Lanes(np.empty((200, 1500), np.int64), *np.empty((2, 200, 1500)))
        search.search(*sides, np.zeros(1500), found)
        np.testing.assert_allclose(found.cost, cost, rtol=3e-13, atol=1e-307)
        cost = found.cost
    # The second makes a whole row tie but for rounding, which a bound must allow for.
    for g in rng.normal(size=1500), cost[17], np.where(y[:, 0] > 0, cost.min(0), -np.inf):
        found = Lanes(np.empty((200, 5), np.int64), *np.empty((2, 200, 5)))
        search.search(*sides, g, found)
        assert (found.value == (cost - g).reshape(200, -1, 5).min(1)).all()
        assert (found.cost - g[found.partner] == found.value).all()


@pytest.mark.usefixtures("searched")
def test_whole_costs_far_apart_are_exact():
    x, y = np.random.default_rng(8).integers(40, size=(2, 600, 2))
    cost = cdist(x, y, "sqeuclidean")  # A shift changes no plan.
    partners = otxp.emd(otxp.PointCloud(x, np.add(y, [10**7, 0]))).assignment()
    assert cost[range(600), partners].sum() == cost[linear_sum_assignment(cost)].sum()


@pytest.mark.usefixtures("searched")
@pytest.mark.parametrize("shape", [(19, 23), (7, 8, 6)])
def test_images_with_empty_cells(shape):
    rng = np.random.default_rng(9)
    axes = [np.linspace(0, 1, k) for k in shape]
    cells = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))
    a, b = rng.random((2, len(cells))) ** 3 * (cells[:, :2].T > 0.3)
    a, b = a / a.sum(), b / b.sum()
    solution = otxp.emd(otxp.Grid(*axes), a.reshape(shape), b.reshape(shape))
    flat = SimpleNamespace(plan=solution.plan, f=solution.f.ravel(), g=solution.g.ravel())
    assert_proved(flat, cdist(cells, cells, "sqeuclidean"), a, b)


@pytest.mark.usefixtures("searched")
def test_a_free_barycenter_searches_its_clouds():
    x, *clouds = np.random.default_rng(10).normal(size=(3, 200, 2))
    reached = [y[linear_sum_assignment(cdist(x, y, "sqeuclidean"))[1]] for y in clouds]
    np.testing.assert_allclose(otxp.free_barycenter(clouds, init=x, iters=1), np.mean(reached, 0))


def test_ties_of_rounding_take_few_sweeps(searched):
    x, y = np.random.default_rng(11).random((2, 2050, 1)) * np.eye(2)[:, None]
    assert otxp.emd(otxp.PointCloud(x, y)).value == pytest.approx(np.sum(x**2 + y**2) / 2050)
    assert len(searched) < 60


@pytest.mark.usefixtures("searched")
@pytest.mark.parametrize("kind", ["plain", "zeros", "even copies", "outliers"])
def test_the_parts_leave_a_tree_that_holds_all_the_mass(kind, monkeypatch):
    """Each node's flows add up to its weight, and no arc that points down the tree is empty."""

    def checked(costs, plan, memory, batch):
        dissection.pivot_by_parts(costs, plan, memory, batch)
        state, (n, m) = views(memory), costs.shape
        parent, flow, supply = (
            x[: n + m] for x in (state.tree.parent, state.tree.flow, state.supply)
        )
        carried = np.append(flow, 0)
        np.add.at(carried, parent, flow)
        assert (carried[:-1] == supply).all()
        assert (flow >= 0).all()
        assert (flow[n:] > 0)[supply[n:] > 0].all()
        placed.append(1 - flow[:n][parent[:n] == n + m].sum() / supply[:n].sum())

    placed = []
    monkeypatch.setattr(clouds, "pivot_by_parts", checked)
    x, y, a, b = draw(kind, np.random.default_rng(12), 1500, 1200, 2)
    otxp.emd(otxp.PointCloud(x, y), a, b)
    assert placed[-1] > 0.5


def test_large_images_with_stale_potentials():
    """Only trees of this size put off their shifts. Products have the sum of their lines' costs."""
    axis, (a0, a1, b0, b1) = np.linspace(0, 1, 128), np.random.default_rng(13).random((4, 128))
    a, b = np.outer(a0, a1), np.outer(b0, b1)
    lines = [otxp.wasserstein_distance(axis, axis, a=u, b=v, p=2) for u, v in [(a0, b0), (a1, b1)]]
    solution = otxp.emd(otxp.Grid(axis, axis), a / a.sum(), b / b.sum())
    assert solution.value == pytest.approx(np.sum(np.square(lines)), rel=1e-11)
    assert solution.error < 1e-14


def test_a_large_cloud_is_neither_stored_nor_read_by_rows(monkeypatch):
    rng, read, whole = np.random.default_rng(7), [], Streamed.as_matrix
    x, y, a, b = draw("plain", rng, 3000, 3000, 2)
    monkeypatch.setattr(Streamed, "as_matrix", lambda self: read.append(self.pairs) or whole(self))
    solution = otxp.emd(otxp.PointCloud(x, y), a, b)
    assert sum(read) < 3000 * 3000 / 10
    lower = a @ (cdist(x, y, "sqeuclidean") - solution.g).min(1) + b @ solution.g
    assert solution.value == pytest.approx(lower, rel=1e-12)
    assert solution.error < 1e-14
