"""The rules at the door: conversions, errors and side effects."""

import re
import subprocess
import sys
from pathlib import Path

import array_api_strict
import numpy as np
import pytest
import scipy.sparse
from backends import assert_same_plan
from reference import P_STAR, S, entropic, problem

import otxp

NAN = np.nan


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cost": [0, 1]}, r"cost has shape \(2,\)"),
        ({"cost": np.zeros((0, 3))}, r"cost has shape \(0, 3\)"),
        ({"cost": [[0, 1], [NAN, 0]]}, r"cost\[1, 0\] is nan"),
        ({"cost": [[0, -np.inf], [1, 0]]}, r"cost\[0, 1\] is -inf"),
        ({"a": [0.2, 0.3, 0.5]}, r"a has shape \(3,\), but the cost has 2 rows"),
        ({"a": np.ones((5, 2)), "cost": np.ones((3, 2))}, r"pass otxp.PointCloud\(x, y\)"),
        ({"b": [1.5, -0.5]}, r"b\[1\] is -0.5"),
        ({"a": [[0.5, 0.5], [NAN, 1]]}, r"a\[1, 0\] is nan"),
        ({"a": [0, 0]}, "a sums to 0"),
        ({"a": [0.5, 0.5], "b": [0.5, 0.6]}, r"a sums to 1.0 but b sums to 1.1\. .*rho"),
        ({"a": np.full((3, 2), 0.5), "eps": [1, 2]}, "batch axes do not broadcast"),
        ({"eps": 0}, "eps is 0.0.*emd"),
        ({"eps": [1, NAN]}, r"eps\[1\] is nan"),
        ({"rho": -1}, "rho is -1"),
        ({"rho": (1, 2, 3)}, "rho is a tuple of 3"),
        ({"tol": 0}, "tol is 0"),
        ({"max_iter": 0}, "max_iter is 0"),
        ({"iters": 0}, "iters is 0"),
        ({"init": ([0, 0, 0], [0, 0])}, r"init's f has shape \(3,\)"),
        ({"init": ([0, 0], [0, NAN])}, r"init's g\[1\]"),
    ],
)
def test_bad_values(xp64, arguments, message):
    arguments = {"eps": 1} | arguments
    with pytest.raises(ValueError, match=message):
        otxp.sinkhorn(xp64(arguments.pop("cost", S)), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cost": None}, "cost is None"),
        ({"cost": "S"}, "cost must be a dense array"),
        ({"cost": [[0, 1], [1]]}, "cost must be an array"),
        ({"cost": S + 0j}, "complex"),
        ({"a": scipy.sparse.csr_array(S)}, "dense"),
        ({"cost": np.ma.masked_equal(S, 1)}, "masked"),
        ({"iters": 2.5}, "iters is 2.5"),
        ({"tol": "small"}, "tol is 'small'"),
        ({"init": S}, "init is a ndarray"),
        ({"rho": (1, None)}, "inf"),
    ],
)
def test_bad_types(arguments, message):
    with pytest.raises(TypeError, match=message):
        otxp.sinkhorn(**{"cost": S} | arguments)


def test_two_libraries_or_devices():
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


def test_masses_may_differ_by_rounding():
    a = np.full(10, 0.1, np.float32)
    solution = otxp.sinkhorn(np.ones((10, 2)), a, [0.5, 0.5], tol=1e-12)
    assert solution.marginal_b.sum() == pytest.approx(a.sum(dtype=float), abs=1e-14)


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


def test_too_large_is_refused_at_once():
    points = np.zeros((10**6, 1))
    with pytest.raises(MemoryError, match=r"\(1000000, 1000000\).*streamed"):
        otxp.sinkhorn(otxp.PointCloud(points, points, stream=False))
    with pytest.raises(MemoryError, match="GB"):
        otxp.sinkhorn(np.broadcast_to(1.0, (10**6, 10**6)))


def test_a_solution_is_immutable_and_prints_briefly(xp64):
    solution = otxp.sinkhorn(xp64(S), eps=1)
    with pytest.raises(AttributeError):
        solution.error = 0
    assert re.match(r"Solution\(shape=\(2, 2\).*converged=True", repr(solution), re.DOTALL)
    assert len(repr(otxp.sinkhorn(np.ones((50, 50, 2, 2)))).splitlines()) < 8
    with pytest.raises(ValueError, match=r"v has shape \(3,\)"):
        solution.apply([1, 2, 3])


def test_import_and_calls_have_no_side_effects():
    program = """
import sys, warnings, numpy
import otxp
assert "numba" not in sys.modules
before = list(warnings.filters), numpy.geterr(), numpy.random.get_state()[1].tolist()
otxp.sinkhorn([[0, 1], [1, 0]]).plan, otxp.soft_rank([1, 3, 2])
assert not {"torch", "jax", "cupy", "triton", "matplotlib", "tqdm"} & set(sys.modules)
assert before == (warnings.filters, numpy.geterr(), numpy.random.get_state()[1].tolist())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        ("torch", {"_backend", "_compiled", "nn.py"}),
        ("jax|cupy", {"_backend"}),
        ("numba|llvmlite|triton", {"_compiled"}),
    ],
)
def test_only_the_lowest_layers_name_a_library(libraries, allowed):
    root, naming = (
        Path(otxp.__file__).parent,
        re.compile(rf"^\s*(import|from) ({libraries})\b", re.M),
    )
    files = [path for path in root.rglob("*.py") if naming.search(path.read_text())]
    assert {path.relative_to(root).parts[0] for path in files} == allowed
