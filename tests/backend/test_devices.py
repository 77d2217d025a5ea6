"""What GPUs do otherwise than a CPU. Where there is none, torch's dispatcher plays its part."""

import functools

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import otxp
from otxp._backend import floats, library

torch = pytest.importorskip("torch")
dispatch = pytest.importorskip("torch.utils._python_dispatch")
aten = torch.ops.aten

N, M = 70, 60


def everything(put):
    """Results and gradients of each public function, by name."""
    rng = np.random.default_rng(0)
    x, y, t = rng.normal(size=(N, 8)), rng.normal(size=(M, 8)), np.linspace(0, 1, 8)
    images = put([rng.permutation(64).reshape(8, 8) / 2048 for _ in "ab"])

    def cloud(x, **options):
        return otxp.PointCloud(x, put(y), **options)

    functions = {
        "stored": lambda x: otxp.sinkhorn(cloud(x), eps=1).plan,
        "streamed": lambda x: otxp.sinkhorn(cloud(x, stream=True), eps=1).project(put(y)),
        "root": lambda x: otxp.sinkhorn(cloud(x, metric="euclidean"), eps=0.2, rho=3).value,
        "batch": lambda x: otxp.sinkhorn(cloud(x), eps=[1, 2], iters=3).value_linear,
        "divergence": lambda x: otxp.sinkhorn_divergence(cloud(x, metric="cosine"), eps=0.1),
        "grid": lambda x: otxp.sinkhorn(otxp.Grid(put(t) * x[0, 0], t), *images, eps=0.01).plan,
        "barycenter": lambda x: otxp.barycenter(otxp.Grid(t, t), images, eps=x[0, 0], iters=5),
        "ranks": lambda x: otxp.soft_rank(x, axis=0),
        "sorts": lambda x: otxp.soft_sort(x, axis=0),
        "isotonic ranks": lambda x: otxp.soft_rank(x[:, 0], method="isotonic"),
        "isotonic sorts": lambda x: otxp.soft_sort(x[:, 0], method="isotonic"),
        "top": lambda x: otxp.soft_topk_mask(x, 3),
        "exact": lambda x: otxp.emd(cloud(x)).value + otxp.wasserstein_distance(x[:, 0], y[:, 0]),
        "sliced": lambda x: otxp.sliced_wasserstein_distance(x, put(y)),
    }
    results = {"bounds": otxp.certify(otxp.sinkhorn(cloud(put(x)), eps=1)).lower}
    for name, fn in functions.items():
        out = results[name] = fn(leaf := put(x).requires_grad_())
        probe = put(rng.normal(size=tuple(out.shape)))
        results[f"gradient of {name}"] = torch.autograd.grad(out, leaf, probe)[0]
    return {name: x.numpy(force=True) for name, x in results.items()}


@functools.cache
def in_float64():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTXP_KERNELS", "none")
        return everything(lambda x: torch.tensor(np.float32(x), dtype=torch.float64))


def misses(results):
    """The results that are further from those in float64 than float32 and its tol explain."""
    errors = {
        name: np.abs(results[name] - x).sum() / np.abs(x).sum() for name, x in in_float64().items()
    }
    return {name: error for name, error in errors.items() if not error < 2e-4}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids="torch:{}".format)
