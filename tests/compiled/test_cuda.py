"""The Triton kernels: on a GPU if there is one, and else in Triton's interpreter."""

import contextlib
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from backends import assert_same_plan
from reference import entropic, marginal_error
from scipy.spatial.distance import cdist

import otxp
from otxp._backend import leaves, tree_map
from otxp._compiled import cuda, dispatch
from otxp._core.cost import ProxDiv
from otxp._costs.cloud import between
from otxp._costs.dense import Dense, Matrix
from otxp._costs.metrics import by_factors
from otxp._costs.streamed import Quadratic, QuadraticTiles

torch = pytest.importorskip("torch")
pytest.importorskip("triton")
dense, streamed, shared = (
    pytest.importorskip(f"otxp._compiled.cuda.{name}") for name in ("dense", "streamed", "triton_")
)
REAL = torch.cuda.is_available()
DEVICE = "cuda" if REAL else "cpu"
# The interpreter takes milliseconds for each tile, and computes with NumPy's warnings on.
pytestmark = [pytest.mark.gpu] if REAL else [pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(params=["torch"])  # The name by which `make gpu` chooses these tests.
def put(monkeypatch):
    """A function from NumPy to tensors that dispatch gives to Triton."""
    monkeypatch.setenv("OTXP_KERNELS", "all")
    if not REAL:
        monkeypatch.setattr("otxp._backend.torch_._has_triton", lambda _: True)
        monkeypatch.setattr("otxp._backend.torch_.Torch.host_view", lambda *_, **__: None)
        for name in "BY_DIFFERENCES", "BY_PRODUCTS", "FOR_MATRICES":  # Few tiles, but several runs.
            monkeypatch.setattr(streamed, name, streamed.Tiling(32, 16, 2, 1, 1))
        monkeypatch.setattr(streamed, "PROGRAMS", 5)
    return lambda x, dtype="float32": torch.tensor(np.asarray(x, dtype), device=DEVICE)


def calls(put, dtype, d, flipped):
    """Arguments for each portable function: two problems, with points that have no weight."""
    rng, (n, m) = np.random.default_rng(0), (700, 4300) if REAL else (33, 70)

    def draw(*shape, over=1):
        return put(rng.uniform(0.5, 1.5, (2, *shape)) / over, dtype)

    x, y, u, v, eps = draw(n, d), draw(m, d), draw(n), draw(m), draw(1, over=20 / d)
    y[0, 40] = x[0, 3] + 1e-3  # In many dimensions, this pair cancels in the expansion.
    matrix, g = ((x[:, :, None] - y[:, None]) ** 2).sum(-1), draw(m, over=20)
    g[:, ::5] = -np.inf
    f = (matrix - g[:, None]).amin(-1)
    dense = Dense(matrix.mT.contiguous(), True) if flipped else Dense(matrix)
    cloud = between(*((y, x, u) if flipped else (x, y, v)), metric="sqeuclidean", stream=True)
    cloud = cloud.transposed if flipped else cloud
    tiles = QuadraticTiles(cloud, f, g, eps)
    return {
        Dense.kernel: (dense, f, g, eps),
        Dense.plan: (dense, f, g, eps, u, v),
        by_factors: (cloud.y, cloud.x) if flipped else (cloud.x, cloud.y),
        Quadratic.minima: (cloud, g),
        Quadratic.transport_cost: (cloud, f, g, eps, u, v),
        QuadraticTiles.times: (tiles, draw(m, 3)),
        QuadraticTiles.transposed_times: (tiles, draw(n, 2)),
        QuadraticTiles.sweep: (tiles, v, ProxDiv(u)),
        QuadraticTiles.through: (tiles, u, v),
    }


@pytest.mark.parametrize(
    ("dtype", "d", "flipped"), [("float32", 3, False), ("float64", 2, True), ("float32", 70, True)]
)
def test_each_kernel_gives_what_its_portable_function_gives(put, dtype, d, flipped, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    arguments = calls(put, dtype, d, flipped)
    launches = []
    for file in dense, streamed:
        monkeypatch.setattr(file, "launch", lambda *a, **k: launches.append(shared.launch(*a, **k)))
    for portable, args in arguments.items():
        if portable is by_factors and d < 5:
            continue
        monkeypatch.setenv("OTXP_KERNELS", "none")
        expected = portable(*tree_map(torch.Tensor.double, args) if d > 4 else args)
        monkeypatch.setenv("OTXP_KERNELS", "all")
        launches.clear()
        found = portable(*args)
        assert launches
        for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
            assert (str(ours.dtype), ours.shape) == (f"torch.{dtype}", theirs.shape)
            bound = 50 * np.finfo(dtype).eps * theirs.abs().max()
            assert (ours - theirs).abs().max() <= bound, portable.__qualname__


@pytest.mark.parametrize(
    ("dtype", "n", "m", "powers", "flipped"),
    [
        ("float32", 150, 70, None, False),
        ("float64", 150, 70, [0.9, 0.3], True),
        ("float32", 9, 1, [0.5, 1.0], False),
        ("float64", 1, 600, None, False),
    ],
)
def test_fused_iterations_follow_the_formula(put, dtype, n, m, powers, flipped, monkeypatch):
    """Three problems that share b. The last has an empty row, and a point without weight."""
    rng, launches = np.random.default_rng(0), []
    K, a, b = rng.random((3, n, m)) ** 8, rng.random((3, n)), rng.random(m)
    K[2, 1:2], a[2, 1:3], b[1:2] = 0, 0, 0
    p, q = np.multiply.outer(powers, [[1], [0.9], [0.8]]) if powers else (1, 1)
    ys = [rng.random((3, m)) + 0.5]
    for _ in range(3):
        u = a / np.einsum("knm,km->kn", K, ys[-1] ** q).clip(1e-100) ** p
        ys.append(b / np.einsum("knm,kn->km", K, u))
    monkeypatch.setattr(dense, "launch", lambda *a, **k: launches.append(shared.launch(*a, **k)))
    kernel = Matrix(put(K, dtype).mT.contiguous().mT if flipped else put(K, dtype))
    sides = (ProxDiv(put(w, dtype), powers and put(x, dtype)) for w, x in ((a, p), (b, q)))
    found = kernel.iterate(put(ys[0], dtype), *sides, count=3)
    assert len(launches) == 1
    np.testing.assert_allclose(found.cpu(), np.stack(ys, 1), rtol=100 * np.finfo(dtype).eps)


def test_nan_stays_in_its_own_problem_of_fused_iterations(put):
    K, side = put([np.ones((3, 3)), np.diag([1, np.nan, 1])]), ProxDiv(put(np.ones((2, 3))))
    last = Matrix(K).iterate(side.weights, side, side, count=2)[:, -1]
    assert last.isnan().tolist() == [[False] * 3, [True] * 3]


def test_products_keep_near_pairs_and_far_points_and_are_the_same_in_every_pass(put):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(2, 40, 70)) + 3).astype(np.float32)
    y[:5], x[-1], y[-1] = x[:5] + 1e-3, 1e12 * x[-1], 1e-12 * y[-1]
    cloud = between(
        put(x), put(y), zero := put(np.zeros(40)) + 1, metric="sqeuclidean", stream=True
    )
    matrix = cloud.as_matrix()
    np.testing.assert_allclose(matrix.cpu(), cdist(x, y, "sqeuclidean"), rtol=3e-6)
    assert torch.equal(cloud.minima(0 * zero), matrix.amin(1))
    assert torch.equal(cloud.transposed.minima(0 * zero), matrix.amin(0))


