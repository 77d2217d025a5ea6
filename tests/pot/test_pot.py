"""`otxp.pot` against POT itself: the same call gives the same result, unless POT's is wrong."""

import importlib
import inspect
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from scipy.special import kl_div

import otxp
import otxp.pot as shim

RNG = np.random.default_rng(0)
X, Y = RNG.random((6, 3)), RNG.random((5, 3))
# The weights have a mass of 2, since conventions for other masses than 1 differ most.
ARRAYS = {
    "x": X,
    "y": Y,
    "s": X[:, 0],
    "t": Y[:, 0],
    "a": 2 * RNG.dirichlet(np.full(6, 5)),
    "b": 2 * RNG.dirichlet(np.full(5, 5)),
    "B": 2 * RNG.dirichlet(np.full(5, 5), 3).T,
    "A": 2 * RNG.dirichlet(np.full(6, 5), 3).T,
    "M": cdist(X, Y, "sqeuclidean"),
    "c": RNG.random((6, 5)),
    "C1": cdist(X, X),
    "C2": cdist(Y, Y),
    "D": cdist(X, X) + RNG.random((6, 6)) / 2,  # It is not symmetric.
    "w": np.array([0.2, 0.3, 0.5]),
    "images": 2 * RNG.dirichlet(np.ones(20), 3).reshape(3, 4, 5),
}
ARRAYS["G0"] = np.outer(ARRAYS["a"], ARRAYS["b"]) / 2
ARRAYS["p"], ARRAYS["q"] = ARRAYS["a"] / 2, ARRAYS["b"] / 2
MODULES = [name for name in shim.__all__ if inspect.ismodule(getattr(shim, name))]


@pytest.fixture
def pot():
    return pytest.importorskip("ot")


def run(call, ot, convert=np.copy, **changed):
    names = {name: convert(x) for name, x in ARRAYS.items()} | changed
    with warnings.catch_warnings():
        if ot is not shim:
            warnings.simplefilter("ignore")
        return eval(call, names | {"ot": ot, "np": np})


def close(actual, expected, tol=1e-6):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol, equal_nan=False)


@pytest.mark.parametrize("module", ["", *MODULES])
def test_names_arguments_and_defaults_are_those_of_pot(module, pot):
    ours = importlib.import_module(f"otxp.pot.{module}".rstrip("."))
    theirs = getattr(pot, module) if module else pot
    for name in {*ours.__all__} - {*MODULES, "OTResult"}:
        found, expected = (inspect.signature(getattr(m, name)) for m in (ours, theirs))
        assert list(found.parameters.values()) == list(expected.parameters.values()), name


