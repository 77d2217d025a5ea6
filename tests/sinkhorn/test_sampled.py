"""Steps on a sample of a streamed cost: they save passes, and change no answer."""

import numpy as np
import pytest
import reference
from scipy.spatial.distance import cdist

from otxp import PointCloud, gromov_wasserstein, sinkhorn, sinkhorn_divergence
from otxp._core.cost import ProxDiv
from otxp._costs import sample
from otxp._costs.cloud import between
from otxp._sinkhorn import sampled

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(450, 16)), RNG.normal(size=(401, 16)) + 0.5
A, B = reference.histogram(RNG, 450), reference.histogram(RNG, 401)
COST = cdist(X, Y, "sqeuclidean")
EPS = 0.02 * COST.mean()


@pytest.fixture(autouse=True)
def draws(monkeypatch):
    """Let small clouds be sampled, and list the shapes of the passes that draw."""
    shapes, draw = [], sampled.sweep_and_draw

    def counted(cost, *vectors):
        shapes.append(cost.shape)
        return draw(cost, *vectors)

    monkeypatch.setattr(sample, "FEWEST_TO_SAMPLE", 200)
    monkeypatch.setattr(sample, "FEWEST_TO_TRACE", 200)
    monkeypatch.setattr(sample, "CPU_TILES", np.inf)  # On a GPU too.
    monkeypatch.setattr(sampled, "sweep_and_draw", counted)
    return shapes


def skip_jax(xp):
    if xp.library == "jax":
        pytest.skip("JAX is slow to compile a sampled solve, so it takes only the first test.")


def streamed(x, y=None, **options):
    return PointCloud(x, y, stream=True, **options)


def optimality_error(f, g, cost, a, b, eps, rho=np.inf):
    """How far the potentials' plan is from the marginals that they ask for, in float64."""
    f, g = np.float64(f), np.float64(g)
    plan = np.outer(a, b) * np.exp((f[:, None] + g - cost) / eps)
    return reference.marginal_error(plan, a * np.exp(-f / rho), b * np.exp(-g / rho))


@pytest.mark.long_compile
@pytest.mark.parametrize("rho", [None, 30.0])
def test_few_passes_reach_the_solution_and_repeat(xp, draws, rho):
    given = streamed(xp(X), xp(Y)), xp(A), xp(B)
    solution = sinkhorn(*given, eps=EPS, rho=rho, tol=1e-4)
    assert int(solution.n_iter) <= 6
    assert xp.library == "jax" or len(draws) == int(solution.n_iter)  # JAX traces each draw once.
    f, g = xp.numpy(solution.f), xp.numpy(solution.g)
    assert optimality_error(f, g, COST, A, B, EPS, rho or np.inf) < 1.2e-4
    assert np.array_equal(xp.numpy(sinkhorn(*given, eps=EPS, rho=rho, tol=1e-4).g), g)


@pytest.mark.parametrize("max_iter", [1, 2, 4])
def test_the_error_is_that_of_all_pairs(max_iter):
    solution = sinkhorn(streamed(X, Y), A, B, eps=EPS / 5, max_iter=max_iter, warn=False)
    assert solution.n_iter == max_iter
    assert solution.error == pytest.approx(reference.marginal_error(solution.plan, A, B), rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"rho": (np.inf, 5.0)}, {"mass": 0.7}])
def test_a_padded_batch_gives_what_its_matrices_give(xp64, draws, options):
    """The second problem has the larger side on the columns, and needs annealing."""
    skip_jax(xp64)
    x, y, a, b = np.zeros((2, 450, 16)), np.full((2, 460, 16), np.nan), *np.zeros((2, 2, 460))
    x[0], y[0, :401], a[0, :450], b[0, :401] = X, Y, A, B
    x[1, :401], y[1, :450], a[1, :401], b[1, :450] = Y, X, B, A
    cloud, eps = streamed(xp64(x), xp64(y)), np.array([EPS, EPS / 8])
    solution = sinkhorn(cloud, xp64(a[:, :450]), xp64(b), eps=eps, **options)
    assert 0 < len(draws) <= 25
    plans = np.zeros((2, 450, 460))
    plans[0, :, :401] = sinkhorn(COST, A, B, eps=eps[0], tol=1e-8, **options).plan
    plans[1, :401, :450] = sinkhorn(COST.T, B, A, eps=eps[1], tol=1e-8, **options).plan
    xp64.same_plan(solution.plan, plans, 2e-5)


def only_near(x, y):
    costs = cdist(x, y, "sqeuclidean")
    return np.where(costs < 70, costs, np.inf)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine", only_near])
def test_every_metric_is_sampled(draws, metric):
    cost = metric(X, Y) if callable(metric) else cdist(X, Y, metric)
    eps = 0.02 * np.median(cost)
    solution = sinkhorn(streamed(X, Y, metric=metric), A, B, eps=eps)
    assert 0 < len(draws) <= 14
    assert optimality_error(solution.f, solution.g, cost, A, B, eps) < 1.1e-6


@pytest.mark.parametrize("kind", ["outliers", "heavy tails", "clusters", "copies", "light points"])
def test_awkward_clouds_take_fewer_passes_than_without(kind, monkeypatch):
    rng, x, y, a, b = np.random.default_rng(1), X.copy(), Y.copy(), A, B
    if kind == "outliers":
        x[:2], y[:3] = x[:2] + 10, y[:3] - 8
    elif kind == "heavy tails":
        x, y = (rng.standard_t(3, size=p.shape) for p in (x, y))
    elif kind == "clusters":  # Sorted by cluster, with a little mass that must cross between them.
        centres = 2 * rng.normal(size=(5, 16))
        x, y = (p + centres[np.sort(rng.integers(5, size=len(p)))] for p in (x, y))
    elif kind == "copies":
        x, y = (rng.choice(p[:20], len(p)) for p in (x, y))
    else:
        a, b = (w / w.sum() for w in (rng.lognormal(sigma=4, size=len(p)) for p in (x, y)))
    solution = sinkhorn(streamed(x, y), a, b, eps=EPS / 4)
    assert reference.marginal_error(solution.plan, a, b) <= solution.error <= 1e-6
    monkeypatch.setattr(sample, "FEWEST_TO_SAMPLE", np.inf)
    assert solution.n_iter < sinkhorn(streamed(x, y), a, b, eps=EPS / 4).n_iter / 3


