"""Small NumPy arrays take a short way through validation, and must end as all others do."""

import pickle

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import otxp
from otxp import PointCloud
from otxp._distances.wasserstein import of_small_clouds
from otxp._validate.plain import plain_clouds, plain_problem

MEMBERS = "value", "plan", "f", "g", "marginal_b", "error", "converged", "n_iter", "eps"


def drawn(dtype, coordinates, m, weighted):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(k, *coordinates)).astype(dtype) for k in (7, m))
    a, b = (rng.dirichlet(np.ones(k)).astype(dtype) for k in (7, m - 1))
    return (x, y, a, np.insert(b, 2, 0)) if weighted else (x, y, None, None)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
@pytest.mark.parametrize(
    ("coordinates", "m", "weighted"), [((), 7, False), ((2,), 7, False), ((9,), 5, True)]
)
def test_emd_gives_the_solution_of_a_batch_of_one(dtype, metric, coordinates, m, weighted):
    x, y, a, b = drawn(dtype, coordinates, m, weighted)
    cloud = PointCloud(x, y, metric=metric)
    assert plain_problem(cloud, a, b)
    batched = PointCloud(x.reshape(1, 7, -1), y.reshape(1, m, -1), metric=metric)
    found, expected, targets = otxp.emd(cloud, a, b), otxp.emd(batched, a, b), y.copy()
    x[:] = y[:] = np.nan
    for solution in found, pickle.loads(pickle.dumps(found)):
        for name in MEMBERS:
            one, other = getattr(solution, name), getattr(expected, name)[0]
            assert (type(one), one.dtype) == (type(other), other.dtype)
            np.testing.assert_allclose(one, other, atol=1e-5 if dtype == "float32" else 1e-13)
        np.testing.assert_array_equal(solution.transport(), solution.project(targets), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [1, 2, 3.5])
@pytest.mark.parametrize("coordinates", [(), (3,)])
@pytest.mark.parametrize(("m", "weighted"), [(7, False), (5, False), (5, True)])
def test_distances_are_those_of_the_linear_program(dtype, p, coordinates, m, weighted):
    x, y, a, b = drawn(dtype, coordinates, m, weighted)
    before, cost = x.copy(), cdist(x.reshape(7, -1), y.reshape(m, -1)) ** p
    found = otxp.wasserstein_distance(x, y, a=a if a is None else 3 * a, b=b, p=p)
    expected = otxp.emd(cost, a, b, method="lp").value ** (1 / p)
    assert type(found) is x.dtype.type
    assert found == pytest.approx(expected, 1e-6 if dtype == "float32" else 1e-12)
    np.testing.assert_array_equal(x, before)
    is_taken = of_small_clouds(*plain_clouds(x, y, a, b), p) is not None
    assert is_taken == (p == 1 or m == 7 or bool(coordinates))


@pytest.mark.parametrize("coordinates", [(), (2,)])
@pytest.mark.parametrize(("unit", "p"), [(1e-200, 2), (1e-160, 1), (1e15, 40), (1e-3, 300)])
def test_distances_whose_powers_leave_the_range_of_floats(coordinates, unit, p):
    x = drawn("float64", coordinates, 7, False)[0]
    found = otxp.wasserstein_distance(unit * x, unit * (x + 1), p=p)
    assert found / unit == pytest.approx(np.sqrt(x[0].size), 1e-12)


def test_no_rounding_of_the_weights_crosses_a_wide_gap():
    x, y = np.array([0, 0, 1e15]), np.array([1, 1e15])
    found = otxp.wasserstein_distance(x, y, a=np.array([0.1, 0.2, 0.7]), b=np.array([0.3, 0.7]))
    assert found == pytest.approx(0.3, 1e-12)


def test_assign_takes_small_clouds_with_masks():
    x, y, *_ = drawn("float32", (3,), 9, False)
    expected = 1 + linear_sum_assignment(cdist(x, y[1:], "sqeuclidean"))[1]
    assert otxp.assign(PointCloud(x, y), columns=np.arange(9) > 0).tolist() == expected.tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_bad_values_get_the_usual_errors(bad):
    x, y, a, b = drawn("float32", (2,), 5, True)
    a[3] = bad
    for call in (
        lambda: otxp.emd(PointCloud(x, y), a, b),
        lambda: otxp.wasserstein_distance(x, y, a=a),
    ):
        with pytest.raises(ValueError, match=r"a\[3\] is"):
            call()
    x[3] = y[0] = bad * 1e30
    with pytest.raises(ValueError, match=r"x\[3\] is"):
        otxp.wasserstein_distance(x, y)


def test_tiny_distances_on_a_line_do_not_underflow():
    x = np.array([1e-30, 3e-30], "f")
    assert otxp.emd(PointCloud(x, 2 * x, metric="euclidean")).value / 2e-30 == pytest.approx(1)