def test_nan_reaches_the_results_of_a_pass(put):
    x, zero = put(np.arange(8).reshape(4, 2)), put(np.zeros(4))
    cloud, with_nan = between(x, x, zero + 1, metric="sqeuclidean", stream=True), zero.clone()
    with_nan[2] = np.nan
    assert cloud.minima(with_nan).isnan().all()
    assert cloud.kernel(zero, with_nan, zero[:1] + 1).rows(zero + 1).isnan().all()


def clouds(count, n, m):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(count, n, 1, 2)), rng.normal(size=(count, 1, m, 2)) + 1
    return ((x - y) ** 2).sum(-1), rng.dirichlet([5] * n, count), rng.dirichlet([5] * m, count)


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-4), ("float64", 1e-6)])
def test_a_padded_batch_is_solved_on_fused_passes(put, dtype, tol):
    """An easy problem, one that needs annealing, and one with NaN and inf at zero weights."""
    (cost, a, b), eps = clouds(3, *((300, 700) if REAL else (20, 35))), np.array([1, 0.1, 1])
    a[2, :4], b[2, :2] = 0, 0
    a, b = (w / w.sum(-1, keepdims=True) for w in (a, b))
    expected = [entropic(*problem)[0] for problem in zip(cost, a, b, eps, strict=True)]
    cost[2, 0], cost[2, :, 1] = np.nan, np.inf
    given = [put(x, dtype) for x in (cost, a, b)]
    cold = otxp.sinkhorn(*given, eps=eps)
    warm = otxp.sinkhorn(*given, eps=eps, init=cold, tol=2 * tol)
    assert warm.n_iter.tolist() == [1, 1, 1]
    for solution in cold, warm:
        plan = solution.plan.cpu().double().numpy()
        assert_same_plan(plan, expected, 10 * tol)
        error = marginal_error(plan, a, b)
        assert (error <= solution.error.cpu().numpy()).all()


def test_an_unbalanced_problem_is_solved_on_fused_passes(put):
    cost, a, b = (x[0] for x in clouds(1, 5, 4))
    plan = otxp.sinkhorn(put(cost), a, b, eps=1, rho=1).plan
    assert_same_plan(plan.cpu(), entropic(cost, a, b, 1, (1, 1))[0], 1e-3)


