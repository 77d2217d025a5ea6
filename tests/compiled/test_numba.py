"""Every numba kernel against its portable function, and the dispatch that chooses between them."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

from otxp import ConvergenceWarning, PointCloud, sinkhorn
from otxp._backend import leaves
from otxp._compiled import catalogue, dispatch
from otxp._core.checksum import weighted_bits
from otxp._core.cost import ProxDiv
from otxp._costs import lattice_sums as sums
from otxp._costs import lattice_sums as windows
from otxp._costs.cloud import between
from otxp._costs.computed import Tiles, tile_of_kernel
from otxp._costs.dense import Dense, Matrix
from otxp._costs.lattice_sums import Layout
from otxp._costs.metrics import squared_differences
from otxp._costs.sparse import Ends, product
from otxp._costs.streamed import Quadratic, heaviest_points
from otxp._ranking.isotonic import pool
from otxp._ranking.matching import Line, pull_back, solve_line
from otxp._ranking.quadrature import gauss_targets
from otxp._sinkhorn.problem import Options


def calls(dtype, n, m, flipped):
    """Arguments for each portable function: two problems, at an eps where most pairs vanish."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.uniform(0.5, 1.5, (2, *shape)).astype(dtype)

    x, y, u, v, eps = draw(n, 3), draw(m, 3), draw(n), draw(m), draw(1) / 300
    x[:, n // 2 :] = x[:, :1]  # Copies of a point, which no split of a tree can part.
    matrix, g = np.sum((x[:, :, None] - y[:, None]) ** 2, axis=-1), draw(m) / 20
    g[:, ::5] = -np.inf
    f = np.min(matrix - g[:, None], axis=-1)
    dense = Dense(matrix.mT.copy(), True) if flipped else Dense(matrix)
    cloud = between(*((y, x, u) if flipped else (x, y, v)), metric="sqeuclidean", stream=True)
    cloud = cloud.transposed if flipped else cloud
    entries = np.exp((g[:, None] - matrix + f[..., None]) / eps[..., None])
    kernel, tiles = Matrix(entries), Tiles(cloud, f, g, eps)
    proxdiv = ProxDiv(u, draw(1) / 2 if flipped else None)  # A power is what rho gives.

    # The rows of the pairs are shared by the two problems, and their columns are not.
    rows = np.broadcast_to(rng.integers(n, size=900), (2, 900))
    ends = Ends(rows, n), Ends(rng.integers(m, size=(2, 900)), m)
    return {
        weighted_bits: (dense.matrix, rng.integers(2**31, size=m, dtype=np.int32)),
        Dense.minima: (dense, g),
        Dense.kernel: (dense, f, g, eps),
        tile_of_kernel: (dense, f, g, eps),
        Dense.plan: (dense, f, g, eps, u, v),
        Matrix.sweep: (kernel, v, proxdiv),
        Matrix.iterate: (Matrix(draw(n, m)), v, proxdiv, ProxDiv(draw(m), proxdiv.power)),
        Matrix.through: (kernel, u, v),
        Matrix.gram_diagonal: (Matrix(entries.mT.copy().mT) if flipped else kernel, u, v),
        product: (draw(900), *ends, v),
        squared_differences: (x, y),
        Quadratic.minima: (cloud, g),
        heaviest_points: (cloud, f, g, draw(m) / 100),
        Quadratic.transport_cost: (cloud, f, g, eps, u, v),
        Tiles.times: (tiles, draw(m, 2)),
        Tiles.transposed_times: (tiles, draw(n, 2)),
        Tiles.sweep: (tiles, v, proxdiv),
        Tiles.through: (tiles, u, v),
        gauss_targets: (np.array([[[5], [n]], [[n], [1]]], dtype),),
        pool: (np.where(g < 0, np.inf, np.round(v * 256)), draw(1) * 400 / m),
    }


@pytest.fixture(
    scope="module",
    params=[(t, *s) for t in ("float32", "float64") for s in [(301, 1030, 0), (1030, 37, 1)]],
    ids=str,
)
def arguments(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTXP_KERNELS", "none")
        return calls(*request.param)


# These take many steps, so rounding may lead them another way to the same answer.
SOLVERS = {solve_line, pull_back}
# Their answer is a choice between paths, which is meant to differ.
CHOICES = {Quadratic.is_worth_factoring, Quadratic.skips_pairs}
# These take float64 alone, and windows as options.
ON_A_LATTICE = {sums.spread, sums.gather}
OPTIONS = {gauss_targets: {"nodes": 8}, heaviest_points: {"k": 29}, Matrix.iterate: {"count": 2}}


@pytest.mark.parametrize(
    "portable",
    sorted(
        dispatch.ON_HOST.keys() - SOLVERS - CHOICES - ON_A_LATTICE, key=lambda fn: fn.__qualname__
    ),
    ids=lambda fn: fn.__qualname__,
)
def test_a_kernel_gives_what_its_portable_function_gives(portable, arguments, monkeypatch):
    compiled, args, options = (
        dispatch.ON_HOST[portable],
        arguments[portable],
        OPTIONS.get(portable, {}),
    )
    assert compiled.applies(*args, **options)
    with np.errstate(all="ignore"):
        monkeypatch.setenv("OTXP_KERNELS", "none")
        expected = portable(*args, **options)
        monkeypatch.setenv("OTXP_KERNELS", "all")
        found = compiled.kernel(*copy.deepcopy(args), **options)
    assert type(found) is type(expected)
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        rounding = 50 * np.finfo(ours.dtype).eps if ours.dtype.kind == "f" else 0
        np.testing.assert_allclose(1.0 * ours, theirs, atol=rounding * np.abs(theirs).max(), rtol=0)


@pytest.mark.parametrize("d", [1, 2, 3])
def test_the_lattice_kernels_give_what_their_portable_functions_give(d, monkeypatch):
    rng, eps, h = np.random.default_rng(d), 0.1, windows.spacing_for(1e-4, d)
    x, y, logs = rng.normal(size=(3000, d)), rng.normal(size=(2000, d)), rng.normal(size=(2, 2000))
    layout = Layout.of(x, y, np.ones(3000), np.ones(2000), eps, 1e-4, within=1e12)
    region = windows.regions(layout.rows, layout.columns, logs, eps, 1e-4)[0]
    rows, columns = (sums.Side.of(side, eps, logs) for side in (layout.rows, layout.columns))
    shape, found = region.columns.high.max(axis=0) - region.columns.corner, []
    for setting in "none", "all":
        monkeypatch.setenv("OTXP_KERNELS", setting)
        with np.errstate(all="ignore"):
            nodes = sums.spread(logs, side=columns, windows=region.columns, shape=shape, h=h)
            found.append((nodes, sums.gather(nodes, side=rows, windows=region.rows, h=h)))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours.clip(-1e200), theirs.clip(-1e200), rtol=0, atol=1e-11)


@pytest.mark.parametrize(("dtype", "large"), [("float32", 1e15), ("float64", 1e30)])
def test_a_large_vector_makes_no_other_skip_its_columns(dtype, large):
    x, y = np.random.default_rng(0).normal(size=(2, 1200, 2)).astype(dtype)
    solution = sinkhorn(PointCloud(x, y, stream=True), eps=0.03, tol=1e-3)
    plan, half = solution.plan.astype(float), (y[:, 0] > 0).astype(dtype)
    vectors = np.stack([np.ones_like(half), large * half, np.exp(8 * y[:, 1])], axis=-1)
    found, expected = solution.apply(vectors), plan @ vectors
    np.testing.assert_allclose(found[:, ::2], expected[:, ::2], rtol=1e-4)
    shares = solution.project(large * half) / large
    np.testing.assert_allclose(shares, plan @ half / plan.sum(1), atol=1e-4)


def test_pooled_sorts_part_ties_as_the_portable_function_does(arguments, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    args = arguments[pool]
    expected, found = (fn(*args, ranks=False) for fn in (pool, dispatch.ON_HOST[pool].kernel))
    assert 1 == found.sizes.min() < found.sizes.max()
    np.testing.assert_allclose(found.values, expected.values, 50 * np.finfo(args[0].dtype).eps)
    np.testing.assert_array_equal(found[1:], expected[1:])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("relaxed", ["", "rows", "columns", "rows and columns"])
def test_plain_iterations_agree_entry_by_entry(dtype, batch, relaxed, monkeypatch):
    """Some rows and columns have no weight, and so no entries in the kernel."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.uniform(0.2, 1, (*batch, *shape)).astype(dtype)

    matrix, a, b, y = draw(301, 30) ** 20, draw(301) / 301, draw(30) / 30, draw(30)
    a[..., ::7], b[..., :2], matrix[..., ::7, :], matrix[..., :2] = 0, 0, 0, 0
    rows = ProxDiv(a, draw(1) if "rows" in relaxed else None)
    columns = ProxDiv(b, draw(1) if "columns" in relaxed else None)
    args, compiled = (Matrix(matrix), y, rows, columns), dispatch.ON_HOST[Matrix.iterate]
    assert compiled.applies(*args, count=5)
    monkeypatch.setenv("OTXP_KERNELS", "none")
    expected, found = (fn(*args, count=5) for fn in (Matrix.iterate, compiled.kernel))
    assert (found.dtype, found.shape) == (dtype, (*batch, 6, 30))
    np.testing.assert_allclose(found, expected, rtol=50 * np.finfo(dtype).eps, equal_nan=False)


def on_a_line(dtype):
    """Even values, two clusters, ties at a small eps, padding on both sides, and a hot problem."""
    rng = np.random.default_rng(0)
    z, a, b = rng.random((5, 45)), rng.uniform(0.1, 1, (5, 45)), rng.uniform(0.5, 1, (5, 22))
    z[1], z[2] = z[1] / 50 + (z[1] > 0.7) / 2, np.round(z[2] * 5) / 5
    a[3, :9], b[3, 15:] = 0, 0
    y, eps = np.linspace(0, 1, 22) + 0 * b, np.array([[0.01], [0.01], [1e-3], [0.01], [100]])
    return Line(*(x.astype(dtype) for x in (z, y, a, b, eps))), rng.normal(size=z.shape).astype(
        dtype
    )


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-4), ("float64", 1e-9)])
def test_the_line_is_solved_and_differentiated_as_by_the_portable_functions(
    dtype, tol, monkeypatch
):
    (line, cotangent), options = on_a_line(dtype), Options(tol, 1000)
    monkeypatch.setenv("OTXP_KERNELS", "none")
    monkeypatch.delattr(catalogue.line, "undispatched")  # The kernels must settle these themselves.
    with np.errstate(all="ignore"):
        expected, found = (
            fn(line, options=options) for fn in (solve_line, dispatch.ON_HOST[solve_line].kernel)
        )
        live = line.a > 0
        given = line, expected.shares, expected.means, cotangent * live
        gradients = [
            fn(*given, options=options) for fn in (pull_back, dispatch.ON_HOST[pull_back].kernel)
        ]
    np.testing.assert_allclose(found.means[live], expected.means[live], atol=3 * tol)
    np.testing.assert_allclose(found.shares.mT[live], expected.shares.mT[live], atol=30 * tol)
    apart = (found.f - expected.f) / line.eps
    assert np.abs(apart - apart[:, -1:])[live].max() < 300 * tol
    sizes = np.abs(gradients[0]).max(-1, keepdims=True)
    np.testing.assert_allclose(*(x / sizes for x in gradients), atol=30 * tol)


def test_what_the_line_kernel_cannot_settle_is_warned_of():
    with pytest.warns(ConvergenceWarning), np.errstate(all="ignore"):
        dispatch.ON_HOST[solve_line].kernel(
            on_a_line("float32")[0], options=Options(1e-10, 50, warn=True)
        )


@pytest.mark.parametrize(
    ("setting", "size", "chosen"),
    [("", 9, False), ("", 10, True), ("all", 1, True), ("none", 10, False)],
)
def test_a_new_kernel_takes_one_registering_line(xp, setting, size, chosen, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", setting)
    monkeypatch.setattr(dispatch, "ON_HOST", {})

    @dispatch.replaceable(lambda x: x.shape[0], least=10)
    def marked(x, *, mark):
        return (x * 0,)

    @dispatch.replaces(marked, where=lambda x, mark: mark > 0)
    def _(x, *, mark):
        return (np.full_like(x, mark),)

    on_host = xp.library in ("numpy", "torch") and not xp.on_gpu
    ones = np.ones(size)
    xp.close(marked(xp(ones), mark=2)[0], 2 * ones * (chosen and on_host), 0)
    xp.close(marked(xp(ones), mark=-1)[0], 0 * ones, 0)


def test_without_kernels_an_entropic_solve_does_not_import_numba():
    program = """
import sys, numpy as np, otxp
x = np.random.default_rng(0).random((800, 2))
t = np.linspace(0, 1, 32)
for cost in otxp.PointCloud(x, x + 1), otxp.PointCloud(x, x + 1, stream=True), otxp.Grid(t, t):
    assert otxp.sinkhorn(cost, eps=1).value_linear > 0
assert "numba" not in sys.modules
"""
    environment = os.environ | {"OTXP_KERNELS": "none"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_a_small_problem_does_not_import_numba():
    """Each has just under 2**17 pairs. Debiasing a barycenter counts as one more measure."""
    program = """
import sys, numpy as np, otxp
rng = np.random.default_rng(0)
clouds = (360, 360, 2, "sqeuclidean"), (60, 2000, 3, "euclidean"), (360, 360, 9, "cosine")
for n, m, d, metric in clouds:
    cloud = otxp.PointCloud(rng.random((n, d)), rng.random((m, d)), metric=metric)
    for cost in cloud, rng.random((n, m)):
        solution = otxp.sinkhorn(cost)
        assert solution.plan.sum() > 0 and solution.value_linear > 0
        otxp.certify(solution)
        assert otxp.sinkhorn(cost, rho=1).mass > 0
    assert n != m or otxp.sinkhorn_divergence(cloud) > 0
x = rng.random((180, 2))
assert otxp.barycenter(otxp.PointCloud(x, x), rng.dirichlet([9] * 180, 3), eps=0.01).sum() > 0
assert "numba" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if name != "OTXP_KERNELS"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
