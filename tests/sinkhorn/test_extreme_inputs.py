"""Small problems at the limits of a dtype, each of which goes wrong without some safeguard.

The campaign's judges compare every member of the solution with a reference in long double.
"""

import dataclasses
import pathlib

import numpy as np
import pytest
from soak.campaign import verdict
from soak.case import Case
from soak.libraries import probe

import otxp

INF = np.inf
# A number at which the campaign reads every member, and forces no lattice on a cloud.
NUMBER = 3


def case(dtype, arrays, function="sinkhorn", library="numpy", options=None, **how):
    """``arrays`` are one problem's, or a list of them. ``how`` is as in the campaign's cases."""
    listed = arrays if isinstance(arrays, list) else [arrays]
    problems = [{name: np.asarray(x, dtype) for name, x in p.items()} for p in listed]
    first = problems[0]
    kind = "cloud" if "x" in first else "matrix" if "cost" in first else "grid"
    if kind == "cloud":
        how = {"metric": "sqeuclidean", "stream": None, "d": first["x"].shape[1]} | how
    if function == "sinkhorn":  # The vectors for `apply` and `project`.
        if kind == "grid":
            shapes = first["a"].shape, first["b"].shape
        else:
            shapes = first["cost"].shape if kind == "matrix" else (len(first["x"]), len(first["y"]))
        for problem in problems:
            problem["u"], problem["v"] = (probe(shape).astype(dtype) for shape in shapes)
    how = {"rho": None, "overwrite_outputs": False} | how
    batch, options = (len(listed),) * (listed is arrays), {"max_iter": 400} | (options or {})
    return Case(NUMBER, function, library, None, dtype, batch, kind, problems, (), options, how)


def outlier_batch():
    """Four pairs of clouds, of 11 and 26 points in 12 dimensions, with a random start."""
    with np.load(pathlib.Path(__file__).with_name("outlier_batch.npz")) as stored:
        numbers = {"eps": 0.0057463907, "rho": 5.9678626}
        return [{name: x[k] for name, x in stored.items()} | numbers for k in range(4)]


