"""Points and costs with a large offset: a cast to float32 keeps their differences, or says so."""

import numpy as np
import pytest
from devices import fetch
from reference import P_STAR, S
from scipy.stats import rankdata

import otxp

T = 1_700_000_000  # A timestamp, which float32 rounds to a multiple of 128.
HALVES = [0.5, 0.5]


def integers(xp, data):
    """int32, which every library has."""
    return xp(data, np.int32)


@pytest.fixture(params=["integers", "host integers", "host floats"])
def far(request, xp):
    """Makes values near T, in each form that a cast to float32 would round."""
    if request.param == "integers":
        return lambda offsets: integers(xp, T + np.array(offsets))
    if xp.library == "jax" and request.param == "host integers":
        pytest.skip("JAX gets the same arrays as from host floats, and compiles for seconds")
    return lambda offsets: np.array(offsets) + (T if request.param == "host integers" else T + 0.25)


def test_distances_between_integers(xp):
    x, y = integers(xp, [T, T + 10]), integers(xp, [T + 20, T + 30])
    assert float(otxp.wasserstein_distance(x, y)) == pytest.approx(20)
    assert float(otxp.sliced_wasserstein_distance(x, y, directions=2)) == pytest.approx(20)


def test_host_points_beside_weights(xp):
    distance = otxp.wasserstein_distance(np.array([1.7e9]), np.array([1.7e9 + 30]), a=xp([1.0]))
    assert float(distance) == pytest.approx(30)


def test_nanoseconds_in_int64(xp):
    x = 1_700_000_000_000_000_000 + np.array([4090, 4100])
    if xp.library == "jax" and xp.single:
        pytest.skip("Without x64, JAX has no int64")
    x, y = xp(x, np.int64), xp(x + 3, np.int64)
    assert float(otxp.wasserstein_distance(x, y)) == pytest.approx(3)


def test_padding_and_batches_do_not_decide_the_origin(xp, far):
    x, y = [[0, 10, -T], [-T, -T + 4, 5]], [[20, 30], [-T + 1, -T + 5]]
    x, y = (far(np.array(p)[..., None]) for p in (x, y))
    distances = otxp.wasserstein_distance(x, y, a=xp([1, 1, 0]))
    np.testing.assert_allclose(fetch(distances), [20, 1], rtol=1e-6)


def test_a_cloud_far_away(xp, far):
    cloud = otxp.PointCloud(far([[0, 0], [1, 0]]), far([[0, 3], [1, 3]]))
    solution = otxp.sinkhorn(cloud, xp(HALVES), eps=1)
    assert float(solution.value_linear) == pytest.approx(9 + 2 * P_STAR[0, 1], abs=1e-3)
    if xp.library != "jax":  # These share those checks, and would compile for seconds.
        assert float(otxp.emd(cloud, xp(HALVES)).value) == pytest.approx(9)
        divergence = otxp.sinkhorn_divergence(cloud, xp(HALVES), eps=1)
        assert float(divergence) == pytest.approx(9, abs=1e-3)


def test_a_grid_far_away(xp, far):
    solution = otxp.sinkhorn(otxp.Grid(far([0, 3])), xp([1, 0]), xp([0, 1]), eps=1, iters=1)
    assert float(solution.value_linear) == pytest.approx(9, rel=1e-4)


def test_sorting_far_away(xp, far):
    offsets = np.array([30, 0, 20, 10])
    x, weights = far(offsets), xp(np.ones(4))
    np.testing.assert_array_equal(
        fetch(otxp.soft_rank(x, weights=weights, eps=0)), rankdata(offsets)
    )
    np.testing.assert_allclose(fetch(otxp.soft_sort(x, weights=weights, eps=0)), T, rtol=1e-7)
    mask = otxp.soft_topk_mask(x, 2, weights=weights)
    np.testing.assert_allclose(fetch(mask), [1, 0, 1, 0], atol=1e-3)


