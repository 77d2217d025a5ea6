"""What a solve asks of a device. The counts are exact, so they are held to budgets."""

import numpy as np
import pytest
from budgets import cost_of, datasets, each_budget, each_unchecked_layer, each_workload
from reference import marginal_error
from scipy.spatial.distance import cdist

import otxp
from otxp._costs.cloud import between, cheapest
from otxp._costs.lattice import Lattice
from otxp._costs.streamed import Quadratic
from otxp._sinkhorn.iteration import Sinkhorn

torch = pytest.importorskip("torch")
bench = pytest.importorskip("asv_bench.counts")
Counting, with_gpu_settings = bench.Counting, bench.with_gpu_settings


def costs(workload):
    return torch.tensor(cost_of(workload))


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")


def counted(cost, **options):
    with with_gpu_settings(), Counting() as counts:
        solution = otxp.sinkhorn(cost, **options)
        plan = solution.plan
    return counts, plan, int(solution.n_iter.max())


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: bool(x[0]),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: x + torch.tensor(0.5),
        lambda x: x + torch.from_numpy(np.ones(2)),
        lambda x: torch.linalg.inv(x.diag()),
    ],
)
def test_each_kind_of_wait_is_counted(wait):
    x = torch.ones(2)
    with Counting() as counts:
        x[x.argsort()].clamp(min=0.5) + torch.full((), 0.5)
        assert counts.waits == 0
        wait(x)
    assert counts.waits == 1


@each_unchecked_layer
def test_python_numbers_make_no_unchecked_layer_wait(layer, monkeypatch):
    monkeypatch.delenv("OTXP_KERNELS")
    # A fused kernel would wait for its self-test.
    monkeypatch.setattr("otxp._backend.torch_._has_triton", lambda _: True)
    monkeypatch.setattr("otxp._compiled.cuda.works", lambda *_: pytest.fail("it ran a self-test"))
    x = torch.tensor(np.random.default_rng(0).random((2, 7, 5), "f"), requires_grad=True)
    with with_gpu_settings(), Counting() as counts:
        layer(x).square().sum().backward()
    assert counts.waits == 0
    assert x.grad.isfinite().all()


def test_a_python_number_that_overflows_becomes_infinite():
    cost = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
    plans = (otxp.sinkhorn(cost, eps=0.1, rho=(1, rho)).plan for rho in (1e300, np.inf))
    assert torch.equal(*plans)


@each_workload
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("copies", [1, 2], ids=["copied", "with checksums"])
def test_an_easy_solve_waits_at_most_15_times(workload, dtype, copies):
    cost = costs(workload).to(dtype).repeat(copies, copies)
    a = torch.full_like(cost[0], 1 / len(cost))
    assert counted(cost, a=a, b=a, eps=0.05 * float(cost.mean()))[0].waits <= 15


@pytest.mark.parametrize("options", [{}, {"rho": 10.0}, {"mass": 0.5}], ids=str)
def test_the_loop_waits_once_a_step_and_once_a_kernel(options, monkeypatch):
    """A step evaluates the iteration once. So does the start on each kernel."""
    calls, cost = [], costs("gauss2d")
    for name in "absorb", "evaluate":
        method = getattr(Sinkhorn, name)
        monkeypatch.setattr(Sinkhorn, name, lambda *args, fn=method: calls.append(1) or fn(*args))
    waits = counted(cost, eps=0.003 * float(cost.mean()), **options)[0].waits
    assert waits <= len(calls) + 6  # Those check the input and the result.


@each_workload
@each_budget
def test_a_whole_solve(workload, eps, operations, waits):
    cost = costs(workload)
    counts, plan, _ = counted(cost, eps=eps * float(cost.mean()))
    assert sum((plan.sum(axis) - 1 / 300).abs().sum() for axis in (0, 1)) <= 1e-6
    assert counts.operations <= operations
    assert counts.waits <= waits


@each_workload
@pytest.mark.parametrize(("eps", "share"), [(0.05, 0.7), (0.01, 0.6), (0.001, 0.36)])
def test_fused_iterations_save_launches(workload, eps, share):
    pytest.importorskip("triton")
    cost = costs(workload)
    eps *= float(cost.mean())
    with bench.with_fused_stand_ins():
        fused, plan, _ = counted(cost, eps=eps)
    portable = counted(cost, eps=eps)[0]
    assert marginal_error(plan, np.full(300, 1 / 300), 1 / 300) <= 1e-6
    assert fused.operations <= share * portable.operations
    assert fused.waits <= portable.waits