# One call of each function. They also run on every library.
CALLS = [
    "ot.dist(x, y)",
    "ot.unif(4, type_as=x)",
    "ot.emd(a, b, M)",
    "ot.emd2(a, b, M)",
    "ot.sinkhorn(a, b, M, 0.1)",
    "ot.sinkhorn2(a, B, M, 0.1)",
    "ot.solve(M, a, b, 0.1).value",
    "ot.solve_sample(x, y, a, b).plan",
    "ot.emd_1d(s, t, a, b)",
    "ot.emd2_1d(s, t, a, b)",
    "ot.wasserstein_1d(x, y, a, B, p=3)",
    "ot.sliced_wasserstein_distance(x, y, a, b, 7, seed=3)",
    "ot.sinkhorn_unbalanced(a, 2 * b, M, 0.1, [1.0, 0.5], c=c, stopThr=1e-9)",
    "ot.partial.partial_wasserstein(a, b, M, 1.2)",
    "ot.partial.entropic_partial_wasserstein(a, b, M, 0.1, 1.2)",
    "ot.fused_gromov_wasserstein2(M, C1, C2, p, q, alpha=0.3)",
    "ot.gromov.entropic_gromov_wasserstein(C1, C2, p, q, epsilon=0.2)",
    "ot.barycenter(A, D, 0.2, stopThr=1e-9)",
    "ot.bregman.convolutional_barycenter2d(images, 0.1, w, stopThr=1e-9)",
    "ot.lp.free_support_barycenter([x, y], [p, q], x[:4, :])",
]
VARIANTS = [
    "ot.unif(3)",
    *(f"ot.dist(x, y, {m!r})" for m in ("euclidean", "cityblock", "cosine", "correlation")),
    "ot.dist(x)",
    "ot.dist(x, y, 'chebyshev')",
    "ot.dist(x, y, 'minkowski', p=1)",
    "ot.dist(x, y, 'minkowski', p=3, w=w)",
    "ot.dist(x, y, w=w, backend='scipy')",
    "ot.dist(x, y, lambda u, v: u @ v)",
    "ot.emd([], [], M)",
    "ot.emd(list(a), list(b * (1 + 5e-7)), M, numThreads='max')",
    "ot.emd(a, 3 * b, M, check_marginals=False)",
    "ot.emd(a, b, M, log=True)[1]['u']",
    "ot.emd2(a, B, M)",
    "ot.emd2(a, b, M, return_matrix=True)[1]['G']",
    "ot.sinkhorn(a, B, M, 0.1)",
    "ot.sinkhorn(a, b, M, np.array([0.1]))",
    "ot.sinkhorn(a, b, M, 0.1, numItermax=3, stopThr=0, warn=False)",
    "ot.sinkhorn(a, b, M, 0.1, numItermax=2, stopThr=0, warn=False, warmstart=(s, t))",
    "ot.sinkhorn(a, b, M, 0.1, 'sinkhorn_stabilized', tau=10, warmstart=(s, t))",
    "ot.sinkhorn2([], [], M, 0.1, method='sinkhorn_log')",
    "ot.solve(M, a, b).potentials[1]",
    "ot.solve(M, a, b).sparse_plan.toarray()",
    "ot.solve(M, a, b, 0.1).marginal_b",
    "ot.solve(M, a, b, 0.1).sparse_plan.toarray()",
    "ot.solve(M, a, b, 0.1, reg_type='entropy').value",
    "ot.solve(M, a, b, 0.1, c, unbalanced=1.0).value_linear",
    "ot.solve(M, a, b, 0.1, c, unbalanced=1.0).potential_a",
    "ot.solve_sample(x, y, a, b, 'euclidean', 0.1).value",
    "ot.solve_sample(x, y, metric='chebyshev').value",
    "ot.solve_sample(x, y, reg=0.1, unbalanced=1.0).plan",
    "ot.solve_sample(x, y, p, q, reg=0.1, lazy=True).lazy_plan[1:4, 2:]",
    "ot.emd_1d(s, t, a, 3 * b, dense=False, check_marginals=False).toarray()",
    "ot.emd_1d(s[:, None], t[:, None], metric='cityblock')",
    "ot.emd_1d(s, t, a, b, log=True)[1]['perms_x_b']",
    "ot.emd_1d(s, t, a, b, 'minkowski', 3, log=True)[1]['cost']",
    "ot.emd_1d(s, s**2, log=True)[1]['perms_x_a'].shape",
    "ot.emd2_1d(s, t, [], [], 'euclidean')",
    "ot.wasserstein_1d(s, t)",
    "ot.wasserstein_1d(x, y, None, q)",
    "ot.sliced_wasserstein_distance(x, y, p=1, projections=A[:3], log=True)[1]['projected_emds']",
    "ot.sliced_wasserstein_distance(x, y, seed=np.random.RandomState(1))",
    "ot.unbalanced.sinkhorn_knopp_unbalanced(a, b, M, 0.1, 1.0, stopThr=1e-9)",
    "ot.sinkhorn_unbalanced(a, b, M, 0.1, (np.inf, 1.0), reg_type='entropy', stopThr=1e-9)",
    "ot.sinkhorn_unbalanced(a, B, M, 0.1, 1.0, stopThr=1e-9, log=True)[1]['logv']",
    "ot.sinkhorn_unbalanced2(a, B, M, 0.1, np.array([1.0, 2.0]), stopThr=1e-9)",
    "ot.partial.partial_wasserstein(p, q / 2, M)",
    "ot.partial.partial_wasserstein2(a, b, M, 1.2, nb_dummies=3)",
    "ot.partial.entropic_partial_wasserstein(a, 2 * b, M, 0.1, log=True)[1]['partial_w_dist']",
    "ot.partial.entropic_partial_wasserstein(a, b, M, 0.1)",
    "ot.gromov_wasserstein(C1, C2, a, b, G0=G0)",
    "ot.gromov_wasserstein2(D, C2, a, b, G0=G0)",
    "ot.fused_gromov_wasserstein(M, C1, C2, a, b, alpha=0.3, G0=G0)",
    "ot.fused_gromov_wasserstein2(M, C1, C2, a, b, alpha=0.3, G0=G0, log=True)[1]['quad_loss']",
    "ot.gromov.entropic_gromov_wasserstein2(D, C2, a, b, epsilon=0.5)",
    "ot.gromov.entropic_fused_gromov_wasserstein(M, C1, C2, alpha=0.3)",
    "ot.gromov.entropic_fused_gromov_wasserstein2(M, C1, C2, alpha=0.3)",
    "ot.barycenter(A, C1, 0.2, w, 'sinkhorn_log', stopThr=1e-9)",
]