def test_a_useless_sample_costs_only_time(monkeypatch):
    draw = sampled.sweep_and_draw

    def shuffled(*arguments):
        found = draw(*arguments)
        columns = np.broadcast_to(np.arange(450)[:, None] % 401, found.sample.columns.shape)
        return found._replace(sample=found.sample._replace(columns=columns))

    monkeypatch.setattr(sampled, "sweep_and_draw", shuffled)
    solution = sinkhorn(streamed(X, Y), A, B, eps=3 * EPS)
    assert optimality_error(solution.f, solution.g, COST, A, B, 3 * EPS) < 1.1e-6


def test_a_solution_is_a_warm_start():
    cold = sinkhorn(streamed(X, Y), A, B, eps=EPS)
    assert sinkhorn(streamed(X, Y), A, B, eps=EPS, init=cold, tol=2e-6).n_iter == 1
    stale = sinkhorn(streamed(X, -Y), A, B, eps=EPS, init=cold)
    assert optimality_error(stale.f, stale.g, cdist(X, -Y, "sqeuclidean"), A, B, EPS) < 1.1e-6


@pytest.mark.parametrize("rho", [None, 30.0])
def test_the_divergence_and_its_gradient(on_torch, draws, rho):
    def divergence(stream):
        def of(x):
            cloud = PointCloud(x, on_torch(Y), stream=stream)
            return sinkhorn_divergence(cloud, on_torch(A), on_torch(B), eps=5 * EPS, rho=rho)

        return on_torch.value_and_grad(of, X)

    for found, expected in zip(divergence(True), divergence(False), strict=True):
        on_torch.close(found, on_torch.numpy(expected), 1e-6)
    assert set(draws) == {(450, 401), (450, 450), (401, 401)}


def test_gromov_wasserstein_samples_its_inner_problems(draws):
    x = X[:, :6] * np.linspace(0.5, 2, 6)
    x, y = np.abs(x), np.abs(x[::-1, ::-1][:401])
    found = gromov_wasserstein(streamed(x), streamed(y), eps=20.0, tol=1e-4)
    assert draws
    matrices = cdist(x, x, "sqeuclidean"), cdist(y, y, "sqeuclidean")
    assert found.value == pytest.approx(gromov_wasserstein(*matrices, eps=20.0).value, rel=1e-5)


@pytest.mark.parametrize("kernels", ["none", "all"])
@pytest.mark.parametrize(("eps", "size"), [(30.0, 50), (1.0, 50), (1.0, 80), (0.01, 50)])
def test_a_sample_is_unbiased_and_keeps_the_heavy_entries(eps, size, kernels, monkeypatch):
    """All rows are copies of one, so their mean is that of many independent draws."""
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    monkeypatch.setattr(sample, "COLUMNS_PER_ENTRY", len(Y) // size)
    cost = between(np.repeat(X[:1], 3000, axis=0), Y, B, metric="sqeuclidean", stream=True)
    found = sample.sweep_and_draw(cost, None, 0 * B, np.array([eps]), B, ProxDiv(np.ones(3000)))
    row = np.exp((COST[0].min() - COST[0]) / eps) * B
    np.testing.assert_allclose(found.F, COST[0].min())
    np.testing.assert_allclose(found.s, row.sum())
    shares, columns = found.sample
    assert shares.shape == (3000, size)
    mean = np.bincount(columns.ravel(), shares.ravel(), len(B)) / 3000
    assert np.abs(mean - row / row.sum()).sum() < 0.06 * min(eps, 1)
    for j in np.flatnonzero(row > 0.05 * row.sum()):
        assert np.all(np.any((columns == j) & (shares > 0), axis=1))


def test_columns_that_no_row_draws_are_put_right(monkeypatch):
    """The warm start's error lies in those two, so the sampled problem sees next to none."""
    draw, eps = sampled.sweep_and_draw, 100 * EPS

    def without_two(*arguments):
        found = draw(*arguments)
        columns = np.maximum(found.sample.columns, 2)
        return found._replace(sample=found.sample._replace(columns=columns))

    cold, b = sinkhorn(COST, A, eps=eps, tol=1e-12), np.full(401, 1 / 401)
    init = cold.f, cold.g + 0.025 * eps * np.pad([1, -1], (0, 399))
    monkeypatch.setattr(sampled, "sweep_and_draw", without_two)
    cloud = streamed(np.float32(X), np.float32(Y))  # Its objective cannot resolve so small a gain.
    solution = sinkhorn(cloud, A, eps=eps, init=init, max_iter=20)
    assert optimality_error(solution.f, solution.g, COST, A, b, eps) < 1e-4


def test_heavy_tails_at_a_small_eps_take_few_passes():
    """The subsample's solution is far off, so the solve must soon turn to a larger eps."""
    x, y = np.random.default_rng(0).standard_t(3, size=(2, 600, 16)).astype(np.float32)
    solution = sinkhorn(streamed(x, y), eps=0.2, tol=1e-3)
    assert solution.n_iter <= 14
    even = np.full(600, 1 / 600)
    assert reference.marginal_error(solution.plan, even, even) <= 1e-3