def form_with_gpu_settings(n, dtype, eps):
    x, y = torch.tensor(np.random.default_rng(0).normal(size=(2, n, 2)), dtype=dtype)
    a = torch.full((n,), 1 / n, dtype=dtype)
    with with_gpu_settings():
        cost = between(x, y, a, metric="sqeuclidean", stream=True)
        return type(cheapest(cost, a, a, a.new_full((1,), eps), 1e-3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_lattice_must_beat_the_fused_pass(dtype, monkeypatch):
    pytest.importorskip("triton")
    assert form_with_gpu_settings(50_000, dtype, 0.1) is Lattice  # It beats the portable pass.
    monkeypatch.setenv("OTXP_KERNELS", "all")
    monkeypatch.setattr("otxp._backend.torch_._has_triton", lambda _: True)
    assert form_with_gpu_settings(50_000, dtype, 0.1) is Quadratic
    assert form_with_gpu_settings(500_000, dtype, 0.1) is Lattice


def test_a_lattice_pays_for_its_launches(monkeypatch):
    assert form_with_gpu_settings(50_000, torch.float32, 0.02) is Quadratic
    monkeypatch.setattr("otxp._costs.streamed.LAUNCH", 0)
    assert form_with_gpu_settings(50_000, torch.float32, 0.02) is Lattice


@pytest.mark.parametrize(("eps", "operations"), [(0.2, 700), (0.05, 850), (0.01, 1800)])
def test_a_barycenter_without_debiasing(eps, operations):
    x, measures = np.linspace(0, 1, 100), np.random.default_rng(0).dirichlet(np.ones(100) * 3, 3)
    cost = (x[:, None] - x) ** 2
    kernel, v = np.exp(-cost / (eps * cost.mean())), np.ones_like(measures)
    for _ in range(3000):
        t = (measures / (v @ kernel)) @ kernel
        v = (expected := np.exp(np.log(t).mean(0))) / t
    arrays = torch.tensor(cost), torch.tensor(measures)
    with Counting() as counts:
        found = otxp.barycenter(*arrays, eps=eps * cost.mean(), debias=False)
    assert np.abs(found.numpy() - expected).sum() < 1e-5
    assert counts.operations <= operations


class OnTiles(Counting):
    """Operations that read or write at least this many entries."""

    def __init__(self, entries):
        super().__init__()
        self.entries, self.on_tiles = entries, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        sizes = (x.numel() for x in (*args, result) if isinstance(x, torch.Tensor))
        self.on_tiles += not operation.is_view and max(sizes, default=0) >= self.entries
        return result


@pytest.mark.parametrize(("metric", "d"), [("sqeuclidean", 3), ("cosine", 20)])
def test_a_streamed_step_takes_five_operations_a_tile_and_no_wait_for_one(metric, d):
    """What two tolerances have in common cancels."""
    rng, (n, m) = np.random.default_rng(0), (1024, 2048)
    x, y = rng.normal(size=(n, d)), rng.normal(size=(m, d)) + 0.3
    cost = cdist(x, y, metric)
    cloud, eps = (
        otxp.PointCloud(*map(torch.tensor, (y, x)), metric=metric, stream=True),
        cost.std() / 4,
    )

    def counts(tol):
        with OnTiles(2**16) as counted:
            solution = otxp.sinkhorn(cloud, eps=eps, tol=tol)
        plan = np.exp((solution.f.numpy()[:, None] + solution.g.numpy() - cost.T) / eps) / (n * m)
        assert marginal_error(plan, np.full(m, 1 / m), 1 / n) <= tol
        return np.array([counted.on_tiles, counted.waits, int(solution.n_iter)])

    on_tiles, waits, steps = counts(1e-8) - counts(1e-2)
    tiles = -(-m // (2**18 // n))
    assert on_tiles <= 5 * tiles * (steps + 3)  # A turn of four steps may take three in vain.
    assert waits <= steps / 4 + 2


def test_a_step_with_rho_costs_little_more():
    cost = costs("gauss2d")

    def per_step(**options):
        runs = (
            counted(cost, eps=0.05 * float(cost.mean()), tol=tol, **options) for tol in (1e-3, 1e-9)
        )
        (few, _, short), (many, _, long) = runs
        return (many.operations - few.operations) / (long - short)

    assert per_step() < 13
    assert per_step(rho=float(cost.mean())) <= 1.5 * per_step()


def test_a_batch_takes_its_stages_together(monkeypatch):
    """Alone, these problems would start annealing at different stages."""
    rng, photos = np.random.default_rng(0), datasets.load_sample_images().images
    clouds = ([rng.choice(p.reshape(-1, 3), 128) / 255 for p in photos] for _ in range(16))
    cost = torch.tensor(np.stack([cdist(x, y, "sqeuclidean") for x, y in clouds]))

    def operations():
        with Counting() as counts:
            plan = otxp.sinkhorn(cost, eps=0.01 * float(cost.mean())).plan
        assert marginal_error(plan, np.full(128, 1 / 128), 1 / 128).max() <= 1e-6
        return counts.operations

    together = operations()
    monkeypatch.setattr("otxp._sinkhorn.solve.MOST_ADDED_STAGES", 0)
    assert together < 0.8 * operations()