@pytest.mark.parametrize("call", CALLS + VARIANTS)
def test_a_call_gives_what_pot_gives(call, pot):
    close(run(call, shim), run(call, pot))


@pytest.mark.long_compile
@pytest.mark.parametrize("call", CALLS)
def test_every_library(call, xp):
    """This needs no POT, so that it runs on CuPy too. The test above vouches for NumPy."""
    expected = run(call, shim)
    xp.close(run(call, shim, xp), expected, 10 * xp.tol * max(1, np.max(expected)))


@pytest.mark.parametrize(
    "call",
    [
        "ot.emd(a, b, M",
        "ot.emd2(a, b, M",
        "ot.emd2(a, b, M, return_matrix=True",
        *(f"ot.sinkhorn(a, b, M, 0.5, {method!r}" for method in shim.bregman.LOG_KEYS),
        "ot.sinkhorn2(a, B, M, 0.1",
        "ot.emd_1d(s, t, a, b",
        "ot.emd2_1d(s, t",
        "ot.sliced_wasserstein_distance(x, y",
        "ot.sinkhorn_unbalanced(a, b, M, 0.1, 1.0",
        "ot.partial.partial_wasserstein2(a, b, M, 1.0",
        "ot.partial.entropic_partial_wasserstein(a, b, M, 0.1, 1.0",
        *(f"ot.gromov.{name}({'M, ' * ('fused' in name)}C1, C2" for name in shim.gromov.__all__),
        "ot.barycenter(A, C1, 0.2",
        "ot.bregman.convolutional_barycenter2d(images, 0.1",
        "ot.lp.free_support_barycenter([x, y], [p, q], x",
    ],
)
def test_a_log_has_the_keys_and_shapes_of_pot(call, pot):
    found, expected = (run(f"{call}, log=True)", ot) for ot in (shim, pot))
    assert type(found) is type(expected)
    assert found[1].keys() == expected[1].keys()
    for key, entry in expected[1].items():
        if isinstance(entry, list):  # A history.
            assert np.shape(found[1][key]) == (1,)
        elif not isinstance(entry, tuple):
            assert np.shape(found[1][key]) == np.shape(entry), key


def test_logged_scalings_give_the_plan():
    a = ARRAYS["a"] * (np.arange(6) != 2)
    plan, log = run("ot.sinkhorn(2 * a / a.sum(), b, M, 0.1, log=True)", shim, a=a)
    close(log["u"][:, None] * np.exp(-ARRAYS["M"] / 0.1) * log["v"], plan)

    call = "ot.bregman.convolutional_barycenter2d(images, 0.1, stopThr=1e-9, log=True)"
    log = run(call, shim)[1]
    rows, columns = (np.exp(-cdist(t, t, "sqeuclidean") / 0.1) for t in map(axis, (4, 5)))
    close(log["U"] * (rows @ log["V"] @ columns), ARRAYS["images"], 1e-5)


def axis(size):
    return np.linspace(0, 1, size)[:, None]


def test_a_sparse_cost_gives_a_sparse_plan(pot):
    S = scipy.sparse.coo_array(np.where(ARRAYS["M"] < ARRAYS["M"].max(), ARRAYS["M"], 0))
    found, expected = (run("ot.emd(a, b, S)", ot, S=S) for ot in (shim, pot))
    assert type(found) is type(expected)
    close(found.toarray(), expected.toarray())


def test_the_widest_dtype_decides(pot):
    single = {name: ARRAYS[name].astype(np.float32) for name in ("a", "b", "M")}
    for call in "ot.emd(a, b, M)", "ot.sinkhorn(a, b, M, 0.1)":
        assert run(call, shim, M=single["M"]).dtype == np.float64
        assert run(call, shim, **single).dtype == np.float32
        close(run(call, shim, a=single["a"]), run(call, pot))


