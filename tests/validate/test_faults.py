"""Faults at the door, each on every library: casts, shared memory, masses, labels and messages."""

import sys
import types

import numpy as np
import pytest
from backends import assert_same_plan
from reference import P_STAR, S, entropic
from scipy.stats import rankdata

import otxp

T = 1_700_000_000
HALVES = [0.5, 0.5]


def integers(xp, data):
    """int32, which every library has."""
    return xp(data, np.int32)


def fetch(x):
    """For results of integers alone, which have the library's default float."""
    if hasattr(x, "to_device") and not isinstance(x, np.ndarray | np.generic):
        return np.asarray([float(v) for v in x]) if x.ndim else float(x)
    return np.asarray(x.tolist())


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
    if xp.library != "jax":  # These pass the same door, and would compile for seconds.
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
    with pytest.warns(UserWarning, match="x and y that differ are equal in float32") as caught:
        otxp.wasserstein_distance(x, x + 20)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="x that differ"):
        otxp.soft_rank(x.double().numpy(), eps=torch.tensor(0.1))
    with pytest.warns(UserWarning, match="cost that differ"):
        otxp.emd(torch.tensor([[T, T + 1, 0], [T + 1, T, 0]]))


def outputs(solution, v):
    names = "plan marginal_a marginal_b f g value value_linear value_entropy error n_iter eps"
    found = {name: getattr(solution, name) for name in [*names.split(), "converged"]}
    found |= {name: getattr(solution, name)(v) for name in ("apply", "apply_transpose", "project")}
    if not float(solution.eps[0]):
        found |= dict(enumerate(solution.sparse_plan())) | {"assignment": solution.assignment()}
    return found


def to_host(xp, x):
    return np.array(xp.numpy(x))


@pytest.mark.parametrize("kind", ["entropic", "rho", "iters", "exact", "streamed", "grid"])
def test_writing_to_an_output_or_an_input_changes_nothing_else(xp, kind):
    if xp.library == "jax":
        pytest.skip("JAX's arrays cannot be written to")

    def writable(data):
        return np.array(data, xp.dtype) if xp.library == "numpy" else xp(data)

    inputs = a, b, eps, rho, x = [writable(v) for v in ([HALVES], [HALVES], [1], [2], [0, 1])]
    cost = {"streamed": otxp.PointCloud(x, x, stream=True), "grid": otxp.Grid(x)}.get(kind, xp(S))
    options = {"rho": {"rho": rho}, "iters": {"iters": 1}}.get(kind, {})
    exact, v = kind == "exact", writable([[1, 2]])
    solution = otxp.emd(cost, a, b) if exact else otxp.sinkhorn(cost, a, b, eps=eps, **options)
    before = {name: to_host(xp, x) for name, x in outputs(solution, v).items()}
    given = [to_host(xp, x) for x in (*inputs, v)]

    stored = ("error", "converged", "n_iter", "eps")
    for name, output in outputs(solution, v).items():
        original = xp(before[name], before[name].dtype)
        output[...] = False if name == "converged" else 7
        for other in stored:
            if other != name:
                np.testing.assert_array_equal(xp.numpy(getattr(solution, other)), before[other])
        np.testing.assert_array_equal(xp.numpy(solution.plan), before["plan"], err_msg=str(name))
        np.testing.assert_array_equal(xp.numpy(solution.f), before["f"], err_msg=str(name))
        if name in stored:
            output[...] = original
    for x, was in zip((*inputs, v), given, strict=True):
        np.testing.assert_array_equal(xp.numpy(x), was)
    for x in inputs:
        x[...] = 7
    np.testing.assert_equal({k: xp.numpy(x) for k, x in outputs(solution, v).items()}, before)


@pytest.mark.parametrize("dtype", [np.int32, None], ids=["integers", "whole floats"])
def test_unequal_counts_are_refused(xp, dtype):
    a, b = np.full((2, 1000), 100)
    b[:10] += 1
    with pytest.raises(ValueError, match=r"a sums to 100000\.0 but b sums to 100010\.0"):
        otxp.sinkhorn(xp(np.ones((1000, 1000))), xp(a, dtype), xp(b, dtype))


