"""otxp at a prompt, and in the hands of someone who knows another library but not the manual."""

import inspect
import pydoc
import re
import typing
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import otxp
from otxp._api import advice

RNG = np.random.default_rng(0)
X, Y = RNG.random((4, 2)), RNG.random((3, 2))
COST = cdist(X, Y, "sqeuclidean")
CLASSES = otxp.Solution, otxp.Divergence, otxp.GaussianTransport
CLASSES += otxp.PointCloud, otxp.Grid, otxp.Sparse


@pytest.fixture(scope="module")
def names():
    """The variables that the calls below, and those in the advice, are written with."""
    cloud, ms, mt = otxp.PointCloud(X, Y), X[0], Y[0]
    return {
        "np": np,
        "otxp": otxp,
        "x": X,
        "y": Y,
        "s": X[:, 0],
        "t": Y[:, 0],
        "a": np.full(4, 1 / 4),
        "b": np.full(3, 1 / 3),
        "A": RNG.dirichlet(np.ones(4), 2).T,
        "B": np.full((3, 2), 1 / 3),
        "M": COST,
        "S": scipy.sparse.csr_array(COST[:3]),
        "C1": cdist(X, X),
        "C2": cdist(Y, Y),
        "images": RNG.random((2, 3, 3)),
        "ms": ms,
        "mt": mt,
        "Cs": X.T @ X,
        "Ct": Y.T @ Y,
        "reg": 0.1,
        "blur": 0.3,
        "solution": otxp.sinkhorn(cloud, eps=0.1),
        "divergence": otxp.debiased_sinkhorn(cloud, eps=0.1),
        "gaussians": otxp.gaussian_transport(ms, X.T @ X, mt, Y.T @ Y),
    }


def with_tensors(names):
    torch = pytest.importorskip("torch")
    pytest.importorskip("otxp.nn")
    return names | {name: torch.tensor(names[name]) for name in "xyabs"}


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+(\.dev\d+)?", otxp.__version__)


@pytest.mark.parametrize("module", ["otxp", "otxp.nn", "otxp.plot"])
def test_every_signature_is_short_and_keeps_its_types(module):
    module = pytest.importorskip(module)
    public = [getattr(module, name) for name in module.__all__]
    public = [x for x in public if not (inspect.isclass(x) and issubclass(x, Exception))]
    for kind in filter(inspect.isclass, list(public)):
        public += [x for name, x in vars(kind).items() if inspect.isfunction(x) and name[0] != "_"]
    for thing in public:
        assert len(str(inspect.signature(thing))) < 3 * 80, thing
        assert not any(name.startswith("_") for name in inspect.signature(thing).parameters)
        if inspect.isfunction(thing):
            expected = {*inspect.signature(thing).parameters, "return"} - {"self"}
            assert typing.get_type_hints(thing).keys() == expected
    assert {name for name in dir(module) if not name.endswith("__")} <= {
        *module.__all__,
        *("nn", "plot", "pot"),
    }


def test_help_opens_with_the_plain_signature():
    assert pydoc.plaintext.document(otxp.emd).startswith(
        "emd(cost, a=None, b=None, *, mass=None, method='auto')\n"
    )


def test_dir_lists_only_documented_members(names):
    things = [names[name] for name in ("solution", "divergence", "gaussians")]
    things += [otxp.PointCloud(X), otxp.Grid([0, 1]), otxp.Sparse([0], [0], [1.0], (1, 1))]
    for thing, kind in zip(things, CLASSES, strict=True):
        listed = {name for name in dir(thing) + dir(kind) if not name.endswith("__")}
        in_docstring = set(re.findall(r"\w+", kind.__doc__))
        own = {k for k, x in vars(kind).items() if inspect.isfunction(x) or isinstance(x, property)}
        own = {name for name in own if not name.startswith("_")}
        assert own <= listed <= own | in_docstring
    assert {"plan", "error", "top_k"} <= set(dir(names["solution"]))


@pytest.mark.long_compile
def test_the_repr_shows_a_mass_that_the_weights_do_not_tell(xp):
    assert "mass=" not in repr(otxp.sinkhorn(xp([[1.0]]), eps=1, iters=1))
    # For one pair the mass is exp(-C / (2 rho + eps)).
    assert "mass=0.368" in repr(otxp.sinkhorn(xp([[3.0]]), eps=1, rho=1))
    assert "mass=[0.25 0.5]" in repr(otxp.emd(xp(COST), mass=xp([0.25, 0.5])).T)


def test_the_repr_shows_no_small_number_as_zero():
    text = repr(otxp.sinkhorn(COST, eps=4e-4, mass=1.23e-4))
    assert "eps=0.0004," in text
    assert "mass=0.000123)" in text