def test_where_pot_underflows_or_stops_early_the_answer_is_right(pot):
    exact = run("ot.emd(a, b, M)", pot)
    for call in "ot.sinkhorn(a, b, M + 1, 1e-4)", "ot.emd(a, b, M, numItermax=2)":
        assert np.abs(run(call, pot) - exact).sum() > 0.1
        close(run(call, shim), exact, 1e-4)
    call = "ot.partial.entropic_partial_wasserstein(a, b, M + 1, 1e-4, 1.2)"
    close(run(call, shim), run("ot.partial.partial_wasserstein(a, b, M, 1.2)", pot), 1e-4)


@pytest.mark.parametrize("reference", ["None", "c"])
def test_the_unbalanced_value_is_the_objective(reference, pot):
    """POT 0.9.7 gives about 0 for it, whatever the problem."""
    a, b, M = (ARRAYS[name] for name in "abM")
    call = f"ot.solve(M, a, b, 0.1, {reference}, unbalanced=0.7)"
    P, c = run(call, pot).plan, ARRAYS.get(reference, np.outer(a, b))
    penalties = kl_div(P.sum(1), a).sum() + kl_div(P.sum(0), b).sum()
    close(run(call, shim).value, np.sum(P * M) + 0.1 * kl_div(P, c).sum() + 0.7 * penalties)


def test_the_unbalanced_value_with_the_entropy(pot):
    """POT solves this one with L-BFGS, to fewer digits."""
    call = "ot.solve(M, a, b, 0.5, reg_type='entropy', unbalanced=0.7).value"
    close(run(call, shim), run(call, pot), 1e-4)


def test_a_fixed_number_of_iterations_warns():
    with pytest.warns(otxp.ConvergenceWarning, match="numItermax=3"):
        run("ot.sinkhorn(a, b, M, 0.1, numItermax=3, stopThr=0)", shim)


def test_a_failed_solve_warns_although_pot_is_silent_by_default():
    with pytest.warns(otxp.ConvergenceWarning, match="stopped at error"):
        run("ot.sinkhorn2(a, b, M, 1e-30)", shim)
    run("ot.sinkhorn2(a, b, M, 0.1, numItermax=3, stopThr=0)", shim)


def test_the_default_threshold_is_pursued_only_within_the_limit():
    assert run("ot.sinkhorn(a, b, M, 0.01, log=True)", shim)[1]["err"][0] <= 1e-9
    x, y = np.random.default_rng(0).normal(size=(2, 128, 3072))
    for limit in 5, 1000:
        plan, log = shim.sinkhorn([], [], shim.dist(x, y), 0.1, numItermax=limit, log=True)
        assert log["niter"] <= 2000
        assert np.abs(plan.sum(0) - 1 / 128).sum() + np.abs(plan.sum(1) - 1 / 128).sum() <= 1e-6


def test_a_plan_on_a_line_takes_only_sorts():
    x, y = np.random.default_rng(1).normal(size=(2, 200_000))
    plan = shim.emd_1d(x, y, dense=False)
    np.testing.assert_array_equal([plan.row, plan.col], [np.argsort(x), np.argsort(y)])