def test_the_dtype_of_the_cost_does_not_excuse_unequal_masses(xp):
    a = np.full(1000, 1e-3)
    with pytest.raises(ValueError, match=r"a sums to 1\.0001 but b sums to 1\.0\b"):
        otxp.emd(xp(np.ones((1000, 1000))), a * 1.0001)


def test_weights_of_six_decimals_pass_in_float32():
    a = np.full(1000, 1e-3)
    a[:30] += 1e-6
    solution = otxp.sinkhorn(np.ones((1000, 5), np.float32), a)
    assert solution.marginal_b.sum() == pytest.approx(1.00003, abs=1e-5)


def test_weights_normalised_by_a_long_float32_sum_still_pass():
    a = np.full(20_000, 0.1, np.float32)
    a /= np.cumsum(a)[-1]
    assert abs(a.sum(dtype=float) - 1) > 1e-4
    assert otxp.sinkhorn(np.ones((20_000, 2), np.float32), a).converged


def test_labels_in_another_order(xp):
    pandas = pytest.importorskip("pandas")
    a, b = pandas.Series({"p": 0.9, "q": 0.1}), pandas.Series({"q": 0.1, "p": 0.9})
    with pytest.warns(UserWarning, match="labels are ignored.* a and b differ in order") as caught:
        xp.close(otxp.emd(xp(10 * S), a, b).value, 8.0)
    assert caught[0].filename == __file__
    xp.close(otxp.emd(xp(10 * S), a, b[a.index]).value, 0.0)


def test_labels_in_every_function():
    pandas = pytest.importorskip("pandas")
    w, v = pandas.Series({"p": 0.9, "q": 0.1}), pandas.Series({"q": 0.1, "p": 0.9})
    frame = pandas.DataFrame(S + 1, index=w.index, columns=w.index)
    for call in (
        lambda: otxp.sinkhorn(frame, v, w),
        lambda: otxp.sinkhorn(frame, w, v),
        lambda: otxp.sinkhorn_divergence(otxp.PointCloud(frame, frame), v),
        lambda: otxp.emd(otxp.PointCloud(frame, frame[["q", "p"]])),
        lambda: otxp.sinkhorn(otxp.Grid([0, 1]), w, v),
        lambda: otxp.wasserstein_distance(w, w, b=v),
        lambda: otxp.sliced_wasserstein_distance(frame, frame, a=v),
        lambda: otxp.soft_rank(w, weights=v),
        lambda: otxp.soft_sort(frame, weights=v, axis=0),
        lambda: otxp.barycenter(S, frame, weights=v, iters=1),
        lambda: otxp.barycenter(frame, frame[["q", "p"]], iters=1),
    ):
        with pytest.warns(UserWarning, match="differ in order"):
            call()
    # Here each vector agrees with its own axis, so nothing is amiss.
    assert otxp.emd(frame[["q", "p"]], w, v).value == pytest.approx(1)
    assert otxp.wasserstein_distance(w, v, a=w, b=v) == 0


@pytest.mark.parametrize("dtypes", ["Float64", "Int64", {0: "boolean", 1: "float64"}], ids=str)
def test_a_frame_of_nullable_numbers(xp, dtypes):
    frame = pytest.importorskip("pandas").DataFrame(S).astype(dtypes)
    plan = otxp.sinkhorn(frame, xp(HALVES), eps=1).plan
    assert float(plan[0, 0]) == pytest.approx(P_STAR[0, 0], abs=1e-4)


def test_a_missing_value_is_named():
    frame = pytest.importorskip("pandas").DataFrame([[0, 1], [None, 0]], dtype="Int64")
    with pytest.raises(ValueError, match=r"cost\[1, 0\] is nan"):
        otxp.sinkhorn(frame)