def test_the_repr_needs_no_cost_and_no_values(monkeypatch):
    monkeypatch.setattr("otxp._core.checksum.COPIED_UP_TO", 0)
    solution = otxp.sinkhorn(cost := COST.copy(), eps=0.1, rho=1, iters=2)
    before = repr(solution)
    cost[...] = np.nan
    assert "mass=" in before
    assert repr(solution) == before
    jax = pytest.importorskip("jax")

    def traced(cost):
        assert repr(otxp.sinkhorn(cost, eps=0.1, rho=1, iters=1)).startswith("Solution(shape=")

    jax.eval_shape(traced, COST.astype(np.float32))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        # POT.
        ("otxp.emd(a, b, M)", "otxp.emd(M, a, b).plan"),
        ("otxp.emd([], [], M)", "otxp.emd(M, a, b).plan"),
        ("otxp.emd(a, b, S)", "otxp.emd(M, a, b).plan"),
        ("otxp.emd(a, b, otxp.PointCloud(x, y))", "The cost comes first"),
        ("otxp.emd(a, b, M=M)", "otxp.emd(M, a, b).plan"),
        ("otxp.emd(M, [], [])", "None for uniform"),
        ("otxp.emd(M, a, b, reg=0.1)", "otxp.sinkhorn(M, a, b, eps=reg)"),
        ("otxp.emd(x, y, a, b)", "otxp.PointCloud(x, y), a, b"),
        ("otxp.emd(x, y, metric='euclidean')", "otxp.PointCloud(x, y, metric="),
        ("otxp.sinkhorn(a, b, M, 0.1)", "otxp.sinkhorn(M, a, b, eps=reg).plan"),
        ("otxp.sinkhorn(a, B, M, reg=0.1)", "otxp.sinkhorn(M, a, B.T, eps=reg)"),
        ("otxp.sinkhorn(M, a, b, 0.1)", "otxp.sinkhorn(M, a, b, eps=reg)"),
        ("otxp.sinkhorn(M, reg=0.1, numItermax=9)", "Call it eps.\nsinkhorn has no argument numI"),
        ("otxp.sinkhorn(M, log=True)", "potentials f and g"),
        ("otxp.barycenter(A, C1, 0.1)", "otxp.barycenter(M, A.T, eps=reg"),
        ("otxp.barycenter(A, C1, eps=0.1)", "otxp.barycenter(M, A.T)"),
        ("otxp.barycenter(images, 0.1)", "otxp.Grid"),
        ("otxp.free_barycenter([x, y], [a, b], x)", "a=[a, b], init=x"),
        ("otxp.gaussian_transport(ms, mt, Cs, Ct)", "(ms, Cs, mt, Ct)"),
        ("otxp.gromov_wasserstein(M, C1, C2, a, b)", "cost=M"),
        ("otxp.gromov_wasserstein(C1, C2, p=a)", "Call it a."),
        ("otxp.sliced_wasserstein_distance(x, y, n_projections=5)", "Call it directions."),
        ("otxp.emd2", "otxp.emd(M, a, b).value"),
        ("M * solution", "plan is the matrix"),
        ("solution * M", "plan is the matrix"),
        ("solution.sum()", "plan is the matrix"),
        ("solution[0]", "plan is the matrix"),
        # OTT.
        ("otxp.PointCloud(x, y, epsilon=0.1)", "eps=reg"),
        ("otxp.Grid(grid_size=(3, 4))", "np.arange(3)"),
        ("otxp.sinkhorn_divergence(otxp.PointCloud, x, y)", "Build the cost from the points"),
        ("solution.matrix", "solution.plan"),
        ("solution.reg_ot_cost", "solution.value"),
        ("solution.apply(b, axis=1)", "apply_transpose"),
        ("float(divergence)", "Read its value"),
        # GeomLoss.
        ("otxp.sinkhorn_divergence(a, x, b, y)", "otxp.PointCloud(x, y), a, b"),
        ("otxp.nn.SinkhornLoss('sinkhorn', p=2)", "eps=2 * blur**2"),
        ("otxp.nn.SinkhornLoss(blur=0.05)", "eps=2 * blur**2"),
        ("otxp.nn.SinkhornLoss()(a, x, b, y)", "(x, y, a, b)"),
        # SciPy and scikit-learn.
        ("otxp.assign(M, maximize=True)", "otxp.assign(-M)"),
        ("otxp.Sparse(S)", "otxp.emd(S)"),
        ("otxp.wasserstein_distance(s, t, a, b)", "a=a, b=b"),
        ("otxp.wasserstein_distance(s, t, u_weights=a)", "Call it a."),
        ("solution.sample(3, random_state=0)", "Call it rng."),
        ("solution.transform", "solution.transport(x)"),
        # Slips of one's own.
        ("otxp.sinkhorn(M, max_iters=9)", "Did you mean max_iter?"),
        ("otxp.soft_rank(s, 0.1)", "by keyword.\nThe signature is soft_rank(x, *, descending"),
        ("otxp.soft_topk_mask(s)", "missing a required argument: 'k'"),
        ("solution.sparse_plan()", "top_k(k)"),
        ("solution.value_quadratic", "needs a solution of otxp.gromov_wasserstein"),
    ],
)
def test_a_habit_from_elsewhere_gets_advice(call, words, names):
    with pytest.raises((TypeError, ValueError, AttributeError), match=re.escape(words)):
        eval(call, with_tensors(names) if "otxp.nn" in call else dict(names))


