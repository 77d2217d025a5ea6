"""`pairwise_gromov_wasserstein` and `gromov_barycenter` against POT, closed forms and loops."""

import itertools

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from soak.references.gromov import energy

import otxp
from otxp import gromov_barycenter, gromov_wasserstein, pairwise_gromov_wasserstein


def shapes(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [cdist(x, x) for x in (rng.exponential(size=(n, 2)) * (1, 0.5) for n in sizes)]


def graphs(k):
    """The adjacency matrices of trees of 6 to 12 nodes with one more edge."""
    rng, found = np.random.default_rng(0), []
    for n in rng.integers(6, 13, k):
        edges = np.zeros((n, n))
        edges[np.arange(1, n), rng.integers(np.arange(1, n))] = edges[-1, 1] = 1
        found.append(np.maximum(edges, edges.T))
    return found


def stacked(spaces, junk=np.nan):
    n = max(map(len, spaces))
    costs = [np.pad(x, (n - len(x), 0), constant_values=junk) for x in spaces]
    return np.stack(costs), np.stack([np.pad(np.ones(len(x)), (n - len(x), 0)) for x in spaces])


def shuffled(costs, seed):
    order = np.random.default_rng(seed).permutation(len(costs))
    return costs[np.ix_(order, order)]


@pytest.fixture(scope="module")
def pot():
    return pytest.importorskip("ot").gromov


def test_pairs_of_scaled_copies_on_every_library(xp):
    (costs,), scales = shapes(6), np.array([1.0, 2.0, 0.5])
    spaces = [shuffled(scale * costs, k) for k, scale in enumerate(scales)]
    expected = (scales[:, None] - scales) ** 2 * np.mean(costs**2)
    xp.close(pairwise_gromov_wasserstein([xp(x) for x in spaces]), expected)
    padded, a = stacked([*spaces, np.zeros((7, 7))])
    xp.close(
        pairwise_gromov_wasserstein(xp(padded[:3]), [xp(spaces[1])], a=xp(a[:3])), expected[:, [1]]
    )


@pytest.mark.parametrize("kind", ["paths", "edges", "components", "entropic"])
def test_each_pair_has_the_value_that_it_has_alone(kind, capsys):
    spaces, eps = graphs(4 if kind == "entropic" else 7), 0.5 * (kind == "entropic")
    spaces = spaces if kind == "edges" else [shortest_path(x) for x in spaces]
    if kind == "components":
        spaces[0][0, 1:] = spaces[0][1:, 0] = 1e3
    found = pairwise_gromov_wasserstein(spaces, eps=eps, progress=True)
    assert "100%" in capsys.readouterr().err
    for i, j in itertools.combinations_with_replacement(range(len(spaces)), 2):
        alone = gromov_wasserstein(spaces[j], spaces[i], eps=eps).value
        assert found[i, j] == found[j, i] == pytest.approx(alone, 1e-6, 1e-12)


def test_pairs_end_lower_than_pots(pot):
    spaces = [shortest_path(x) for x in graphs(12)]
    theirs = [pot.gromov_wasserstein2(*pair) for pair in itertools.combinations(spaces, 2)]
    assert pairwise_gromov_wasserstein(spaces)[np.triu_indices(12, 1)].mean() < np.mean(theirs)


def test_a_single_space_and_single_points():
    assert pairwise_gromov_wasserstein(shapes(4)).tolist() == [[0]]
    assert pairwise_gromov_wasserstein([[[1]], [[3]]]).tolist() == [[0, 4], [4, 0]]
    assert gromov_barycenter([[[0, 2], [2, 0]]], size=1).tolist() == [[1]]
    assert not gromov_barycenter(np.zeros((2, 3, 3)), size=2).any()


def assert_gradients(ad, fn, arrays, transform=lambda fn: fn):
    rng = np.random.default_rng(1)
    for k, found in enumerate(ad.grad(transform(fn), *arrays)):
        step = 1e-5 * rng.normal(size=arrays[k].shape)
        up, down = (fn(*arrays[:k], arrays[k] + s * step, *arrays[k + 1 :]) for s in (1, -1))
        assert np.sum(ad.numpy(found) * step) == pytest.approx((up - down) / 2, 1e-3, 1e-10)


def of_pairs(x, y, z, a, eps=0):
    return (pairwise_gromov_wasserstein([x, y, z], a=[a, None, None], eps=eps, tol=1e-9) ** 2).sum()


def of_barycenter(x, y, z, weights):
    return (gromov_barycenter([x, y, z], size=4, weights=weights[:3]) ** 3).sum()


ARRAYS = [*shapes(5, 4, 6), np.random.default_rng(0).uniform(1, 2, 5)]


@pytest.mark.parametrize("fn", [of_pairs, lambda *x: of_pairs(*x, eps=0.5), of_barycenter])
def test_gradients_in_torch(on_torch, fn):
    assert_gradients(on_torch, fn, ARRAYS)


@pytest.mark.parametrize("fn", [pytest.param(of_pairs, marks=pytest.mark.slow), of_barycenter])
def test_gradients_under_jit(on_jax, fn):
    import jax

    assert_gradients(on_jax, fn, ARRAYS, jax.jit)


def test_vmap_and_bad_values_under_jit(on_jax):
    import jax

    good = np.stack(shapes(4, 4, 4))
    both = on_jax([good, good + np.array([0, np.nan, 0])[:, None, None]])
    pairs = jax.jit(jax.vmap(lambda x: pairwise_gromov_wasserstein(x, warn=False)))(both)
    np.testing.assert_allclose(pairs[0], pairwise_gromov_wasserstein(good))
    np.testing.assert_array_equal(np.isnan(pairs[1]), [[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    means = jax.jit(jax.vmap(lambda x: gromov_barycenter(x, size=3, warn=False)))(both)
    np.testing.assert_allclose(means[0], gromov_barycenter(good, size=3))
    assert np.isnan(means[1]).all()


def test_derivatives_that_a_barycenter_lacks(on_torch):
    x, y, _, a = ARRAYS
    with pytest.raises(NotImplementedError, match="entropic"):
        on_torch.grad(lambda x: gromov_barycenter([x, y], size=3, eps=0.5).sum(), x)
    with pytest.raises(NotImplementedError, match="with respect to the weights a"):
        on_torch.grad(lambda a: gromov_barycenter([x, y], size=3, a=[a, None]).sum(), a)
    with pytest.raises(ValueError, match="not a vertex"):  # The energy to -y is convex.
        on_torch.grad(lambda x: gromov_barycenter([x, -y], size=5, weights=[9, 1]).sum(), x)


def test_the_barycenter_of_scaled_copies_on_every_library(xp):
    """In a batch of weights, with padding, and with a space that is only padding."""
    (costs,) = shapes(6)
    spaces, a = stacked([costs, shuffled(3 * costs, 1), np.full((7, 7), np.inf)])
    found = gromov_barycenter(xp(spaces), size=6, a=xp(a), weights=xp([[1, 1, 0], [3, 1, 0]]))
    xp.close(found, [2 * costs, 1.5 * costs])


@pytest.mark.parametrize("eps", [0, 0.5])
def test_pot_does_not_move_the_barycenter(pot, eps):
    spaces, weights = shapes(7, 9, 8), [0.5, 0.3, 0.2]
    found = gromov_barycenter(spaces, size=6, weights=weights, eps=eps)
    if eps:
        plans = [pot.entropic_gromov_wasserstein(found, x, epsilon=eps) for x in spaces]
    else:
        plans = [gromov_wasserstein(found, x, eps=0).plan for x in spaces]
    following = pot.update_barycenter_structure(
        plans, spaces, weights, np.full(6, 1 / 6), target=False
    )
    np.testing.assert_allclose(following, found, atol=1e-5)
    again = gromov_barycenter(spaces, size=6, weights=weights, eps=eps, init=found[::-1, ::-1])
    np.testing.assert_allclose(again, found[::-1, ::-1], atol=1e-4)


def test_a_large_eps_leaves_only_the_mean_cost():
    """Each plan is then the product of the weights. The start is far off, too."""
    spaces = shapes(3, 4)
    found = gromov_barycenter(spaces, size=5, eps=100, init=1e3 * shapes(5)[0], max_iter=50)
    np.testing.assert_allclose(found, np.mean([x.mean() for x in spaces]), 1e-5)


def test_the_barycenter_ends_lower_than_pots(pot):
    spaces = [shortest_path(x) for x in graphs(10)]

    def objective(costs):
        return sum(energy(costs, x, gromov_wasserstein(costs, x, eps=0).plan) for x in spaces)

    theirs = pot.gromov_barycenters(9, spaces, warmstartT=True, random_state=0)
    assert objective(gromov_barycenter(spaces, size=9)) < objective(theirs)


@pytest.mark.parametrize("eps", [0, 0.1])
def test_too_few_steps_warn(eps):
    spaces = graphs(5)
    with pytest.warns(otxp.ConvergenceWarning, match=r"problems, first for the pair \[\d, \d\]"):
        pairwise_gromov_wasserstein(spaces, eps=eps, max_iter=1)
    with pytest.warns(otxp.ConvergenceWarning, match="barycenter stopped.*max_iter"):
        gromov_barycenter(spaces, size=5, eps=eps, max_iter=1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"spaces": []}, ValueError, "is empty"),
        ({"spaces": np.eye(3)}, ValueError, "a list of matrices"),
        ({"spaces": [np.eye(3), np.ones((3, 2))]}, ValueError, r"spaces\[1\] has shape \(3, 2\)"),
        ({"spaces": [otxp.PointCloud([0, 1], [2, 3])]}, ValueError, "two sets of points"),
        ({"spaces": [otxp.Grid([0, 1])]}, TypeError, "is sparse or a grid"),
        ({"spaces": [np.eye(2), [[0, np.inf], [1, 0]]]}, ValueError, r"spaces\[1, 0\] has a cost"),
        ({"a": [None]}, ValueError, "a has 1 entries"),
        ({"a": [None, [1, 1, 1]]}, ValueError, r"a\[1\] has shape \(3,\)"),
        ({"a": [None, [1, -1]]}, ValueError, r"a\[1, 1\] is -1"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": None}, TypeError, "plain number"),
    ],
)
def test_bad_input(changes, error, message):
    given = {"spaces": [np.eye(3), np.eye(2)]} | changes
    with pytest.raises(error, match=message):
        pairwise_gromov_wasserstein(**given)
    with pytest.raises(error, match=message):
        gromov_barycenter(**given, size=2)


def test_bad_input_of_only_one_function():
    spaces = [np.eye(3), np.eye(2)]
    with pytest.raises(TypeError, match="weights of others"):
        pairwise_gromov_wasserstein(spaces, b=[None, None])
    for changes, message in (
        ({"size": 0}, "size is 0"),
        ({"init": np.eye(3)}, "init has shape"),
        ({"init": np.full((2, 2), np.nan)}, r"init\[0\] has a cost of nan"),
        ({"weights": [1, 1, 1]}, "there are 2 spaces"),
    ):
        with pytest.raises(ValueError, match=message):
            gromov_barycenter(spaces, **{"size": 2} | changes)


@pytest.mark.parametrize("n", [100, 130])
def test_spaces_whose_products_are_cut_or_left_to_blas(n):
    (costs,) = shapes(n)
    found = pairwise_gromov_wasserstein([costs, costs[:5, :5]], [shuffled(3 * costs, 1)])
    assert found[0, 0] == pytest.approx(4 * np.mean(costs**2))


def test_clouds_in_a_list_stand_for_their_matrices(on_torch):
    """Between two points at the distance d and two at 2, the energy is (d^2 - 2)^2 / 2."""

    def value(x):
        return pairwise_gromov_wasserstein([otxp.PointCloud(x), [[0, 2], [2, 0]]])[0, 1]

    assert value([0, 3]) == pytest.approx(24.5)
    (slopes,) = on_torch.grad(value, np.array([0.0, 3.0]))
    np.testing.assert_allclose(on_torch.numpy(slopes), [-42, 42], 1e-5)
    clouds = [otxp.PointCloud([0, 1]), otxp.PointCloud([[0, 0], [3, 4]], metric="euclidean")]
    np.testing.assert_allclose(gromov_barycenter(clouds, size=2), [[0, 3], [3, 0]])
