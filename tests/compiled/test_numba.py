"""Every numba kernel against its portable function, and the dispatch that chooses between them."""

import os
import subprocess
import sys
import types

import numpy as np
import pytest

from otxp import PointCloud, sinkhorn
from otxp._backend import leaves
from otxp._compiled import dispatch, streamed
from otxp._core.checksum import weighted_bits
from otxp._core.cost import ProxDiv
from otxp._core.entries import heaviest_columns
from otxp._costs import lattice_layout as windows
from otxp._costs import lattice_sums as sums
from otxp._costs.cloud import between
from otxp._costs.computed import sweep_tile, tile_of_kernel
from otxp._costs.dense import Dense, Matrix
from otxp._costs.lattice_layout import Layout
from otxp._costs.metrics import squared_differences
from otxp._costs.sample import sweep_and_draw_tile
from otxp._costs.sparse import Ends, product
from otxp._costs.streamed import Quadratic, QuadraticTiles


@np.errstate(all="ignore")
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
    kernel, tiles = Matrix(entries), QuadraticTiles(cloud, f, g, eps)
    proxdiv = ProxDiv(u, draw(1) / 2 if flipped else None)  # A power is what rho gives.

    # The rows of the pairs are shared by the two problems, and their columns are not.
    rows = np.broadcast_to(rng.integers(n, size=900), (2, 900))
    ends = Ends(rows, n), Ends(rng.integers(m, size=(2, 900)), m)
    # With 60 groups of 5 columns, the two draws take 60 + 5 x 48 uniform numbers.
    for_a_draw = draw(300), draw(1), draw(300), proxdiv.power, draw(n, 1), 99 * draw(300)[0]
    return {
        weighted_bits: (dense.matrix, rng.integers(2**31, size=m, dtype=np.int32)),
        Dense.minima: (dense, g),
        Dense.kernel: (dense, f, g, eps),
        tile_of_kernel: (dense, f, g, eps),
        sweep_tile: (dense.matrix, f[..., None], u[..., None], g, eps, v, proxdiv.power),
        sweep_and_draw_tile: (draw(n, 300), None, u[..., None], *for_a_draw),
        Dense.plan: (dense, f, g, eps, u, v),
        Matrix.sweep: (kernel, v, proxdiv),
        Matrix.iterate: (Matrix(draw(n, m)), v, proxdiv, ProxDiv(draw(m), proxdiv.power)),
        Matrix.through: (kernel, u, v),
        Matrix.gram_diagonal: (Matrix(entries.mT.copy().mT) if flipped else kernel, u, v),
        product: (draw(900), *ends, v),
        squared_differences: (x, y),
        Quadratic.minima: (cloud, g),
        heaviest_columns: (cloud, f, g, draw(m) / 100),
        Quadratic.transport_cost: (cloud, f, g, eps, u, v),
        QuadraticTiles.times: (tiles, draw(m, 2)),
        QuadraticTiles.transposed_times: (tiles, draw(n, 2)),
        QuadraticTiles.sweep: (tiles, v, proxdiv),
        QuadraticTiles.through: (tiles, u, v),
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


OPTIONS = {
    sweep_and_draw_tile: {"groups": 60, "size": 48},
    heaviest_columns: {"k": 29},
    Matrix.iterate: {"count": 2},
}


@pytest.fixture
def compiled_calls(monkeypatch):
    """The names of the compiled functions that have been called and have returned a result."""
    names, file_of = [], dispatch._file_of

    class Spy:
        def __init__(self, name):
            self.name = name

        def __getattr__(self, function):
            def call(*args, **options):
                found = getattr(file_of(self.name), function)(*args, **options)
                names.extend([self.name] * (found is not None))
                return found

            return call

    monkeypatch.setattr(dispatch, "_file_of", Spy)
    return names


@pytest.mark.parametrize("portable", calls("float32", 4, 6, 0), ids=lambda fn: fn.__qualname__)
def test_a_compiled_pass_gives_what_the_portable_one_gives(
    portable, arguments, compiled_calls, monkeypatch
):
    args, options = arguments[portable], OPTIONS.get(portable, {})
    with np.errstate(all="ignore"):
        monkeypatch.setenv("OTXP_KERNELS", "none")
        expected = portable(*args, **options)
        assert not compiled_calls
        monkeypatch.setenv("OTXP_KERNELS", "all")
        found = portable(*args, **options)
    assert compiled_calls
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


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("relaxed", ["", "rows", "columns", "rows and columns"])
def test_plain_iterations_agree_entry_by_entry(dtype, batch, relaxed, compiled_calls, monkeypatch):
    """Some rows and columns have no weight, and so no entries in the kernel."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.uniform(0.2, 1, (*batch, *shape)).astype(dtype)

    matrix, a, b, y = draw(301, 30) ** 20, draw(301) / 301, draw(30) / 30, draw(30)
    a[..., ::7], b[..., :2], matrix[..., ::7, :], matrix[..., :2] = 0, 0, 0, 0
    rows = ProxDiv(a, draw(1) if "rows" in relaxed else None)
    columns = ProxDiv(b, draw(1) if "columns" in relaxed else None)
    monkeypatch.setenv("OTXP_KERNELS", "none")
    expected = Matrix(matrix).iterate(y, rows, columns, count=5)
    monkeypatch.setenv("OTXP_KERNELS", "all")
    found = Matrix(matrix).iterate(y, rows, columns, count=5)
    assert compiled_calls == ["dense.iterate"]
    assert (found.dtype, found.shape) == (dtype, (*batch, 6, 30))
    np.testing.assert_allclose(found, expected, rtol=50 * np.finfo(dtype).eps, equal_nan=False)


@pytest.mark.parametrize(
    ("setting", "size", "chosen"),
    [("", 9, False), ("", 10, True), ("all", 1, True), ("none", 10, False)],
)
def test_a_new_compiled_pass_takes_one_file_and_one_line(xp, setting, size, chosen, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", setting)
    file = types.SimpleNamespace(marked=lambda x, mark: (x * mark,) if mark > 0 else None)
    monkeypatch.setattr(dispatch, "_file_of", {"new.marked": file}.get)

    @dispatch.replaceable("new.marked", lambda x: x.shape[0], least=10)
    def marked(x, *, mark):
        return (x * 0,)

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


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minima_by_groups_of_tiles_are_those_of_the_matrix(dtype, monkeypatch):
    monkeypatch.setattr(streamed, "FEWEST_TO_GROUP", 1)
    monkeypatch.setattr(streamed, "GROUP", 4 * streamed.TILE)
    rng = np.random.default_rng(0)
    x, y, g = (rng.normal(size=shape).astype(dtype) for shape in [(1700, 2), (1100, 2), 1100])
    g[::5] = -np.inf
    expected = (((x[:, None] - y) ** 2).sum(-1) - g).min(1)
    np.testing.assert_array_equal(streamed.minima(x, y, g, swapped=False), expected)
    assert np.all(streamed.minima(x, y, g - np.inf, swapped=False) == np.inf)
