"""With iters= and check=False a call is a plain graph, as the loop that one would write by hand."""

import math
import pickle

import numpy as np
import pytest

import otxp

torch = pytest.importorskip("torch")
nn = pytest.importorskip("otxp.nn")
Counting = pytest.importorskip("asv_bench.counts").Counting
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning:torch"
)

UNCHECKED = {"iters": 3, "check": False}


def loop(cost, a=None, b=None, eps=0.5, rho=math.inf, iters=3):
    """The log of the plan, and the objective if it is balanced."""
    a, b = (
        cost.new_full((n,), 1 / n) if w is None else w
        for w, n in zip((a, b), cost.shape[-2:], strict=True)
    )
    f, log_a, log_b, tau = 0, a.log()[..., None], b.log()[..., None, :], 1 / (1 + eps / rho)
    for _ in range(iters):
        g = -tau * eps * torch.logsumexp((f - cost) / eps + log_a, -2, True)
        f = -tau * eps * torch.logsumexp((g - cost) / eps + log_b, -1, True)
    logs = (f + g - cost) / eps + log_a + log_b
    return logs, (logs.exp() * (f + g)).sum((-2, -1))


def squares(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def halves(x):
    return x[..., :3, :], x[..., 3:, :]


def weights(x):
    return x[..., 0].softmax(-1), x[..., 0, :].softmax(-1)


def divergence(x, y):
    return loop(squares(x, y))[1] - (loop(squares(x, x))[1] + loop(squares(y, y))[1]) / 2


def solved(cost, *marginals, **options):
    return otxp.sinkhorn(cost, *marginals, **{"eps": 0.5} | UNCHECKED | options)


def shares(x, b, y):
    """Of each value of the last row at the targets y, which have the weights b."""
    x = x[..., -1, :]
    z = ((x - x.mean(-1, keepdim=True)) / x.std(-1, correction=0, keepdim=True)).sigmoid()
    b, y = x.new_tensor(b), x.new_tensor(y)
    return 5 * loop((z[..., None] - y) ** 2, b=b / 5, eps=0.1)[0].exp()


def permutation(x):
    return shares(x, [1] * 5, [0, 0.25, 0.5, 0.75, 1])


def on_last_row(module):
    return lambda x: module(x[..., -1, :])


SOFT = {"eps": 0.1, **UNCHECKED}
LOSS = nn.SinkhornLoss(eps=0.5, **UNCHECKED)
# Ours, and the same by hand, of an array (..., 7, 5).
CALLS = {
    "plan": (lambda x: solved(x).plan, lambda x: loop(x)[0].exp()),
    "two kernels": (lambda x: solved(x, iters=7).log_plan, lambda x: loop(x, iters=7)[0]),
    "weights": (lambda x: solved(x, *weights(x)).value, lambda x: loop(x, *weights(x))[1]),
    "rho": (lambda x: solved(x, rho=2.0).plan, lambda x: loop(x, rho=2.0)[0].exp()),
    "eps": (
        lambda x: solved(x, eps=x.mean()).apply(x[..., 0, :]),
        lambda x: (loop(x, eps=x.mean())[0].exp() * x[..., :1, :]).sum(-1),
    ),
    "streamed": (
        lambda x: solved(otxp.PointCloud(*halves(x), stream=True)).value,
        lambda x: loop(squares(*halves(x)))[1],
    ),
    "euclidean": (
        lambda x: solved(otxp.PointCloud(*halves(x), metric="euclidean")).plan,
        lambda x: loop(squares(*halves(x)).sqrt())[0].exp(),
    ),
    "SinkhornLoss": (lambda x: LOSS(*halves(x)), lambda x: divergence(*halves(x))),
    "SoftRank": (
        on_last_row(nn.SoftRank(**SOFT)),
        lambda x: permutation(x) @ torch.arange(1, 6).to(x),
    ),
    "SoftSort": (
        on_last_row(nn.SoftSort(**SOFT)),
        lambda x: (x[..., -1:, :] @ permutation(x))[..., 0, :],
    ),
    "SoftPermutation": (on_last_row(nn.SoftPermutation(**SOFT)), permutation),
    "SoftTopKMask": (
        on_last_row(nn.SoftTopKMask(2, log=True, **SOFT)),
        lambda x: shares(x, [3, 2], [0, 1])[..., 1].log(),
    ),
    "SoftQuantile": (
        on_last_row(nn.SoftQuantile(0.5, **SOFT)),
        lambda x: (x[..., -1, :] * shares(x, [2, 1, 2], [0, 0.5, 1])[..., 1]).sum(-1),
    ),
    # So soft that all values fall into one block.
    "isotonic": (
        on_last_row(nn.SoftRank(eps=2.0, squash=None, method="isotonic", check=False)),
        lambda x: 3 + (x[..., -1, :] - x[..., -1, :].mean(-1, keepdim=True)) / 2,
    ),
}
each_call = pytest.mark.parametrize(("ours", "by_hand"), CALLS.values(), ids=CALLS)


def sample(*batch, dtype=torch.float64, seed=0):
    return torch.tensor(np.random.default_rng(seed).random((*batch, 7, 5)), dtype=dtype)


def with_gradient(fn, x):
    out = fn(x := x.clone().requires_grad_())
    return out, torch.autograd.grad(out.sin().sum(), x)[0]


class Model(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


@pytest.fixture(autouse=True)
def _portable_and_fresh(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    torch.compiler.reset()


@each_call
def test_no_value_is_read(ours, by_hand):
    x = sample(2)
    with Counting() as counts:
        found = with_gradient(ours, x)
    torch.testing.assert_close(found, with_gradient(by_hand, x))
    assert counts.waits == 0
    shapes = with_gradient(ours, sample(2).to("meta"))
    assert [(x.shape, x.is_meta) for x in shapes] == [(x.shape, True) for x in found]


@each_call
def test_forward_mode(ours, by_hand):
    x, tangent = sample(), sample(seed=1)
    expected = torch.func.jvp(by_hand, (x,), (tangent,))
    torch.testing.assert_close(torch.func.jvp(ours, (x,), (tangent,)), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = ours(torch.autograd.forward_ad.make_dual(x, tangent))
        torch.testing.assert_close(tuple(torch.autograd.forward_ad.unpack_dual(dual)), expected)


@pytest.mark.parametrize("name", ["plan", "weights", "SinkhornLoss"])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives_in_forward_mode(name, inner):
    def second(fn):
        return torch.func.jacfwd(inner(lambda x: fn(x).sin().sum()))(sample())

    torch.testing.assert_close(*map(second, CALLS[name]))


@each_call
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast(ours, by_hand, half):
    x = sample(dtype=half)
    with torch.autocast("cpu", half):
        value, gradient = with_gradient(ours, x.float())
    expected = with_gradient(by_hand, x.double())
    torch.testing.assert_close((value.double(), gradient.double()), expected, atol=2e-5, rtol=1e-4)


@each_call
def test_an_overflow_comes_out_as_nan(ours, by_hand):
    x = sample(dtype=torch.float32)
    x[-1, 2] = math.nan
    value, gradient = with_gradient(ours, x)
    assert value.isnan().all()
    assert gradient.isnan().any()


def test_a_gradient_scaler_skips_the_step_that_overflows():
    weight = torch.ones(5, requires_grad=True)
    optimiser, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu", 4.0)
    for size in 1e5, 1.0:
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            plan = solved(-(sample(dtype=torch.float32) * size) @ weight.diag()).plan
        scaler.scale(plan.square().sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        assert weight.isfinite().all()
        assert (weight == 1).all() == (size > 1)


@pytest.mark.parametrize("name", ["plan", "isotonic"])
def test_a_recorder_of_real_tensors_misses_nothing(name, monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    monkeypatch.delenv("OTXP_KERNELS")
    ours, by_hand = CALLS[name]
    torch.testing.assert_close(make_fx(ours)(sample())(sample(seed=1)), by_hand(sample(seed=1)))


@each_call
@pytest.mark.long_compile("plan", "SoftTopKMask", "SinkhornLoss")
def test_one_graph(ours, by_hand, monkeypatch):
    monkeypatch.delenv("OTXP_KERNELS")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for seed in 0, 1:
        x = sample(2, seed=seed)
        torch.testing.assert_close(with_gradient(compiled, x), with_gradient(by_hand, x))


@each_call
@pytest.mark.long_compile("plan")
def test_export(ours, by_hand):
    batch = {"x": {0: torch.export.Dim("batch", max=1000)}}
    program = torch.export.export(Model(ours), (sample(2),), dynamic_shapes=batch).module()
    x = sample(3, seed=1)
    torch.testing.assert_close(with_gradient(program, x), with_gradient(by_hand, x))


@pytest.mark.long_compile
@pytest.mark.parametrize("name", ["plan", "weights", "SinkhornLoss", "SoftTopKMask", "isotonic"])
def test_inductor(name):
    ours, by_hand = CALLS[name]
    found = with_gradient(torch.compile(ours, fullgraph=True), sample(2, dtype=torch.float32))
    expected = with_gradient(by_hand, sample(2, dtype=torch.float32))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_changing_batch_and_eps_compile_a_few_times():
    graphs = []

    def model(x, eps, tol):
        return solved(x, eps=eps, tol=tol).plan

    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for k in range(2, 8):
        expected = loop(sample(k), eps=1 / k)[0].exp()
        torch.testing.assert_close(compiled(sample(k).requires_grad_(), 1 / k, 1e-3), expected)
    assert len(graphs) <= 2
    torch.testing.assert_close(compiled(sample(k), 1 / k, 1e-2), expected)


def test_a_solution_leaves_a_graph_whole(monkeypatch):
    monkeypatch.delenv("OTXP_KERNELS")
    marginals = weights(sample(seed=1))
    compiled = torch.compile(lambda x: solved(x * 2, *marginals), fullgraph=True, backend="eager")
    expected = with_gradient(lambda x: loop(x * 2, *marginals)[0].exp(), sample())
    torch.testing.assert_close(with_gradient(lambda x: compiled(x).plan, sample()), expected)
    stored = pickle.dumps(compiled(sample().requires_grad_()))
    torch.testing.assert_close(pickle.loads(stored).plan, expected[0])


def test_a_changing_eps_may_reach_zero():
    def ranks(x, eps):
        return otxp.soft_rank(x, eps=eps, iters=1, check=False)

    compiled = torch.compile(ranks, fullgraph=True, backend="eager")
    found = [compiled(torch.tensor([0.3, 0.1, 0.2]), eps) for eps in (0.1, 0.2, 0.0)]
    assert found[-1].tolist() == [3, 1, 2]


def test_an_export_without_gradients_says_so():
    with torch.no_grad(), pytest.warns(UserWarning, match="none will flow"):
        program = torch.export.export(Model(CALLS["plan"][0]), (sample(),)).module()
    torch.testing.assert_close(program(sample(seed=1)), CALLS["plan"][1](sample(seed=1)))