def test_far_points_under_jit():
    jax = pytest.importorskip("jax")
    x, weights = np.array([T, T + 10]), jax.numpy.ones(2, "float32")
    for fn, argument in (
        (lambda x: otxp.wasserstein_distance(x, x + 20), x.astype(np.int32)),
        (lambda a: otxp.wasserstein_distance(x + 0.5, x + 20.5, a=a), weights),
    ):
        assert float(jax.jit(fn)(argument)) == pytest.approx(20)
    value = jax.jit(lambda cost: otxp.sinkhorn(cost, eps=1, iters=1).value)
    assert np.isnan(value(np.int32(T + S)))


def test_gradients_pass_the_origin(ad):
    def distance(x):
        return otxp.wasserstein_distance(x, np.array([1000.25, 1003.25]))

    ad.close(ad.grad(distance, [1001.0, 1002.0])[0], [0.5, -0.5])


def metric(x, y):
    return abs(x - y.mT)


@pytest.mark.parametrize("kind", ["cost", "padded cost", "user metric"])
def test_what_cannot_be_shifted_is_right_or_refused(xp, far, kind):
    cost, weights = {
        "cost": (far(S.astype(int)), HALVES),
        "padded cost": (far([[0, 1, -T], [1, 0, -T], [-T, -T, -T]]), [0.5, 0.5, 0]),
        "user metric": (otxp.PointCloud(far([0, 1]), far([0, 1]), metric=metric), HALVES),
    }[kind]
    like = otxp.sinkhorn(far([[-T]]), xp([1.0]), eps=1, iters=1).eps
    if "32" in str(like.dtype):
        with pytest.raises(ValueError, match=r"float32 cannot tell them apart.*float64"):
            otxp.emd(cost, xp(weights), weights)
    else:
        masses = otxp.emd(cost, xp(weights), weights).sparse_plan()
        np.testing.assert_array_equal(fetch(masses[1])[:2], [0, 1])


def test_a_cast_that_loses_nothing_of_note_passes():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    a = torch.ones(600) / 600
    for cost in np.full((600, 9), 0.1), rng.integers(10**9, size=(600, 9)), rng.random((600, 9)):
        assert otxp.sinkhorn(cost, a).converged
    x = rng.normal(size=(600, 3))
    assert otxp.sinkhorn(otxp.PointCloud(x, x[:9], metric="cosine"), a).converged
    assert otxp.wasserstein_distance(x[:, 0], x[:, 0] * 3 / 3, a=a) < 1e-5


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_points_beside_their_own_rounding_pass(xp, metric):
    x = [[0.1, 0.7]]
    solution = otxp.sinkhorn(otxp.PointCloud(xp(x), x, metric=metric), eps=1, iters=1)
    assert abs(float(solution.value_linear)) < 1e-6


def test_where_no_origin_helps_it_warns():
    torch = pytest.importorskip("torch")
    x = torch.tensor([0, T, T + 10])
    with pytest.warns(
        UserWarning, match="float32, in which different values of x and y become equal"
    ) as caught:
        otxp.wasserstein_distance(x, x + 20)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="different values of x"):
        otxp.soft_rank(x.double().numpy(), eps=torch.tensor(0.1))
    with pytest.warns(UserWarning, match="different values of cost"):
        otxp.emd(torch.tensor([[T, T + 1, 0], [T + 1, T, 0]]))


def test_values_that_merge_by_chance_or_by_float64s_own_rounding_get_no_warning():
    torch = pytest.importorskip("torch")
    steps, a = np.arange(100), torch.ones(100)
    assert np.mean(steps * 0.1 != steps / 10) > 0.3
    assert otxp.wasserstein_distance(steps * 0.1, steps / 10, a=a) < 1e-6
    one_close_pair = np.r_[1 + 1e-9, steps[1:]]
    assert otxp.wasserstein_distance(one_close_pair, steps + 0.5, a=a) == pytest.approx(0.5, 1e-4)
