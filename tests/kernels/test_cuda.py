"""The Triton kernels: on a GPU if there is one, and else in Triton's interpreter."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from backends import assert_same_plan
from reference import entropic, marginal_error
from scipy.spatial.distance import cdist

import otxp
from otxp._arrays import leaves, tree_map
from otxp._core.kernel import Weigh
from otxp._costs.cloud import between
from otxp._costs.computed import Tiles
from otxp._costs.dense import Dense
from otxp._costs.squares import by_factors
from otxp._costs.streamed import Quadratic
from otxp._sinkhorn.acceleration import REFRESH_EVERY
from otxp._sinkhorn.thin import thin_solve
from otxp._kernels import gate, trial

torch = pytest.importorskip("torch")
pytest.importorskip("triton")
cuda = pytest.importorskip("otxp._kernels.cuda")
Counting = pytest.importorskip("asv_bench.counts").Counting
REAL = torch.cuda.is_available()
DEVICE = "cuda" if REAL else "cpu"
# The interpreter takes milliseconds for each tile, and computes with NumPy's warnings on.
pytestmark = [pytest.mark.gpu] if REAL else [pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(params=["torch"])  # The name by which `make gpu` chooses these tests.
def put(monkeypatch):
    """A function from NumPy to tensors that the gate gives to Triton."""
    monkeypatch.setenv("OTXP_KERNELS", "all")
    if not REAL:
        monkeypatch.setattr("otxp._arrays.torch_._has_triton", lambda _: True)
        monkeypatch.setattr("otxp._arrays.torch_.Torch.host_view", lambda *_: None)
        for name in "BY_DIFFERENCES", "BY_PRODUCTS", "FOR_MATRICES":  # Few tiles, but several runs.
            monkeypatch.setattr(cuda.streamed, name, cuda.streamed.Tiling(32, 16, 2, 1, 1))
        monkeypatch.setattr(cuda.streamed, "PROGRAMS", 5)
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
    tiles = Tiles(cloud, f, g, eps)
    return {
        Dense.kernel: (dense, f, g, eps),
        Dense.plan: (dense, f, g, eps, u, v),
        by_factors: (cloud.y, cloud.x) if flipped else (cloud.x, cloud.y),
        Quadratic.minima: (cloud, g),
        Quadratic.transport_cost: (cloud, f, g, eps, u, v),
        Tiles.times: (tiles, draw(m, 3)),
        Tiles.transposed_times: (tiles, draw(n, 2)),
        Tiles.sweep: (tiles, v, Weigh(u)),
        Tiles.through: (tiles, u, v),
    }


@pytest.mark.parametrize(
    ("dtype", "d", "flipped"), [("float32", 3, False), ("float64", 2, True), ("float32", 70, True)]
)
def test_each_kernel_gives_what_its_portable_twin_gives(put, dtype, d, flipped, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    arguments = calls(put, dtype, d, flipped)
    assert gate.CUDA_TWINS.keys() - arguments.keys() == {thin_solve, Quadratic.is_worth_folding}
    for portable, args in arguments.items():
        if portable is by_factors and d < 5:
            continue
        twin = gate.CUDA_TWINS[portable]
        assert twin.applies(*args)
        monkeypatch.setenv("OTXP_KERNELS", "none")
        expected = portable(*tree_map(torch.Tensor.double, args) if d > 4 else args)
        monkeypatch.setenv("OTXP_KERNELS", "all")
        for ours, theirs in zip(leaves(twin.kernel(*args)), leaves(expected), strict=True):
            assert (str(ours.dtype), ours.shape) == (f"torch.{dtype}", theirs.shape)
            bound = 50 * np.finfo(dtype).eps * theirs.abs().max()
            assert (ours - theirs).abs().max() <= bound, portable.__qualname__


def test_products_keep_near_pairs_and_far_points_and_are_the_same_in_every_pass(put):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(2, 40, 70)) + 3).astype(np.float32)
    y[:5], x[-1], y[-1] = x[:5] + 1e-3, 1e12 * x[-1], 1e-12 * y[-1]
    cloud = between(
        put(x), put(y), zero := put(np.zeros(40)) + 1, metric="sqeuclidean", stream=True
    )
    matrix = cloud.formed()
    np.testing.assert_allclose(matrix.cpu(), cdist(x, y, "sqeuclidean"), rtol=3e-6)
    assert torch.equal(cloud.minima(0 * zero), matrix.amin(1))
    assert torch.equal(cloud.transposed.minima(0 * zero), matrix.amin(0))


def test_nan_reaches_the_results_of_a_pass(put):
    x, zero = put(np.arange(8).reshape(4, 2)), put(np.zeros(4))
    cloud, spoilt = between(x, x, zero + 1, metric="sqeuclidean", stream=True), zero.clone()
    spoilt[2] = np.nan
    assert cloud.minima(spoilt).isnan().all()
    assert cloud.kernel(zero, spoilt, zero[:1] + 1).rows(zero + 1).isnan().all()


def clouds(count, n, m):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(count, n, 1, 2)), rng.normal(size=(count, 1, m, 2)) + 1
    return ((x - y) ** 2).sum(-1), rng.dirichlet([5] * n, count), rng.dirichlet([5] * m, count)


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-4), ("float64", 1e-6)])
def test_one_launch_solves_a_padded_batch(put, dtype, tol, monkeypatch):
    """An easy problem, one that needs annealing, and one with junk at zero weights."""
    (cost, a, b), eps = clouds(3, *((300, 700) if REAL else (20, 35))), np.array([1, 0.1, 1])
    a[2, :4], b[2, :2] = 0, 0
    a, b = (w / w.sum(-1, keepdims=True) for w in (a, b))
    expected = [entropic(*problem)[0] for problem in zip(cost, a, b, eps, strict=True)]
    cost[2, 0], cost[2, :, 1] = np.nan, np.inf
    monkeypatch.setattr(
        "otxp._sinkhorn.driver._stage", lambda *_: pytest.fail("left to the driver")
    )
    given = [put(x, dtype) for x in (cost, a, b)]
    cold = otxp.sinkhorn(*given, eps=eps)
    warm = otxp.sinkhorn(*given, eps=eps, init=cold, tol=2 * tol)
    assert warm.n_iter.tolist() == [1, 1, 1]
    for solution in cold, warm:
        plan = solution.plan.cpu().double().numpy()
        assert_same_plan(plan, expected, 10 * tol)
        miss = marginal_error(plan, a, b)
        assert (miss <= solution.error.cpu().numpy()).all()


@pytest.mark.skipif(REAL, reason="a GPU runs the members at once by itself")
def test_a_team_of_threads_solves_a_problem(put, monkeypatch):
    """The interpreter runs one program after another, but those of a team wait for each other."""
    interpreter, own = pytest.importorskip("triton.runtime.interpreter"), threading.local()
    builder, threads, parsing = interpreter.interpreter_builder, [], threading.Lock()
    body = cuda.solve.programs.solve_many.rewrite()

    def member(number, arguments):
        own.number = interpreter.TensorHandle(np.int32([number]), cuda.team.tl.int32)
        body(**arguments)

    def start(**arguments):
        number = builder.grid_idx[0]
        threads.append(threading.Thread(target=member, args=(number, arguments), daemon=True))
        threads[-1].start()
        for thread in threads * (len(threads) == builder.grid_dim[0]):
            thread.join(60)

    class Executor(interpreter.GridExecutor):
        @property
        def fn(self):
            """What is inspected before the grid is set, and what is called after."""
            return start if builder.grid_dim else body

        @fn.setter
        def fn(self, _):
            builder.grid_dim = None

    def rewrite(function, parse=interpreter.InterpretedFunction.rewrite):
        with parsing:  # Python 3.11 cannot parse in two threads at once.
            return parse(function)

    monkeypatch.setattr(interpreter.InterpretedFunction, "rewrite", rewrite)
    monkeypatch.setattr(interpreter, "GridExecutor", Executor)
    monkeypatch.setattr(builder, "create_get_program_id", lambda axis: own.number)
    monkeypatch.setattr(cuda.solve, "processors", lambda _: 3)
    monkeypatch.setattr(cuda.solve, "PER_MEMBER", 1)
    monkeypatch.setattr(
        "otxp._sinkhorn.driver._stage", lambda *_: pytest.fail("left to the driver")
    )
    cost, a, b = (x[0] for x in clouds(1, 50, 40))
    solution = otxp.sinkhorn(put(cost), a, b, eps=0.2)
    monkeypatch.setenv("OTXP_KERNELS", "none")
    assert len(threads) == 3
    assert solution.n_iter > REFRESH_EVERY
    assert_same_plan(solution.plan, entropic(cost, a, b, 0.2)[0], 1e-3)


def test_an_ordinary_solve_takes_a_fixed_number_of_operations_and_waits(put, monkeypatch):
    dispatch, launch = pytest.importorskip("torch.utils._python_dispatch"), cuda.triton_.launch

    def counted_launch(*arguments, **constants):
        counts.operations += 1
        with dispatch._disable_current_modes():  # The interpreter copies its arguments.
            launch(*arguments, **constants)

    for module in cuda.solve, cuda.dense:
        monkeypatch.setattr(module, "launch", counted_launch)
    given = [put(x) for x in clouds(2, 20, 12)]
    with Counting() as counts:
        plan = otxp.sinkhorn(*given, eps=0.5).plan
    assert (marginal_error(plan.cpu(), *(w.cpu().numpy() for w in given[1:])) <= 1e-4).all()
    assert counts.operations <= 61
    assert counts.waits <= 4


def test_a_function_without_a_twin_stays_portable(put):
    """`rho` keeps the one launch out, and few iterations the thin steps: so this is the driver."""
    cost, a, b = (x[0] for x in clouds(1, 5, 4))
    plan = otxp.sinkhorn(put(cost), a, b, eps=1, rho=1, max_iter=20).plan
    assert_same_plan(plan.cpu(), entropic(cost, a, b, 1, (1, 1))[0], 1e-3)


def test_the_driver_takes_over_on_a_plateau(put):
    cost, a, b = (put(x, "float64") for x in ([[0, 1e4], [1e4, 0]], [0.999, 0.001], [0.998, 0.002]))
    assert float(otxp.sinkhorn(cost, a, b, eps=0.1).value_linear) == pytest.approx(10, rel=1e-3)


@pytest.mark.skipif(not REAL, reason="the interpreter runs one program at a time")
@pytest.mark.parametrize(("count", "n", "m"), [(1, 3000, 2500), (5, 900, 1000), (1, 300_000, 7)])
def test_a_team_agrees_with_the_portable_path_and_with_itself(put, count, n, m, monkeypatch):
    given = [put(x) for x in clouds(count, n, m)]
    plans = [otxp.sinkhorn(*given, eps=0.02).plan for _ in range(3)]
    assert torch.equal(plans[0], plans[1])
    assert torch.equal(plans[0], plans[2])
    monkeypatch.setenv("OTXP_KERNELS", "none")
    assert_same_plan(plans[0].cpu(), otxp.sinkhorn(*given, eps=0.02).plan.cpu(), 1e-3)


@pytest.mark.skipif(not REAL, reason="the interpreter is slower than the portable code")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_trial_is_passed(put, dtype, monkeypatch):
    monkeypatch.delenv("OTXP_KERNELS")
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(trial, "_timed", lambda call: (call(), next(times)))  # Others use the GPU.
    times = iter(range(0, -100, -1))
    trials = {twin.trial for twin in gate.CUDA_TWINS.values()}
    assert all(trial.has_passed(one, put(0, dtype)) for one in trials)


@pytest.mark.parametrize("fault", [None, "wrong", "slow", "broken"])
def test_the_gate_takes_a_kernel_only_after_its_trial(put, fault, monkeypatch):
    monkeypatch.delenv("OTXP_KERNELS")
    monkeypatch.setattr(gate, "CUDA_TWINS", {})
    clock, used = [0.0], []
    monkeypatch.setattr(trial, "perf_counter", lambda: clock[0])

    @gate.replaceable(lambda x: 1, least=1)
    def doubled(x):
        clock[0] += 2
        return 2 * x

    @gate.replaces_on_cuda(doubled, trial=lambda like: lambda: doubled(put([1.0, 2.0])))
    def _(x):
        clock[0] += 3 if fault == "slow" else 1
        used.append(len(x))
        if fault == "broken":
            raise RuntimeError("no compiler")
        return x + x + (fault == "wrong") * 0.01

    told = {"wrong": "results differ", "broken": "no compiler"}.get(fault)
    with pytest.warns(UserWarning, match=told) if told else contextlib.nullcontext():
        assert float(doubled(put([4.0]))) == 8
    assert float(doubled(put([4.0]))) == 8
    assert used.count(1) == (0 if fault else 2)
    assert used.count(2) == (1 if fault == "broken" else trial.CALLS)


@pytest.mark.skipif(REAL, reason="the other tests compile them")
@pytest.mark.parametrize("capability", ["80", "90"])
def test_the_programs_compile(capability):
    program = [sys.executable, str(Path(__file__).with_name("compiled.py")), capability]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"entries", "solve_many", "split", "matrix", "row_pass"}
