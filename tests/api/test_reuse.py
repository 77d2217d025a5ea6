"""The caller writes to its arrays after a solve. A solution stays right, or says that it cannot."""

import copy
import pickle

import numpy as np
import pytest
from backends import assert_same_plan
from reference import S, entropic
from scipy.optimize import linear_sum_assignment

import otxp
from otxp._core import checksum

RNG = np.random.default_rng(0)
COST = RNG.random((5, 6))
X, Y = RNG.normal(size=(5, 2)), RNG.normal(size=(6, 2))
CX, CY = (np.abs(p[:, None, 0] - p[:, 0]) for p in (X, Y))
A, B = np.array([0.0, 0.1, 0.2, 0.3, 0.4]), np.full(6, 1 / 6)
HALVES = [0.5, 0.5]
ROWS, COLUMNS = np.divmod(np.arange(30), 6)

CALLS = {
    "sinkhorn": lambda put: otxp.sinkhorn(put(COST), put(A), put(B), eps=put(0.1)),
    "transposed": lambda put: otxp.sinkhorn(put(COST.T), eps=0.1).T,
    "rho": lambda put: otxp.sinkhorn(put(COST), eps=0.1, rho=put(1.0)),
    "mass": lambda put: otxp.sinkhorn(put(COST), eps=0.1, mass=put(0.5)),
    "iters": lambda put: otxp.sinkhorn(put(COST), eps=0.1, iters=3),
    "emd": lambda put: otxp.emd(put(COST), put(A), put(B)),
    "partial emd": lambda put: otxp.emd(put(COST), put(A), put(B), mass=put(0.5)),
    "divergence": lambda put: otxp.debiased_sinkhorn(put(CX), put(A), eps=0.5).within_b,
    "gromov": lambda put: otxp.gromov_wasserstein(put(CX), put(CY), cost=put(COST), eps=0.5).T,
    "exact gromov": lambda put: otxp.gromov_wasserstein(put(CX), put(CY), eps=0),
    "fused clouds": lambda put: otxp.gromov_wasserstein(
        otxp.PointCloud(put(X)), otxp.PointCloud(put(Y)), cost=put(COST), eps=0
    ),
    "buffer": lambda put: otxp.sinkhorn(
        otxp.PointCloud(put(X), put(Y), metric=lambda x, y: put(COST), stream=False), eps=0.1
    ),
    "cloud": lambda put: otxp.sinkhorn(otxp.PointCloud(put(X), put(Y)), eps=1.0),
    "streamed": lambda put: otxp.emd(otxp.PointCloud(put(X), put(Y), stream=True)),
    "grid": lambda put: otxp.sinkhorn(otxp.Grid(put(np.arange(5.0))), put(A), put(A), eps=1.0),
    "sparse": lambda put: otxp.sinkhorn(
        otxp.Sparse(put(ROWS), put(COLUMNS), put(COST.ravel()), (5, 6)), eps=0.1
    ),
}
FIELDS = "plan log_plan f g marginal_a marginal_b mass value value_linear value_entropy eps"
READS = {name: lambda s, name=name: getattr(s, name) for name in FIELDS.split()} | {
    "apply": lambda s: s.apply(np.arange(s._coupling.problem.b.shape[0])),
    "project": lambda s: s.project(np.arange(s._coupling.problem.b.shape[0])),
    "rows": lambda s: s.rows(1),
    "columns": lambda s: s.T.rows([1, 2]),
    "top_k": lambda s: s.top_k(2)[1],
    "sample": lambda s: s.sample(30, 0)[1],
    "pickled": lambda s: pickle.loads(pickle.dumps(s)).value_linear,
    "copied": lambda s: copy.deepcopy(s).value_linear,
}


CERTIFY = {"lower": lambda s: otxp.certify(s).lower}


@pytest.fixture
def _all_are_large(monkeypatch):
    monkeypatch.setattr(checksum, "COPIED_UP_TO", 0)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_each_member_is_the_same_or_refused(name, large, library, request):
    module, buffers = pytest.importorskip(library), []
    if large:
        request.getfixturevalue("_all_are_large")

    def put(x):
        buffers.append(np.array(x))
        return module.asarray(buffers[-1])

    solution = CALLS[name](put)
    reads = READS | ({} if "gromov" in name or name in ("rho", "fused clouds") else CERTIFY)
    before = {key: np.array(read(solution).tolist()) for key, read in reads.items()}
    for buffer in buffers:
        buffer[...] = 3 * np.flip(buffer) + 1
    for key, read in reads.items():
        try:
            found = read(solution).tolist()
        except RuntimeError as error:
            found = str(error)
        if not (large and "changed in place" in str(found)):
            np.testing.assert_array_equal(found, before[key], key)