def test_a_result_can_be_pickled(pot):
    result = pickle.loads(pickle.dumps(run("ot.solve(M, a, b, 0.1)", shim)))
    close(result.plan, run("ot.sinkhorn(a, b, M, 0.1)", pot))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("ot.dist(x, y, w=w)", "w"),
        ("ot.sinkhorn(a, b, M, 0.1, unheard_of=1)", "unheard_of"),
        ("ot.sinkhorn_unbalanced(a, b, M, 0.1, 1.0, stopThr=0)", "stopThr"),
        ("ot.sinkhorn_unbalanced(a, B, M, 0.1, 1.0, c=c)", "c"),
        ("ot.partial.partial_wasserstein(a, b, M, reg_m=0.1)", "reg_m"),
        ("ot.emd2_1d(s, t, metric='minkowski', p=0.5)", "p"),
        ("ot.wasserstein_1d(x, y, return_plans=True)", "return_plans"),
        ("ot.sliced_wasserstein_distance(x, y, scaler=abs)", "scaler"),
        ("ot.gromov_wasserstein(C1, C2, loss_fun='kl_loss')", "loss_fun"),
        ("ot.gromov.entropic_gromov_wasserstein(C1, C2, solver='PPA')", "solver"),
        ("ot.lp.free_support_barycenter([x, y], [p, q], x, b=p)", "b"),
        ("ot.solve(M, unbalanced=1.0)", "unbalanced"),
        ("ot.solve(M, reg=0.1, reg_type='L2')", "reg_type"),
        ("ot.solve(M, reg=0.1, unbalanced=1.0, unbalanced_type='TV')", "unbalanced_type"),
        ("ot.solve(M, reg=0.1, c=c)", "c"),
        ("ot.solve(M, reg=0.1, grad='last_step')", "grad"),
        ("ot.solve_sample(x, y, method='lowrank')", "method"),
        ("ot.solve_sample(x, y, reg=0.1, debias=True)", "debias"),
    ],
)
def test_what_cannot_be_honoured_is_named(call, name):
    with pytest.raises(NotImplementedError, match=rf"honour {name}\b"):
        run(call, shim)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("ot.emd(a, 1.01 * b, M)", "sums to"),
        ("ot.emd2_1d(s, t, a, q)", "sum to"),
        ("ot.wasserstein_1d(s, t, a)", "sum to"),
        ("ot.emd(b, a, M)", "M has 6 rows"),
        ("ot.sinkhorn(a, b, M, w)", "reg has shape"),
        ("ot.emd_1d(x, y)", "x_a has shape"),
        ("ot.sinkhorn(a, b, M, 0.1, method='other')", "method is 'other'"),
        ("ot.sinkhorn_unbalanced(a, b, M, 0.1, w)", "reg_m has shape"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        run(call, shim)


def test_a_missing_name_is_named():
    with pytest.raises(AttributeError, match=r"'da'.*transport"):
        _ = shim.da
    with pytest.raises(AttributeError, match=r"import otxp\.pot as ot"):
        _ = otxp.emd2


DIFFERENTIABLE = [
    "ot.emd2(a, b, ot.dist(x, y))",
    "ot.sinkhorn2(a, b, ot.dist(x, y), 0.1)",
    "ot.solve_sample(x, y, a, b, reg=0.1, grad='envelope').value",
    "ot.emd2_1d(x[:, 0], t, a, b)",
    "ot.sliced_wasserstein_distance(x, y, a, b, seed=0)",
    "ot.sinkhorn_unbalanced2(a, b, ot.dist(x, y), 0.1, 1.0, c=c, stopThr=1e-10)",
    "ot.partial.entropic_partial_wasserstein(a, b, ot.dist(x, y), 0.1, 1.2)[1, 2]",
    "ot.fused_gromov_wasserstein2(ot.dist(x, y), ot.dist(x), C2, a, b, G0=a[:, None] * b / 2)",
    "ot.barycenter(A + a[:, None], ot.dist(x), 0.2, stopThr=1e-11)[0]",
]


@pytest.mark.long_compile
@pytest.mark.parametrize("call", DIFFERENTIABLE)
def test_derivatives_are_the_slopes_of_pot(call, ad64, pot):
    """The points and the weights move along one line. JAX also compiles the call."""
    moves = {"x": np.cos(X * 9), "a": np.arange(6) - 2.5}

    def along(ot, convert, step):
        moved = {name: convert(ARRAYS[name]) + step * convert(d) for name, d in moves.items()}
        return run(call, ot, convert, **moved)

    slope = (along(pot, np.copy, 1e-5) - along(pot, np.copy, -1e-5)) / 2e-5
    value, gradient = ad64.value_and_grad(lambda step: along(shim, ad64, step), 0.0)
    ad64.close(value, along(pot, np.copy, 0.0))
    ad64.close(gradient, slope, 1e-4)


@pytest.mark.parametrize(
    "call",
    [
        "ot.emd(a, b, M)",
        "ot.emd2(a, b, M, log=True)[1]['u']",
        "ot.solve(M, a, b).plan",
        "ot.solve(M, a, b, 0.1, grad='envelope').plan",
        "ot.solve(M, a, b, 0.1, grad='detach').value",
        "ot.partial.partial_wasserstein(a, b, M, 1.0)",
        "ot.gromov_wasserstein(C1, C2, a, b)",
    ],
)
def test_what_pot_hides_from_derivatives_is_hidden(call, on_torch):
    assert not run(call, shim, lambda x: on_torch(x).requires_grad_()).requires_grad