def put(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    in_float64()
    monkeypatch.setenv("OTXP_KERNELS", "none")
    return lambda x: torch.tensor(np.float32(x), device=request.param)


def rounded(x, bits):
    dropped = floats.FULL - bits
    return ((x.view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)


class RoundingProducts(dispatch.TorchDispatchMode):
    def __init__(self, bits):
        super().__init__()
        self.bits = bits

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in (aten.mm, aten.bmm) and args[0].dtype == torch.float32:
            args = [rounded(x, self.bits) for x in args]
        return operation(*args, **kwargs or {})


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("setting", "bits"), [("high", 11), ("medium", 8)])
def test_results_do_not_depend_on_the_precision_of_products(put, precision, setting, bits):
    precision(setting)
    # A GPU rounds by itself.
    with RoundingProducts(bits) if put(0).is_cpu else torch.enable_grad():
        assert not misses(everything(put))
    assert torch.get_float32_matmul_precision() == setting


@pytest.mark.filterwarnings("ignore::otxp.ConvergenceWarning")
def test_products_that_round_unannounced_would_show(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    x, y = torch.randn(2, 40, 8, generator=torch.Generator().manual_seed(0))
    plan = otxp.sinkhorn(otxp.PointCloud(x, y), eps=1).plan
    with RoundingProducts(11):
        rough = otxp.sinkhorn(otxp.PointCloud(x, y), eps=1, max_iter=50).plan
    assert (plan - rough).abs().sum() > 5e-4


@pytest.mark.parametrize("bits", [11, 8])
def test_a_split_product_keeps_long_sums_and_extreme_sizes(bits):
    rng = np.random.default_rng(0)
    x, y = (
        np.float32(rng.random((3, 5000)) * [[1e-20], [1], [1e37]]),
        rng.random((5000, 2), "f") / 1e4,
    )
    with RoundingProducts(bits):
        found = floats.exact_product(torch.tensor(x), torch.tensor(y), bits)
    np.testing.assert_allclose(found, x.astype(float) @ y, rtol=3e-6)


class Refusing(dispatch.TorchDispatchMode):
    def __init__(self, is_refused):
        super().__init__()
        self.is_refused = is_refused

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            assert not (isinstance(x, torch.Tensor) and self.is_refused(operation, args, x)), (
                operation
            )
        return result


def test_float32_takes_no_matrix_in_float64(put, monkeypatch):
    if put(0).is_cpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with Refusing(lambda _, args, x: x.dtype == torch.float64 and x.numel() >= N * M):
        assert not misses(everything(put))


def test_nothing_needs_what_mps_lacks(monkeypatch):
    """A tensor counts as on the host if it came from `cpu` or from NumPy."""
    in_float64()
    on_host, from_numpy = {}, torch.from_numpy

    def marked(x):
        return on_host.setdefault(x.data_ptr(), x)

    def is_refused(operation, args, x):
        if operation.is_view or (
            args and torch.is_tensor(args[0]) and args[0].data_ptr() in on_host
        ):
            return False
        return x.dtype == torch.float64 or "eigh" in str(operation) or "solve" in str(operation)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: marked(x.clone()))
    monkeypatch.setattr(torch, "from_numpy", lambda x: marked(from_numpy(x)))
    with Refusing(is_refused):
        assert not misses(everything(lambda x: torch.tensor(np.float32(x))))


@pytest.mark.parametrize(
    ("free", "rows"), [(2**40, 4096), (2**31, 2048), (2**31 - 1, 1024), (0, 64)]
)
def test_a_tile_takes_what_is_free(free, rows, monkeypatch):
    points = torch.zeros(2**14, 1)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(type(lib := library(points)), "_free_memory", lambda *_, wanted: free)
    assert lib._rows_per_tile(points, 2**14) == rows


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_torch_streams_within_a_small_allowance(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**28, 0))
    x, y = torch.randn(2, 10_000, 3, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    assert otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), eps=1).converged
    assert torch.cuda.max_memory_allocated() - before < 2**29


@pytest.mark.long_compile
def test_a_root_has_its_derivative_at_a_pair_that_nearly_coincides(ad):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 6)).astype(ad.dtype)
    y[7] = x[7] + ad.dtype.type(1e-6)
    plan = ad.numpy(otxp.sinkhorn(ad(cdist(x, y)), eps=0.3).plan)
    moves = x[:, None].astype(float) - y
    expected = (plan[..., None] * moves / cdist(x, y)[..., None]).sum(1)

    def value(x):
        return otxp.sinkhorn(otxp.PointCloud(x, ad(y), metric="euclidean"), eps=0.3).value

    ad.close(ad.grad(value, x)[0], expected, 2e-5)