def test_a_plateau_is_crossed_on_fused_passes(put):
    cost, a, b = (put(x, "float64") for x in ([[0, 1e4], [1e4, 0]], [0.999, 0.001], [0.998, 0.002]))
    assert float(otxp.sinkhorn(cost, a, b, eps=0.1).value_linear) == pytest.approx(10, rel=1e-3)


@pytest.mark.skipif(not REAL, reason="the interpreter is too slow at these sizes")
@pytest.mark.parametrize(("count", "n", "m"), [(1, 3000, 2500), (5, 900, 1000), (1, 300_000, 7)])
def test_a_solve_agrees_with_the_portable_path_and_itself(put, count, n, m, monkeypatch):
    given = [put(x) for x in clouds(count, n, m)]
    plans = [otxp.sinkhorn(*given, eps=0.02).plan for _ in range(3)]
    assert torch.equal(plans[0], plans[1])
    assert torch.equal(plans[0], plans[2])
    monkeypatch.setenv("OTXP_KERNELS", "none")
    assert_same_plan(plans[0].cpu(), otxp.sinkhorn(*given, eps=0.02).plan.cpu(), 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_self_test_passes(put, dtype, monkeypatch):
    monkeypatch.delenv("OTXP_KERNELS")
    monkeypatch.setattr(cuda, "_works", {})
    if not REAL:
        monkeypatch.setattr(shared, "SAMPLE_POINTS", 50)
    assert all(cuda.works(file.self_test, put(0, dtype)) for file in (dense, streamed))


@pytest.mark.parametrize("fault", [None, "wrong", "broken"])
def test_a_kernel_is_used_only_after_its_self_test(put, fault, monkeypatch):
    monkeypatch.delenv("OTXP_KERNELS")
    used = []

    @dispatch.replaceable("new.doubled", lambda x: 1, least=1)
    def doubled(x):
        return 2 * x

    def on_cuda(x):
        used.append(len(x))
        if fault == "broken":
            raise RuntimeError("no compiler")
        return x + x + (fault == "wrong") * 0.01

    file = types.SimpleNamespace(
        doubled=on_cuda, self_test=lambda like: (on_cuda(put([1.0, 2.0])), put([2.0, 4.0]))
    )
    monkeypatch.setattr(cuda, "_works", {})
    monkeypatch.setattr(cuda, "VERSIONS", {"new.doubled"})
    monkeypatch.setattr(dispatch, "_file_of", {"cuda.new.doubled": file}.get)
    told = {"wrong": "results differ", "broken": "no compiler"}.get(fault)
    with pytest.warns(UserWarning, match=told) if told else contextlib.nullcontext():
        assert float(doubled(put([4.0]))) == 8
    assert float(doubled(put([4.0]))) == 8
    assert used == ([2] if fault else [2, 1, 1])


@pytest.mark.parametrize("broken", ["entries", "iterations", "row_pass", "every program"])
def test_a_failed_launch_leaves_the_work_to_the_portable_code(put, broken, monkeypatch):
    """The self-tests have passed, as where only a later size does not compile."""
    monkeypatch.delenv("OTXP_KERNELS")
    x, y = np.random.default_rng(0).random((2, 50, 2))
    like, tries = put(x, "float64"), []
    passed = {(file.self_test, like.device, like.dtype): True for file in (dense, streamed)}
    monkeypatch.setattr(cuda, "_works", passed)

    def fail(*_, **__):
        tries.append(1)
        raise RuntimeError("out of shared memory")

    for program in dense.programs.entries, dense.programs.iterations, streamed.programs.row_pass:
        if broken in (program.__name__, "every program"):
            monkeypatch.setattr(program, "run", fail)

    def plan(stream):
        cloud = otxp.PointCloud(like, put(y, "float64"), stream=stream)
        return otxp.sinkhorn(cloud, eps=2.0).plan.cpu()

    streams = {"row_pass": [True], "every program": [True, False]}.get(broken, [False])
    with pytest.warns(UserWarning, match="out of shared memory") as caught:
        plans = [plan(stream) for stream in 2 * streams]
    assert sum(warning.category is UserWarning for warning in caught) == 1
    assert len(tries) == 1 + (broken == "every program")
    expected = entropic(cdist(x, y, "sqeuclidean"), np.full(50, 0.02), np.full(50, 0.02), 2.0)[0]
    assert_same_plan(np.stack(plans), [expected] * len(plans), 1e-5)

    monkeypatch.setenv("OTXP_KERNELS", "all")
    with pytest.raises(RuntimeError, match="out of shared memory"):
        plan(streams[0])


@pytest.mark.skipif(REAL, reason="the other tests compile them")
@pytest.mark.parametrize("capability", ["80", "90"])
def test_the_programs_compile(capability):
    program = [sys.executable, str(Path(__file__).with_name("compiled.py")), capability]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"entries", "iterations", "split", "matrix", "row_pass"}