@pytest.mark.parametrize("library", ["torch", "jax", "numpy"])
def test_a_bfloat16_eps(library):
    if library == "torch":
        torch = pytest.importorskip("torch")
        eps = torch.tensor(1.0, dtype=torch.bfloat16)
    else:
        eps = pytest.importorskip("jax.numpy").asarray(1.0, "bfloat16")
        eps = np.asarray(eps) if library == "numpy" else eps
    plan = otxp.sinkhorn(otxp.Grid([0.0, 1.0]), eps=eps, iters=1).plan
    assert_same_plan(plan, P_STAR, 1e-6)
    plan = entropic(S, *np.full((2, 2), 0.5), 1.0)[0]
    ranks = otxp.soft_rank([0.0, 1.0], eps=eps, squash=None, iters=1)
    np.testing.assert_allclose(ranks, 2 * plan @ [1, 2], atol=1e-5)


def test_masked_arrays(xp):
    with pytest.raises(TypeError, match=r"cost is a masked array.*\+inf"):
        otxp.emd(np.ma.masked_equal(S, 1), xp(HALVES))
    with pytest.raises(TypeError, match=r"x is a masked array.*weight zero"):
        otxp.soft_rank(list(np.ma.masked_equal(S, 1)), weights=xp(HALVES))


def test_a_dask_array(monkeypatch):
    class Array:
        def __array_namespace__(self, api_version=None):
            return np

    monkeypatch.setitem(sys.modules, "dask.array", types.SimpleNamespace(Array=Array))
    monkeypatch.setitem(sys.modules, "array_api_compat.dask", types.SimpleNamespace(array=sys))
    with pytest.raises(TypeError, match=r"cost is a dask array.*compute"):
        otxp.sinkhorn(Array())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", ["strided", "jagged"])
def test_a_nested_tensor(layout):
    torch = pytest.importorskip("torch")
    x = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=getattr(torch, layout))
    with pytest.raises(TypeError, match=r"x is a nested tensor.*Pad it"):
        otxp.soft_rank(x)
    with pytest.raises(TypeError, match="y is a nested tensor"):
        otxp.sinkhorn(otxp.PointCloud([0], x))


def test_a_numpy_solution_and_another_library(xp):
    if xp.library == "numpy":
        pytest.skip("It is the same library")
    solution = otxp.sinkhorn(S)
    for method in solution.project, solution.apply, solution.apply_transpose:
        with pytest.raises(TypeError, match=r"the solution is in NumPy but [uv] is a .*Convert"):
            method(xp(HALVES))
    with pytest.raises(TypeError, match="cost is in NumPy but init's f is a"):
        otxp.sinkhorn(S, init=(xp(HALVES), xp(HALVES)))


def test_a_loop_over_eps_compiles_once(on_jax, caplog):
    import jax

    x = on_jax([0.3, 0.1, 0.2])
    otxp.soft_sort(x, eps=0.1)
    with jax.log_compiles():
        for eps in 0.03, 0.02, 0.01, 0.001:
            values = otxp.soft_sort(x, eps=eps)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    on_jax.close(values, [0.1, 0.2, 0.3])


@pytest.mark.parametrize("operator", [otxp.soft_rank, otxp.soft_sort])
def test_a_quadrature_that_cannot_fit_is_refused_at_once(xp, operator, monkeypatch):
    x = xp(np.arange(100_000))
    monkeypatch.setattr(type(otxp._backend.library(x)), "memory", lambda *_: 8e9)
    with pytest.raises(MemoryError, match=r"nodes needs about [\d.]+ GB.*eps=0"):
        operator(x, eps=1e-8)


def test_nan_is_found_in_a_large_cost(xp):
    """XLA's minimum finds it only in a small one."""
    cost = np.random.default_rng(0).random((123, 116))
    cost[3, 4] = np.nan
    with pytest.raises(ValueError, match=r"cost\[3, 4\] is nan"):
        otxp.sinkhorn(xp(cost))