def test_a_geometry_of_ott_gets_advice():
    geometry = type("PointCloud", (), {"__module__": "ott.geometry.pointcloud"})()
    with pytest.raises(TypeError, match=r"OTT's geometries.*otxp\.PointCloud"):
        otxp.sinkhorn(geometry)


def texts_in(table):
    for entry in table.values():
        yield from texts_in(entry) if isinstance(entry, dict) else [entry]


TABLES = advice.ORDERS, advice.ABSENT_KEYWORDS, advice.FUNCTIONS, advice.ATTRIBUTES
ADVISED = {
    call for table in TABLES for text in texts_in(table) for call in re.findall("`(.*?)`", text)
}


@pytest.mark.parametrize("call", sorted(ADVISED))
def test_every_call_in_the_advice_works(call, names):
    variables = with_tensors(names) if "otxp.nn" in call else dict(names)
    if call.startswith(("otxp.barycenter(M", "otxp.sinkhorn_divergence(M")):  # One support.
        variables |= {"M": names["C1"], "b": names["a"]}
    assert eval(call, variables) is not None


def test_the_advice_is_about_names_that_are_ours_or_absent(names):
    callables = [getattr(otxp, name) for name in otxp.__all__ if "Error" not in name]
    callables = [x for x in callables if x is not otxp.ConvergenceWarning]
    signatures = map(inspect.signature, [*callables, otxp.Solution.sample])
    assert advice.KEYWORDS.keys() <= {name for x in signatures for name in x.parameters}
    assert not set(" ".join(advice.FUNCTIONS).split()) & set(otxp.__all__)
    for thing in names["solution"], names["divergence"], names["gaussians"]:
        table = advice.ATTRIBUTES[type(thing).__name__]
        assert not any(map(partial(hasattr, thing), " ".join(table).split()))


def test_an_error_without_advice_is_left_as_it_is():
    def metric(x, y):
        raise TypeError("in the metric")

    with pytest.raises(TypeError, match=r"^in the metric$") as caught:
        otxp.sinkhorn(otxp.PointCloud(X, Y, metric=metric))
    assert caught.traceback[-1].name == "metric"


def test_results_can_be_kept_in_arrays_of_objects_and_in_tables(names):
    solution = names["solution"]
    assert np.array([solution, solution], dtype=object)[1] is solution
    assert not np.iterable(solution)
    frame = pytest.importorskip("pandas").DataFrame([{"run": solution}])
    frame.loc[0, "run"] = solution
    assert frame["run"][0] is solution


def test_a_solution_is_immutable_and_prints_briefly(xp64):
    solution = otxp.sinkhorn(xp64(1 - np.eye(2)), eps=1)
    with pytest.raises(AttributeError):
        solution.error = 0
    assert re.match(r"Solution\(shape=\(2, 2\).*converged=True", repr(solution), re.DOTALL)
    assert len(repr(otxp.sinkhorn(np.ones((50, 50, 2, 2)))).splitlines()) < 8
    with pytest.raises(ValueError, match=r"v has shape \(3,\)"):
        solution.apply([1, 2, 3])


@pytest.mark.parametrize(("name", "metric"), [("dist", "sqeuclidean"), ("cdist", "euclidean")])
def test_advice_for_a_matrix_of_distances_keeps_the_peers_default_metric(name, metric):
    with pytest.raises(AttributeError) as caught:
        getattr(otxp, name)
    call = str(caught.value).split("`")[1]
    np.testing.assert_allclose(eval(call, {"otxp": otxp, "x": X, "y": Y}), cdist(X, Y, metric))


def test_a_function_that_a_module_of_the_pot_shim_lacks_gets_advice():
    import otxp.pot

    with pytest.raises(AttributeError, match=r"otxp\.barycenter"):
        otxp.pot.bregman.barycenter_debiased  # noqa: B018