def test_a_small_cost_is_copied():
    cost = COST.copy()
    soft, hard = otxp.sinkhorn(cost, eps=0.1), otxp.emd(cost[:, :5])
    cost[...] = 0
    assert_same_plan(soft.plan, entropic(COST, np.full(5, 0.2), B, 0.1)[0], 1e-5)
    assert hard.value == pytest.approx(COST[linear_sum_assignment(COST[:, :5])].mean())


def last_digit(cost):
    cost[7, 300] = np.nextafter(cost[7, 300], 9)


def swap_rows(cost):
    cost[[7, 8]] = cost[[8, 7]]


def swap_entries(cost):
    cost[7, [2, 3]] = cost[7, [3, 2]]


def two_signs(cost):
    cost[7, 4:6] *= -1


@pytest.mark.parametrize("edit", [last_digit, swap_rows, swap_entries, two_signs])
@pytest.mark.parametrize(
    ("kernels", "dtype", "order"),
    [
        ("none", "float64", "C"),
        ("none", "float32", "F"),
        ("", "float64", "F"),
        ("", "float32", "C"),
    ],
)
def test_any_edit_of_a_large_cost_raises(edit, kernels, dtype, order, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    cost = np.asarray(np.random.default_rng(0).random((520, 510)), dtype, order)
    cost[7, :4] = np.inf, 1e30, 0, 2
    solution = otxp.sinkhorn(cost, eps=0.5)
    value, row = solution.value, solution.rows(9)
    edit(cost)
    for read in lambda: solution.plan, lambda: solution.rows(7), lambda: solution.T.rows(0):
        with pytest.raises(RuntimeError, match="changed in place after the solve"):
            read()
    assert solution.value == value
    assert (solution.rows(9) == row).all()


@pytest.mark.usefixtures("_all_are_large")
def test_an_unchanged_cost_is_read_on_every_library(xp):
    solution = otxp.sinkhorn(xp(COST), eps=0.1)
    xp.same_plan(solution.T.plan, entropic(COST, np.full(5, 0.2), B, 0.1)[0].T)


@pytest.mark.usefixtures("_all_are_large")
def test_a_cost_that_is_trained_gives_a_start_but_no_stale_gradient():
    torch = pytest.importorskip("torch")
    cost = torch.tensor(COST, requires_grad=True)
    first = otxp.sinkhorn(cost, eps=0.1)
    cost.data[0] *= 2  # torch's own count of writes misses this one.
    with pytest.raises(RuntimeError, match="changed in place after the solve"):
        first.value.backward()
    otxp.sinkhorn(cost, eps=0.1, init=first).value.backward()
    assert_same_plan(cost.grad, entropic(cost.detach().numpy(), np.full(5, 0.2), B, 0.1)[0], 1e-5)


def test_a_streamed_metric_whose_parameter_has_changed_raises():
    weights = np.ones(2)
    cloud = otxp.PointCloud(X, Y, metric=lambda x, y: abs(x[:, None] - y) @ weights, stream=True)
    solution = otxp.sinkhorn(cloud, eps=0.5)
    assert solution.T.plan.sum() == pytest.approx(1)
    weights[1] = 1.01
    with pytest.raises(RuntimeError, match="metric gives other costs"):
        solution.plan  # noqa: B018


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("n", [8, 40])
@pytest.mark.parametrize("factor", [10, 1 + 1e-9])
def test_new_points_are_refused_once_a_formed_metric_has_changed(library, n, factor):
    module, rng = pytest.importorskip(library), np.random.default_rng(0)
    x, y = (module.asarray(rng.random((size, 2))) for size in (n, 8))
    weights, a = module.asarray(np.ones(2)), np.arange(n) / np.arange(n).sum()
    x[0] = np.nan  # Padding.

    def metric(x, y):
        return (weights * (x[..., :, None, :] - 2 * y[..., None, :, :]) ** 2).sum(-1)

    solution = otxp.sinkhorn(otxp.PointCloud(x, y, metric=metric), a, eps=0.1, tol=1e-10)
    moved, back = solution.transport(), solution.T.project(np.arange(n))
    np.testing.assert_allclose(solution.transport(x[1:2]), moved[1:2])
    np.testing.assert_allclose(solution.T.project(np.arange(n), at=y), back)
    weights *= factor
    for side, points in (solution, x), (solution.T, y):
        with pytest.raises(RuntimeError, match="metric gives other costs"):
            side.transport(points[1:2])
    np.testing.assert_array_equal(solution.transport(), moved)


def test_a_metric_that_rounds_by_the_shape_of_its_input_has_not_changed():
    torch = pytest.importorskip("torch")
    x = torch.tensor(np.random.default_rng(0).random((40, 2)), dtype=torch.float32)
    solution = otxp.sinkhorn(otxp.PointCloud(x, x[:9], metric=torch.cdist), eps=0.5)
    np.testing.assert_allclose(solution.transport(x[:3]), solution.transport()[:3], atol=1e-3)


def test_a_cost_that_was_stored_beside_its_solution():
    cost = np.random.default_rng(0).random((520, 510))
    cost, solution = pickle.loads(pickle.dumps((cost, otxp.sinkhorn(cost, eps=0.5))))
    cost *= 2
    with pytest.raises(RuntimeError, match="changed in place"):
        solution.plan  # noqa: B018


def test_jax_does_not_share_numpys_memory(on_jax):
    memory = np.empty(40)
    cost = memory[-memory.ctypes.data % 64 // 8 :][:30].reshape(5, 6)  # JAX would share this one.
    cost[...] = COST
    solution = otxp.emd(cost, on_jax(np.full(5, 0.2)))
    value = float(solution.value)
    cost[...] = 0
    assert solution.value == value > 0


def test_a_padded_solution_still_starts_the_next_solve_in_the_same_buffer():
    rng = np.random.default_rng(0)
    cost, b = rng.random((600, 500)), np.r_[0, np.full(499, 1 / 499)]
    first = otxp.sinkhorn(cost, None, b, eps=0.05)
    cost += 1e-9 * rng.random(cost.shape)
    assert otxp.sinkhorn(cost, None, b, eps=0.05, init=first).n_iter == 1
    with pytest.raises(RuntimeError, match="changed in place"):
        first.g  # noqa: B018 (The potential of the empty column needs the cost.)


def outputs(solution, v):
    names = "plan marginal_a marginal_b f g value value_linear value_entropy error n_iter eps"
    found = {name: getattr(solution, name) for name in [*names.split(), "converged"]}
    found |= {name: getattr(solution, name)(v) for name in ("apply", "apply_transpose", "project")}
    if not float(solution.eps[0]):
        found |= dict(enumerate(solution.sparse_plan())) | {"assignment": solution.assignment()}
    return found


def to_host(xp, x):
    return np.array(xp.numpy(x))


@pytest.mark.parametrize("kind", ["entropic", "rho", "iters", "exact", "streamed", "grid"])
def test_writing_to_an_output_or_an_input_changes_nothing_else(xp, kind):
    if xp.library == "jax":
        pytest.skip("JAX's arrays cannot be written to")

    def writable(data):
        return np.array(data, xp.dtype) if xp.library == "numpy" else xp(data)

    inputs = a, b, eps, rho, x = [writable(v) for v in ([HALVES], [HALVES], [1], [2], [0, 1])]
    cost = {"streamed": otxp.PointCloud(x, x, stream=True), "grid": otxp.Grid(x)}.get(kind, xp(S))
    options = {"rho": {"rho": rho}, "iters": {"iters": 1}}.get(kind, {})
    exact, v = kind == "exact", writable([[1, 2]])
    solution = otxp.emd(cost, a, b) if exact else otxp.sinkhorn(cost, a, b, eps=eps, **options)
    before = {name: to_host(xp, x) for name, x in outputs(solution, v).items()}
    given = [to_host(xp, x) for x in (*inputs, v)]

    stored = ("error", "converged", "n_iter", "eps")
    for name, output in outputs(solution, v).items():
        original = xp(before[name], before[name].dtype)
        output[...] = False if name == "converged" else 7
        for other in stored:
            if other != name:
                np.testing.assert_array_equal(xp.numpy(getattr(solution, other)), before[other])
        np.testing.assert_array_equal(xp.numpy(solution.plan), before["plan"], err_msg=str(name))
        np.testing.assert_array_equal(xp.numpy(solution.f), before["f"], err_msg=str(name))
        if name in stored:
            output[...] = original
    for x, was in zip((*inputs, v), given, strict=True):
        np.testing.assert_array_equal(xp.numpy(x), was)
    for x in inputs:
        x[...] = 7
    np.testing.assert_equal({k: xp.numpy(x) for k, x in outputs(solution, v).items()}, before)


def test_a_metric_that_rounds_differently_at_each_call_has_not_changed():
    factors = iter(1 + np.finfo(float).eps * np.arange(4))

    def metric(x, y):
        return next(factors) * ((x[:, None] - y) ** 2).sum(-1)

    solution = otxp.sinkhorn(otxp.PointCloud(X, Y, metric=metric), eps=1.0, tol=1e-10)
    np.testing.assert_allclose(solution.transport(X), solution.transport(), atol=1e-9)
