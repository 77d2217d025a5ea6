"""Which libraries, dtypes and containers are accepted, and what they are converted to."""

import sys
import types

import numpy as np
import pytest
from backends import assert_same_plan
from reference import P_STAR, S, entropic, problem

import otxp

HALVES = [0.5, 0.5]


def test_two_libraries_or_devices():
    array_api_strict = pytest.importorskip("array_api_strict")
    there = array_api_strict.asarray([0.5, 0.5], device=array_api_strict.Device("device1"))
    with pytest.raises(ValueError, match=r"cost is on .*CPU_DEVICE.* but a is on .*device1"):
        otxp.sinkhorn(array_api_strict.asarray(S), there)
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="cost is a torch array but b is a array_api_strict array"):
        otxp.sinkhorn(torch.tensor(S), None, there)


def test_host_data_follows_the_other_library(xp):
    pandas = pytest.importorskip("pandas")
    solution = otxp.sinkhorn(
        pandas.DataFrame(S, dtype=xp.dtype), xp([0.5, 0.5]), pandas.Series([0.5, 0.5]), eps=1
    )
    xp.same_plan(solution.plan, P_STAR)


@pytest.mark.parametrize(
    ("given", "result"),
    [
        (bool, np.float64),
        (np.int32, np.float64),
        (np.float16, np.float32),
        (np.float32, np.float32),
    ],
)
def test_the_cost_decides_the_dtype(given, result):
    plan = otxp.sinkhorn(S.astype(given), np.full(2, 0.5), eps=1).plan
    assert plan.dtype == result
    assert_same_plan(plan, P_STAR, 1e-6)


def test_torch_dtypes():
    torch = pytest.importorskip("torch")
    for dtype in (torch.int64, torch.bool, torch.bfloat16):
        assert otxp.sinkhorn(torch.tensor(S).to(dtype), eps=1).plan.dtype == torch.float32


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


def test_views_and_inputs_are_left_alone():
    cost, a, b = problem(0, 14, 5)
    view, before = np.asfortranarray(cost)[::-2], cost.copy()
    a = a[::2] / a[::2].sum()
    expected = entropic(view.copy(), a, b, 0.1)[0]
    solution = otxp.sinkhorn(view, a, b, eps=0.1)
    a[:] = b[:] = 0
    assert_same_plan(solution.plan, expected, 3e-6)
    np.testing.assert_array_equal(view, before[::-2])


def test_an_empty_batch(xp64):
    xp64.same_plan(otxp.sinkhorn(xp64(np.zeros((0, 3, 2))), eps=1).plan, np.zeros((0, 3, 2)))
