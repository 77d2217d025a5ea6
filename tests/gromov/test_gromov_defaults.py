"""`gromov_wasserstein` with default settings on sentinels, symmetric spaces and outliers."""

import itertools
import pickle
import re

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from soak.references.gromov import by_cx, energy, gradient

import otxp
from otxp import PointCloud, gromov_wasserstein

LINE = np.abs(np.arange(3.0)[:, None] - np.arange(3))
DTYPES = np.float32, np.float64


def joined(blocks, sentinel):
    return np.where(block_diag(*map(np.ones_like, blocks)), block_diag(*blocks), sentinel)


def shuffled(costs, seed=0):
    """And for each of its points, the one that it was."""
    order = np.random.default_rng(seed).permutation(len(costs))
    return costs[np.ix_(order, order)], order


def components(sizes, sentinel, noise=0.0):
    rng = np.random.default_rng(0)
    clouds = [rng.normal(size=(n, 2)) for n in sizes]
    clouds = [x + noise * rng.normal(size=x.shape) for x in clouds]
    return joined([cdist(x, x) for x in clouds], sentinel)


def own_energy(cx, cy, solution):
    return energy(np.float64(cx), np.float64(cy), np.float64(solution.plan))


def test_two_blocks_with_a_sentinel_between_them(xp):
    """The blocks are best matched in order: 12 / 36 * ((3 - 1)^2 + (5 - 2)^2)."""
    cx, cy = joined([LINE, 2 * LINE], 1e9), joined([3 * LINE, 5 * LINE], 1e9)
    solution = gromov_wasserstein(xp(cx), xp(cy), eps=0)
    xp.close(solution.value, 13 / 3)
    xp.close(pickle.loads(pickle.dumps(solution)).value_quadratic, 13 / 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("eps", [0, None, 0.01])
@pytest.mark.parametrize("sentinel", [1e2, 1e6, 1e9, -1e9])
@pytest.mark.parametrize("sizes", [(15, 15), (10, 10, 10), (20, 9, 1)])
def test_components_are_matched_whatever_the_sentinel(sizes, sentinel, eps, dtype):
    cx, (cy, order) = components(sizes, sentinel), shuffled(components(sizes, sentinel, 0.01))
    cx, cy = dtype(cx), dtype(cy)
    solution = gromov_wasserstein(cx, cy, eps=eps)
    assert np.mean(solution.plan.argmax(0) == order) >= (1 if eps == 0 else 0.9)
    assert solution.value_quadratic == pytest.approx(own_energy(cx, cy, solution), 1e-4)


@pytest.mark.parametrize("options", [{"eps": 0}, {"eps": 0.05}, {"eps": 0.05, "rho": 1.0}])
def test_a_fused_plan_with_sentinels_is_stationary(options):
    cx, cy = components((6, 4), 1e9), shuffled(components((6, 4), 1e9, 0.1))[0]
    cost = np.random.default_rng(0).random((10, 10))
    solution = gromov_wasserstein(cx, cy, cost=cost, **options)
    plan, step = solution.plan, np.minimum(gradient(cx, cy, solution.plan) + cost, 1e3) / 2
    assert solution.value_quadratic == pytest.approx(energy(cx, cy, plan))
    if options["eps"]:
        np.testing.assert_allclose(plan, otxp.sinkhorn(step, **options).plan, atol=1e-5)
    else:
        assert np.sum(step * plan) == pytest.approx(otxp.emd(step, method="lp").value)
        assert solution.value == pytest.approx((energy(cx, cy, plan) + np.sum(cost * plan)) / 2)


def test_the_cap_on_sentinels_stays_above_the_blur_of_a_large_eps():
    """Within the two components, of masses 4 / 7 and 3 / 7, the plan is then about uniform."""
    found = gromov_wasserstein(components((4, 3), 1e9), components((4, 3), 1e9, 0.1), eps=1e6)
    expected = block_diag(np.full((4, 4), 1 / 28), np.full((3, 3), 1 / 21))
    np.testing.assert_allclose(found.plan, expected, atol=1e-5)


@pytest.mark.parametrize("eps", [0, None])
def test_sentinels_in_a_padded_batch(eps):
    pairs = [(components(sizes, far), components(sizes, far, 0.05)) for sizes, far in
             (((4, 5), 1e9), ((9,), 0), ((7, 1, 1), 1e6))]  # fmt: skip
    cx, cy = np.pad(np.swapaxes(pairs, 0, 1), [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=7e9)
    a = np.append(np.full(9, 1 / 9), 0)
    together = gromov_wasserstein(cx, cy[:, :9, :9], a, eps=eps).value
    np.testing.assert_allclose(
        together, [gromov_wasserstein(*p, eps=eps).value for p in pairs], 1e-5
    )


@pytest.mark.parametrize("eps", [0, 0.1])
def test_the_gradient_beside_sentinels(on_torch, eps):
    cx, cy = components((4, 3), 1e15), components((4, 3), 1e15, 0.1)
    (found,) = on_torch.grad(lambda cx: gromov_wasserstein(cx, cy, eps=eps).value, cx)
    plan = gromov_wasserstein(cx, cy, eps=eps).plan
    np.testing.assert_allclose(on_torch.numpy(found), by_cx(cx, cy, plan), atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sentinel_for_missing_edges(dtype):
    rng = np.random.default_rng(0)
    lengths, edges = components((20,), 0), rng.random((20, 20)) < 0.2
    cx, cy = (dtype(np.where(edges | edges.T, k * lengths, 1e9)) for k in (1, 1.01))
    (other, order), expected = shuffled(cy), energy(np.float64(cx), np.float64(cy), np.eye(20) / 20)
    solution = gromov_wasserstein(cx, other, eps=0)
    np.testing.assert_array_equal(solution.T.assignment(), order)
    assert solution.value == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("eps", [0, None])
def test_sentinels_that_no_plan_can_pair(eps):
    cx, cy = components((4, 6), 1e3), components((5, 5), 1e3)
    solution = gromov_wasserstein(cx, cy, eps=eps)
    assert solution.value_quadratic == pytest.approx(energy(cx, cy, solution.plan))
    cx, cy = components((4, 6), 1e9), components((5, 5), 1e9)
    with pytest.warns(otxp.ConvergenceWarning, match="those that stand for .no path."):
        solution = gromov_wasserstein(cx, cy, eps=eps)
    assert not solution.converged
    assert solution.value_quadratic == pytest.approx(energy(cx, cy, solution.plan))


@pytest.mark.parametrize("eps", [0, None])
def test_a_space_with_nothing_but_sentinels(eps):
    """Each block goes to one point, so all of its 2 (1 + 1 + 4) squared costs count."""
    cx, cy = joined([LINE, 2 * LINE], 1e9), 1e9 * (1 - np.eye(2))
    assert gromov_wasserstein(cx, cy, eps=eps).value_quadratic == pytest.approx(12 * 5 / 36)


@pytest.mark.parametrize("eps", [0, None])
@pytest.mark.parametrize("second", [2e7, 1e10])
def test_sentinels_of_two_sizes_warn(second, eps):
    cx, cy = (components((5, 7, 9), 1e7, noise) for noise in (0, 0.01))
    for costs in cx, cy:
        costs[:5, 12:] = costs[12:, :5] = second
    with pytest.warns(otxp.ConvergenceWarning, match="those that stand for .no path."):
        solution = gromov_wasserstein(cx, cy, eps=eps)
    assert np.mean(solution.plan.argmax(0) == np.arange(21)) > 0.9


def cycle(n, step=1):
    return np.roll(np.eye(n), step, 0) + np.roll(np.eye(n), -step, 0)


def product(x, y):
    return np.kron(x, np.eye(len(y))) + np.kron(np.eye(len(x)), y)


def cube(d):
    return 1.0 * (np.bitwise_count(np.arange(2**d) ^ np.arange(2**d)[:, None]) == 1)


PATH = np.eye(4, k=1) + np.eye(4, k=-1)
FRUCHT = np.eye(12)[(np.arange(12) + np.array([-5, -2, -4, 2, 5, -2, 2, 5, -2, -5, 4, 2])) % 12]
GRAPHS = {
    "3-cube": cube(3),
    "5-cube": cube(5),
    "cycle": cycle(30),
    "directed cycle": np.roll(np.eye(9), 1, 0),
    "grid": product(PATH, PATH),
    "torus": product(cycle(5), cycle(5)),
    "Petersen": np.block([[cycle(5), np.eye(5)], [np.eye(5), cycle(5, 2)]]),
    "Frucht": cycle(12) + FRUCHT,  # Regular, and without any symmetry.
    "cycles": block_diag(cycle(3), cycle(6), cycle(3)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_symmetric_graph_and_its_copies(name):
    for cx in GRAPHS[name], np.minimum(shortest_path(GRAPHS[name]), 1e9):
        for cy in cx, *(shuffled(cx, seed)[0] for seed in range(3)):
            order = gromov_wasserstein(cx, cy, eps=0).assignment()
            np.testing.assert_array_equal(cy[np.ix_(order, order)], cx)


def noisy(costs, size, seed=0):
    return costs + size * np.random.default_rng(seed).normal(size=costs.shape)


NEAR_COPIES = {
    "barely scaled": lambda x, y: (x, 1.000001 * y),
    "doubled": lambda x, y: (x, 2 * y),
    "offset": lambda x, y: (x + 3, y / 50 - 1),
    "rounded": lambda x, y: (0.1 * x, np.float32(0.1 * y)),
    "noise": lambda x, y: (x, noisy(y, 1e-6)),
    "noise in both": lambda x, y: (noisy(x, 1e-3, 1), noisy(3 * y, 1e-2)),
}


@pytest.mark.parametrize("change", NEAR_COPIES)
@pytest.mark.parametrize("graph", [cube(3), cycle(12), GRAPHS["Frucht"]])
def test_a_symmetric_graph_and_a_copy_that_is_not_exact(graph, change):
    other = shuffled(graph)[0]
    plan = gromov_wasserstein(*NEAR_COPIES[change](graph, other), eps=0).plan
    assert energy(graph, other, np.float64(plan)) < 1e-4


@pytest.mark.parametrize("size", [1e-6, 1e-3])
@pytest.mark.parametrize("seed", range(4))
def test_the_edges_of_a_noisy_graph_that_look_like_sentinels(size, seed):
    other = shuffled(cycle(12))[0]
    for cx in cycle(12), noisy(cycle(12), size, 9):
        assert gromov_wasserstein(cx, noisy(other, size, seed), eps=0).value < 4 * size**2


def test_an_isometry_is_found_although_a_cap_would_hide_the_edges_in_the_noise():
    rng = np.random.default_rng(0)
    order, noise = rng.permutation(12), 1e-2 * rng.normal(size=(2, 12, 12))[1]
    found = gromov_wasserstein(cycle(12), cycle(12)[order][:, order] + noise, eps=0)
    assert found.value < 2 * np.mean(noise**2)


@pytest.mark.parametrize("kind", ["zero", "separable", "tiny", "labels", "clouds of labels"])
@pytest.mark.parametrize("graph", [cube(3), cube(5), cycle(12)])
def test_a_symmetric_graph_with_a_cost_that_ties(graph, kind):
    (other, order), n = shuffled(graph), len(graph)
    rng, labels = np.random.default_rng(0), np.arange(n) % 2.0
    cost = {
        "zero": np.zeros((n, n)),
        "separable": rng.random((n, 1)) + rng.random(n),
        "tiny": 1e-6 * rng.random((n, n)),
        "labels": 1.0 * (labels[:, None] != labels[order]),
        "clouds of labels": PointCloud(labels, labels[order]),
    }[kind]
    solution = gromov_wasserstein(graph, other, cost=cost, eps=0)
    assert solution.value_quadratic < 1e-12
    assert "labels" not in kind or solution.value_linear < 1e-12


def test_an_isometry_gives_way_to_a_cost_that_outweighs_it():
    other, cost = shuffled(cube(3))[0], 100 * (1 - np.eye(8))
    solution = gromov_wasserstein(cube(3), other, cost=cost, eps=0)
    np.testing.assert_array_equal(solution.assignment(), np.arange(8))


@pytest.mark.parametrize("name", GRAPHS)
def test_entropic_steps_leave_the_symmetric_plan(name):
    """The energy of that plan is twice the variance."""
    cx = GRAPHS[name]
    assert gromov_wasserstein(cx, shuffled(cx)[0]).value_quadratic < cx.var()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stream", [False, True])
def test_the_corners_of_a_turned_cube(stream, dtype):
    x, rng = np.array(list(itertools.product([0.0, 1.0], repeat=4))), np.random.default_rng(0)
    y = rng.permutation(x) @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    clouds = (PointCloud(dtype(p), stream=stream) for p in (x, y))
    assert gromov_wasserstein(*clouds, eps=0).value < 1e-10


def test_regular_graphs_that_are_not_isomorphic():
    """A hexagon holds four of the six edges of two triangles, so 8 of 36 entries differ."""
    triangles = block_diag(cycle(3), cycle(3))
    solution = gromov_wasserstein(cycle(6), triangles, eps=0)
    assert solution.value == pytest.approx(energy(cycle(6), triangles, solution.plan))
    assert 0.1 < solution.value <= 8 / 36 + 1e-9


def test_a_default_eps_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="about the product of the weights.*eps=0"):
        gromov_wasserstein(cycle(200), cycle(200))
    assert gromov_wasserstein(cycle(200), shuffled(cycle(200))[0], eps=0).value == 0


def stretched_cloud():
    rng = np.random.default_rng(0)
    return rng.normal(size=(100, 3)) * (3, 2, 1), rng.permutation(100)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("far", [60, 1000])
@pytest.mark.parametrize("form", ["matrices", "clouds"])
def test_an_outlier_does_not_move_the_default_eps(form, far, dtype):
    x, order = stretched_cloud()
    x[0] = far, 0, 0
    spaces = [dtype(cdist(p, p, "sqeuclidean")) for p in (x, x[order])]
    clouds = PointCloud(dtype(x)), PointCloud(dtype(x[order]))
    solution = gromov_wasserstein(*(clouds if form == "clouds" else spaces))
    assert solution.eps == pytest.approx(0.05 * spaces[0][1:, 1:].var(), 1e-4)
    assert np.mean(solution.plan.argmax(0) == order) >= 0.98
    plan, (cx, cy) = np.float64(solution.plan), map(np.float64, spaces)
    if form == "matrices" and far == 60:  # Further out, the weights' rounding would move the step.
        step = -4 * cx @ plan @ cy
        following = otxp.sinkhorn(step, eps=float(solution.eps), tol=1e-8).plan
        assert np.abs(following - plan).sum() < 1e-3


def test_relative_std_still_counts_an_outlier():
    x = stretched_cloud()[0]
    x[0] = 60, 0, 0
    found = gromov_wasserstein(PointCloud(x), PointCloud(x), relative="std")
    assert found.eps == pytest.approx(0.05 * cdist(x, x, "sqeuclidean").var())


def test_scattered_sentinels_do_not_move_the_default_eps():
    lengths, huge = components((30,), 0), np.random.default_rng(0).random((30, 30)) < 0.02
    cx = np.where(huge | huge.T, 1e9, lengths)
    found = gromov_wasserstein(cx, shuffled(cx)[0])
    assert found.eps == pytest.approx(0.05 * cx[cx < 1e9].var())
    assert np.mean(found.plan.argmax(0) == shuffled(cx)[1]) > 0.9


def test_a_sentinel_in_the_cost_does_not_move_the_default_eps():
    cx, cost = components((30,), 0), np.random.default_rng(0).random((30, 30))
    found = gromov_wasserstein(cx, cx, cost=np.where(cost < 0.05, 1e9, cost))
    assert found.eps == pytest.approx(0.05 * (cx.var() + cost.std()) / 2, rel=0.2)


def test_the_default_eps_of_ordinary_spaces_follows_their_deviation():
    rng = np.random.default_rng(0)
    x, wide, edges = rng.random((40, 2)), rng.normal(size=(40, 300)), rng.random((40, 40)) < 0.1
    clusters, tail = x + 10 * (np.arange(40) < 8)[:, None], rng.exponential(size=(40, 2))
    for cx in (
        *(cdist(p, p) for p in (clusters, wide, tail)),
        np.exp(-100 * cdist(x, x) ** 2),
        *(edges + noise * rng.random((40, 40)) for noise in (0, 1e-16, 1e-3)),
    ):
        found = gromov_wasserstein(cx, cx, max_iter=1, warn=False)
        assert 0.5 < found.eps / (0.05 * cx.var()) < 2


@pytest.mark.parametrize("eps", [0, None])
def test_an_outlier_that_rounds_away_the_other_costs_warns(eps):
    x, y = np.random.default_rng(0).normal(size=(2, 20, 2))
    x[0] = y[0] = 1e6, 0
    with pytest.warns(otxp.ConvergenceWarning, match="those of an outlier"):
        assert not gromov_wasserstein(PointCloud(x), PointCloud(y), eps=eps).converged


def test_a_solve_that_lacks_the_digits_gives_up_early():
    x, y = np.random.default_rng(0).normal(size=(2, 100, 2))
    x[0] = y[1] = 1e7, 0
    found = gromov_wasserstein(PointCloud(x), PointCloud(y), max_iter=20, warn=False)
    assert not found.converged
    assert found.n_iter < 10


def test_an_isometry_proves_itself_beside_a_far_outlier():
    x, order = stretched_cloud()
    x[0] = 1e6, 0, 0
    solution = gromov_wasserstein(*(cdist(p, p, "sqeuclidean") for p in (x[order], x)), eps=0)
    np.testing.assert_array_equal(solution.assignment(), order)
    assert solution.value == 0


@pytest.mark.parametrize(
    ("scale", "options", "message"),
    [
        (0.1, {}, None),
        (10, {"relative": "std"}, None),
        (10, {"warn": False}, None),
        (0.5, {}, None),
        (1, {}, "default eps .* takes away about [34].% of the mass.*relative="),
        (1, {"eps": 0.83}, None),
        (0.1, {"cost": np.full((40, 50), 3.0)}, None),  # It is the cost that takes the mass.
        (10, {}, "default eps is .* times rho.*relative="),
        (10, {"eps": 500}, "almost no mass moves.*relative="),
        (0.1, {"eps": 0.1, "cost": np.full((40, 50), 100.0)}, "almost no mass moves"),
    ],
)
def test_a_rho_in_the_wrong_unit_warns_once(scale, options, message, recwarn):
    rng = np.random.default_rng(0)
    clouds = (PointCloud(scale * rng.normal(size=shape)) for shape in ((40, 2), (50, 3)))
    gromov_wasserstein(*clouds, rho=1, **options)
    assert len(recwarn) == bool(message)
    assert all(re.search(message, str(w.message)) for w in recwarn)