CASES = {
    "value_linear is far below the penalties, from a random start": case(
        "float32", outlier_batch(), metric="cityblock", stream=True, rho="both", init="noise"
    ),
    "value_linear is far below the penalties, on a grid": case(
        "float64",
        {
            "a": [0.856738, 0.143262], "b": [0.769231, 0.230769], "axis0": [0.6498784, 1.299757],
            "eps": 7.3578e-05, "rho": 1.75772,
        },
        rho="both",
    ),
    "project reaches a far column": case(
        "float32",
        {
            "a": [0, 0.2, 0.04], "b": [0.001, 0.002, 0.002, 0.0009],
            "x": [[INF], [-15200], [-15300]], "y": [[-15260], [-15250], [-15250], [88420]],
            "eps": 200, "rho": 0.7,
        },
        rho="rows",
    ),
    "certify allows for costs that a matrix product has rounded": case(
        "float32",
        {
            "x": [
                [12.018702, 11.3585, 6.2331834, -32.415863, 12.269828],
                [-0.034166586, 0.6309783, -1.112857, 1.9264958, 0.9508005],
                [2.0315619, -0.19724892, 1.7782284, 1.853746, 0.6479351],
            ],
            "y": [
                [12.7, 13.6, 8.86, -32.7, 12.3],
                [-1.06, -1.23, 0.7, 0.439, -0.287],
                [0.364, -0.269, -0.968, -0.128, 0.117],
            ],
            "eps": 1,
        },
        "certify", options={"max_iter": 100, "warn": False}, of="sinkhorn",
    ),
    "value_entropy keeps its digits beside a huge rho and a far point": case(
        "float32",
        {
            "a": [1], "b": [0.4, 0.5], "x": [[-0.6]], "y": [[0.2], [-1e5]],
            "eps": 0.002, "rho": 0.06, "rho2": 3e8,
        },
        stream=True, rho="each",
    ),
    "error counts the rounding of factors far from 1": case(
        "float64",
        {
            "a": [0.06016983711454934] * 2, "b": [0.12033967383479977, 3.9429889835898304e-10],
            "cost": [[0, 1.827], [1.863, 0]], "eps": 0.02,
        },
    ),
    "a little mass pays a sentinel at a large eps": case(
        "float64",
        {
            "a": [
                0.1291557647330405, 0.03778636049159986, 0.12073464697641788, 0.07993334214498364,
                0.2850741433244478, 0.0838308897861279, 0.26348485254338244,
            ],
            "b": [
                0.12914792480423373, 0.03779295142236252, 0.12072117657308404, 0.07991259693806642,
                0.28499455650345956, 0.0838270445738671, 0.2636037491849267,
            ],
            "cost": [
                [8, 10, 5, 5, 0.2, 4, 3e6],
                [5, 10, 3, 3, 0.9, 2, 3e6],
                [3, 10, 2, 1, 2, 0.8, 3e6],
                [4, 10, 3, 3, 1, 2, 3e6],
                [1, 8, 2, 0.3, 10, 0.6, 3e6],
                [4, 5, 8, 5, 4, 4, 3e6],
                [3e6, 3e6, 3e6, 3e6, 3e6, 3e6, 1],
            ],
            "eps": 21700,
        },
    ),
    "torch rounds Euclidean distances alike in the solve and the plan": case(
        "float64",
        {
            "x": [
                [-0.7857519981963396, 0.1253998776077891],
                [-0.4917633938878842, 0.30756936423952735],
                [39.083860837882604, -25.86461732534761],
            ],
            "y": [
                [-3.086176745646534, -2.014794357265677],
                [-3.2637715722411182, -3.0444672972976043],
                [39.083860837882604, -25.86461732534761],
            ],
            "eps": 0.009273976723063815,
        },
        library="torch", metric="euclidean", stream=True,
    ),
    "g at a zero weight keeps its digits beside a far pair": case(
        "float32",
        {
            "a": [0.1] * 4, "b": [0, 0.2, 0.2, 0.2], "eps": 8e-6, "rho": 2e-5,
            "cost": [
                [INF, INF, 5, INF], [INF, INF, INF, 2], [5, 6, 0.6, INF], [INF, 2e7, INF, INF],
            ],
        },
        rho="columns",
    ),
    "a light row has only an expensive partner": case(
        "float32",
        {
            "a": [11192.64, 0.000525201], "b": [3086.906, 2016.547, 3060.877, 3028.316],
            "cost": [[0.6, 0.08, 0.7, 0.4], [INF, 3e4, INF, INF]], "eps": 0.0006,
        },
    ),
    "f at a zero weight keeps its digits beside a row whose potential is rounded": case(
        "float32",
        {
            "a": [0, 0.3, 0.3], "b": [0.07, 0.1, 0.2, 0.2], "rho": 0.4,
            "cost": [[-1, -0.06, -1, 1], [0.6, 1, 1, -0.8], [1e7] * 4],
        },
        rho="columns",
    ),
    "a column is only just heavier than the kernel resolves": case(
        "float32",
        {
            "a": [
                1.9724417e-11, 0.00032657036, 8.626248e-06, 4.934928e-11, 0.00030108457,
                2.500372e-11, 0.99936306, 2.1132916e-08, 6.107431e-07,
            ],
            "b": [
                1.9730861e-11, 0.00032686695, 8.629087e-06, 4.9369224e-11, 0.00030122866,
                2.5012789e-11, 0.99936265, 2.1147635e-08, 6.111554e-07,
            ],
            "axis0": [2.17, 10.6, 16.2, 20.5, 27.1, 36.8, 41.6, 48.2, 56.9], "eps": 5,
        },
    ),
    "Newton's system is singular without its least damping": case(
        "float32",
        {
            "cost": [[1, 2, 0.5, 2], [2, 0.8, 0.3, 1], [2, 2, 0.6, 2], [200] * 4],
            "eps": 0.0002, "rho": 5e5,
        },
        rho="rows", init="stale",
    ),
    "refining at a huge eps leaves a light point the potential of its plan": case(
        "float64",
        {
            "a": [0.0010431013347519055, 0.9989568986634387],
            "b": [0.0010431013347519053, 0.9989568986634387],
            "x": [[1.6], [-0.98]], "y": [[1.6], [-0.98]], "eps": 0.29,
            "f0": [3000, -2000], "g0": [300, -300],
        },
        metric="euclidean", stream=True, init="noise",
    ),
    "error counts the rounding of a grid's passes": case(
        "float64",
        {
            "a": [[0, 1.4115673814592074e-05, 0, 0]],
            "b": [[
                2.973778428048388e-06, 3.3110093487120788e-06, 2.890163966641954e-06,
                4.940722071189654e-06,
            ]],
            "axis0": [5], "axis1": [5, 10, 10, 20], "eps": 0.03,
        },
        options={"iters": 1},
    ),
}  # fmt: skip


@pytest.mark.parametrize("kernels", ["none", "all"])
@pytest.mark.parametrize("name", CASES)
def test_every_member_is_right(name, kernels):
    given = dataclasses.replace(CASES[name], kernels=kernels)
    if given.library == "torch":
        pytest.importorskip("torch")
    assert (found := verdict(given)).outcome == "right", found


def test_a_light_column_whose_potential_float32_rounds_by_many_eps():
    """Both rows are at one place, so every plan has the same cost."""
    x, y = np.array([-0.5, -0.5]), np.array([2, -7e4])
    a, b = np.array([0.2375196, 0.07196569]), np.array([0.3094853, 5.13025e-10])
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), a, b * (a.sum() / b.sum()), eps=3)
    assert solution.value_linear == pytest.approx(b @ (y + 0.5) ** 2, rel=1e-5)
    x, y, a, b = map(np.float32, (x, y, a, b))
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), a, b, eps=3)  # It is widened.
    assert solution.value_linear == pytest.approx(b @ (y + 0.5) ** 2, rel=1e-4)
    cloud = otxp.PointCloud(x, y, metric=lambda x, y: (x - y.T) ** 2, stream=True)
    with pytest.warns(otxp.ConvergenceWarning, match="Sinkhorn stopped"):
        solution = otxp.sinkhorn(cloud, a, b, eps=3, max_iter=400)
    assert not solution.converged


def test_the_progress_bar_takes_an_error_that_has_overflowed(capsys):
    """The best mass is about exp(9000), which no float holds."""
    with pytest.warns(otxp.ConvergenceWarning, match="more mass than its weights"):
        solution = otxp.sinkhorn([[-9000.0]], [0.08], [0.005], rho=0.03, progress=True)
    assert not solution.converged
    assert "error=inf" in capsys.readouterr().err
