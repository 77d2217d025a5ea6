"""What to tell someone who calls otxp as they would POT, OTT-JAX, GeomLoss, SciPy or scikit-learn.

The tables are read only after a call or a look-up has failed. The tests run every call that stands
between backticks here, so write those with the variables that the other entries use.
"""

import difflib
import inspect
import numbers
from collections.abc import Mapping, Sequence

from .._validate.costs import Form
from .._validate.sparse import is_scipy_sparse

_POINTS = "For a cost between points, pass `otxp.PointCloud(x, y, metric='euclidean')` as the cost."
_MAXIMISE = "To maximise, negate the cost: `otxp.assign(-M)`."
_DIVERGENCE = "`otxp.sinkhorn_divergence(otxp.PointCloud(x, y), a, b, eps=reg)`"
_POT = "Or keep POT's own calls: import otxp.pot as ot"
_POT_EMD = (
    "The cost comes first, and then the weights. POT's emd(a, b, M) is `otxp.emd(M, a, b).plan`, "
    f"and its emd2 is `otxp.emd(M, a, b).value`. {_POT}"
)
_POT_SINKHORN = (
    "The cost comes first, and then the weights. POT's sinkhorn(a, b, M, reg) is "
    "`otxp.sinkhorn(M, a, b, eps=reg).plan`, and its sinkhorn2 is "
    f"`otxp.sinkhorn(M, a, b, eps=reg).value_linear`. {_POT}"
)
_WEIGHTS = "The weights are keywords: `otxp.wasserstein_distance(x, y, a=a, b=b)`."
_LOSS = (
    "GeomLoss's SamplesLoss('sinkhorn', p=2, blur=blur)(a, x, b, y) is "
    "`otxp.nn.SinkhornLoss(eps=2 * blur**2)(x, y, a, b) / 2`, after import otxp.nn."
)
_GEOMETRY = (
    "OTT's geometries and problems are not accepted. Pass a matrix or otxp's own cost, and eps to "
    "the solver: `otxp.sinkhorn(otxp.PointCloud(x, y), a, b, eps=reg)`."
)

# The argument orders of other libraries, by our function's name. A key describes the first
# arguments as `_kind` does, mostly by their numbers of axes. No correct call may begin like that.
_DIVERGENCE_ORDERS: dict[tuple[object, ...], str] = {
    (1, 1, 2): "The cost comes first, and then the weights: "
    "`otxp.sinkhorn_divergence(M, a, b, eps=reg)`.",
    (2, 2, 0): f"The points go into one cost, and eps by keyword: {_DIVERGENCE}.",
    (1, 2, 1, 2): f"The points go into one cost, before their weights: {_DIVERGENCE}.",
    ("class",): f"Build the cost from the points first: {_DIVERGENCE}.",
    ("ott",): _GEOMETRY,
}
ORDERS: dict[str, dict[tuple[object, ...], str]] = {
    "emd": {
        (1, 1, 2): _POT_EMD,
        (1, 1, "sparse"): _POT_EMD,
        (1, 1, "cost"): _POT_EMD,
        (1, 2, 2): "The cost comes first, and a batch of weights has one in each row. POT's "
        "emd2(a, B, M) is `otxp.emd(M, a, B.T).value`.",
        (2, 2, 1, 1): "The points go into one cost: `otxp.emd(otxp.PointCloud(x, y), a, b)`.",
        ("ott",): _GEOMETRY,
    },
    "sinkhorn": {
        (1, 1, 2): _POT_SINKHORN,
        (1, 1, "sparse"): _POT_SINKHORN,
        (1, 1, "cost"): _POT_SINKHORN,
        (2, 1, 1, 0): "The regularisation is a keyword: `otxp.sinkhorn(M, a, b, eps=reg)`.",
        (1, 2, 2): "The cost comes first, and a batch of weights has one in each row. POT's "
        "sinkhorn2(a, B, M, reg) is `otxp.sinkhorn(M, a, B.T, eps=reg).value_linear`.",
        (2, 2, 0): "Points go into one cost: `otxp.sinkhorn(otxp.PointCloud(x, y), eps=reg)`.",
        (2, 2, 1, 1): "The points go into one cost: "
        "`otxp.sinkhorn(otxp.PointCloud(x, y), a, b, eps=reg)`.",
        ("ott",): _GEOMETRY,
    },
    "sinkhorn_divergence": _DIVERGENCE_ORDERS,
    "debiased_sinkhorn": _DIVERGENCE_ORDERS,
    "assign": {
        (2, 0): _MAXIMISE,
        (2, 2): "The points go into one cost: `otxp.assign(otxp.PointCloud(x, y))`.",
    },
    "Sparse": {("sparse",): "A SciPy matrix needs no wrapping: `otxp.emd(S)`."},
    "wasserstein_distance": {
        (1, 1, 1, 1): _WEIGHTS,
        (2, 2, 1, 1): _WEIGHTS,
        (1, 1, 2): "This takes points. For histograms and a cost, call `otxp.emd(M, a, b).value`.",
    },
    "barycenter": {
        (2, 2, 0): "The cost comes first, and each histogram is a row. POT's barycenter(A, M, reg) "
        "is `otxp.barycenter(M, A.T, eps=reg, debias=False)`.",
        (3, 0): "Images need a Grid for their cost. POT's convolutional_barycenter2d(images, reg) "
        "is `otxp.barycenter(otxp.Grid(*[np.linspace(0, 1, n) for n in images.shape[1:]]), "
        "images, eps=reg, debias=False)`.",
    },
    "free_barycenter": {
        (3, 2, 2): "POT's free_support_barycenter([x, y], [a, b], x) is "
        "`otxp.free_barycenter([x, y], a=[a, b], init=x)`.",
    },
    "gaussian_transport": {
        (1, 1, 2, 2): "Each mean is followed by its covariance. POT's "
        "bures_wasserstein_distance(ms, mt, Cs, Ct) is "
        "`otxp.gaussian_transport(ms, Cs, mt, Ct).distance`.",
    },
    "gromov_wasserstein": {
        (2, 2, 2, 1, 1): "POT's fused_gromov_wasserstein(M, C1, C2, a, b) is "
        "`otxp.gromov_wasserstein(C1, C2, a, b, cost=M, eps=0).plan`.",
    },
    "SinkhornLoss": {("str",): _LOSS},
    "SinkhornLoss.forward": {(1, 2, 1, 2): _LOSS, (2, 3, 2, 3): _LOSS},
}

# Our keywords, and what other libraries call them.
KEYWORDS = {
    "eps": "reg epsilon reg_e regularization_strength",
    "rho": "reg_m reg_marginals unbalanced",
    "mass": "m",
    "relative": "relative_epsilon",
    "tol": "stopThr threshold tolerance tol_rel tol_abs",
    "max_iter": "numItermax max_iterations maxiter",
    "iters": "n_iter niter num_iters",
    "init": "warmstart potentials_init plan_init G0 X_init",
    "progress": "verbose",
    "cost": "M C cost_matrix geom",
    "a": "u_weights sample_weight weights measures_weights",
    "b": "v_weights",
    "x": "u_values X X_s X_a Xs inputs values",
    "y": "v_values Y X_t X_b Xt",
    "cx": "C1 Ca",
    "cy": "C2 Cb",
    "metric": "cost_fn",
    "directions": "n_projections n_proj projections",
    "seed": "random_state rng key",
    "rng": "random_state seed key generator",
    "axis": "dim",
    "targets": "num_targets",
    "squash": "squashing_fun",
    "k": "topk",
    "size": "n_samples k",
    "columns": "col cols",
    "rows": "row",
    "values": "data",
}

# For a keyword that a function lacks under any name. A key may begin with the function's name.
ABSENT_KEYWORDS = {
    "eps": "It is an option of the entropic solvers, as in `otxp.sinkhorn(M, a, b, eps=reg)`.",
    "rho": "For unbalanced transport, call `otxp.sinkhorn(M, a, b, eps=reg, rho=1.0)`.",
    "mass": "For partial transport, call `otxp.emd(M, a, b, mass=0.5)` or sinkhorn.",
    "a": "Weights go to the solver, as in `otxp.sinkhorn(otxp.PointCloud(x, y), a, b)`.",
    "metric": f"{_POINTS} For a Wasserstein distance with that metric, read the value of otxp.emd.",
    "p": f"{_POINTS} The default metric is the squared distance.",
    "maximize": _MAXIMISE,
    "k": "For the k largest values, call `otxp.soft_topk_mask(s, 2)`.",
    "method": "There is only one method. Leave it out.",
    "lse_mode": "The solver is stable at every eps. Leave it out.",
    "log": "Leave it out. A solution always has the potentials f and g, error and n_iter.",
    "blur": "For squared distances, pass eps=2 * blur**2, and halve the value.",
    "reach": "For squared distances, pass rho=2 * reach**2.",
    "scaling": "Annealing is automatic, and tol= sets the accuracy. Leave it out.",
    "backend": "Your arrays decide the library. To save memory, pass stream=True to a PointCloud.",
    "tau_a": "Pass rho=(rho_a, rho_b), each eps * tau / (1 - tau), or inf for a tau of 1.",
    "tau_b": "Pass rho=(rho_a, rho_b), each eps * tau / (1 - tau), or inf for a tau of 1.",
    "batch_size": "To compute costs in blocks, pass `otxp.PointCloud(x, y, stream=True)`.",
    "lazy": "To compute costs in blocks, pass `otxp.PointCloud(x, y, stream=True)`.",
    "scale_cost": "Scale eps instead: `otxp.sinkhorn(M, eps=reg, relative='max')`.",
    "debias": "The divergence is debiased, and `otxp.sinkhorn(M, a, b, eps=reg).value` is not.",
    "loss_fun": "The loss is always the squared difference. Leave it out.",
    "n_jobs": "All cores are used. To limit them, set OMP_NUM_THREADS.",
    "numThreads": "All cores are used. To limit them, set OMP_NUM_THREADS.",
    "grid_size": "Pass the coordinates of each axis: `otxp.Grid(np.arange(3), np.arange(4))`.",
    "Grid.x": "Pass each axis as an argument of its own: `otxp.Grid(np.arange(3), np.arange(4))`.",
    "SinkhornLoss.p": "The default is GeomLoss's p=2. For its p=1, pass metric='euclidean'.",
    "gromov_wasserstein.p": "Call it a.",
    "gromov_wasserstein.q": "Call it b.",
    "barycenter.A": "Call it measures, and transpose it: each histogram is a row.",
    "Solution.apply.axis": "apply(v) is P @ v, and apply_transpose(u) is P.T @ u.",
    "soft_rank.regularization": "For torchsort's projection, pass method='isotonic', squash=None.",
    "soft_sort.regularization": "For torchsort's projection, pass method='isotonic', squash=None.",
}

# Other libraries' functions, classes and modules, separated by spaces.
FUNCTIONS = {
    "emd2": f"Call `otxp.emd(M, a, b).value`. {_POT}",
    "sinkhorn2": f"Call `otxp.sinkhorn(M, a, b, eps=reg).value_linear`. {_POT}",
    "solve solve_batch lp bregman solvers linear Sinkhorn LinearProblem Geometry geometry": (
        "Call `otxp.emd(M, a, b)` or `otxp.sinkhorn(M, a, b, eps=reg)`."
    ),
    "sinkhorn_log sinkhorn_knopp sinkhorn_stabilized sinkhorn_epsilon_scaling greenkhorn": (
        "Call `otxp.sinkhorn(M, a, b, eps=reg).plan`. It is stable at every eps."
    ),
    "solve_sample empirical_sinkhorn": "Call `otxp.sinkhorn(otxp.PointCloud(x, y), eps=reg)`.",
    "dist": "Call `otxp.PointCloud(x, y).matrix()`, which has squared distances, as in POT.",
    "cdist pairwise_distances": "Call `otxp.PointCloud(x, y, metric='euclidean').matrix()`.",
    "unif": f"Leave the weights out, and they are uniform: `otxp.emd(M)`. {_POT}",
    "unbalanced sinkhorn_unbalanced sinkhorn_unbalanced2": (
        "Call `otxp.sinkhorn(M, a, b, eps=reg, rho=1.0)`, where rho is POT's reg_m."
    ),
    "partial partial_wasserstein partial_wasserstein2": "Call `otxp.emd(M, a, b, mass=0.5)`.",
    "emd_1d": "Call `otxp.emd(otxp.PointCloud(s, t)).plan`.",
    "emd2_1d wasserstein_1d": "Call `otxp.wasserstein_distance(s, t, p=2) ** 2`, for p = 2.",
    "wasserstein wasserstein_distance_nd": "Call `otxp.wasserstein_distance(x, y, a=a, b=b)`.",
    "wasserstein_circle": "Call `otxp.wasserstein_distance(s, t, period=1)`.",
    "sliced sliced_wasserstein": "Call `otxp.sliced_wasserstein_distance(x, y)`.",
    "empirical_sinkhorn_divergence sinkdiv": f"Call {_DIVERGENCE}.",
    "SamplesLoss SinkhornLoss": _LOSS,
    "gromov gromov_wasserstein2 entropic_gromov_wasserstein solve_gromov": (
        "Call `otxp.gromov_wasserstein(C1, C2, a, b, eps=0).value`, or with a positive eps."
    ),
    "fused_gromov_wasserstein fused_gromov_wasserstein2": (
        "Call `otxp.gromov_wasserstein(C1, C2, a, b, cost=M, alpha=0.5, eps=0)`."
    ),
    "partial_gromov_wasserstein entropic_partial_gromov_wasserstein": (
        "Call `otxp.gromov_wasserstein(C1, C2, a, b, mass=0.5, eps=0)`, or with a positive eps."
    ),
    "gromov_barycenters entropic_gromov_barycenters": (
        "Call `otxp.gromov_barycenter([C1, C2], size=3, a=[a, b])`, where size is POT's N."
    ),
    "barycenter_debiased convolutional_barycenter2d": (
        "Call `otxp.barycenter(M, A.T, eps=reg)`, with a Grid for the cost of images."
    ),
    "free_support_barycenter": "Call `otxp.free_barycenter([x, y], a=[a, b], init=x)`.",
    "gaussian bures_wasserstein_distance bures_wasserstein_mapping": (
        "Call `otxp.gaussian_transport(ms, Cs, mt, Ct)`, and read distance, or matrix and offset."
    ),
    "bures_wasserstein_barycenter": "Call `otxp.gaussian_barycenter([ms, mt], [Cs, Ct])`.",
    "barycenter_unbalanced": "Call `otxp.barycenter(M, A.T, eps=reg, rho=1.0, debias=False)`.",
    "da SinkhornTransport EMDTransport": (
        "There are no estimators. To move points, call "
        "`otxp.sinkhorn(otxp.PointCloud(x, y), eps=reg).transport(x)`."
    ),
    "linear_sum_assignment hungarian lapjv": (
        "Call `otxp.assign(M)`. It returns one array, with each row's column or -1."
    ),
    "rank ranks rankdata argsort": "Call `otxp.soft_rank(s)`, with eps=0 for exact ranks.",
    "sort": "Call `otxp.soft_sort(s)`.",
    "quantile": "Call `otxp.soft_quantile(s, 0.5)`.",
    "topk topk_mask top_k": "Call `otxp.soft_topk_mask(s, 2)`.",
    "nn": "Import it by name: import otxp.nn",
    "plot": "Import it by name: import otxp.plot",
    "pot": "Import it by name: import otxp.pot as ot",
}

# What other libraries call the members of their results, by the name of our class.
ATTRIBUTES = {
    "Solution": {
        "matrix coupling coupling_ G gamma P dense_plan toarray todense": "Use `solution.plan`.",
        "lazy_plan": "Use `solution.apply(b)`, which does not form the plan.",
        "reg_ot_cost ent_reg_cost kl_reg_cost reg_gw_cost dual_cost loss fun": (
            "Use `solution.value`, which includes the entropy."
        ),
        "primal_cost cost distance": "Use `solution.value_linear`, the transport cost.",
        "value_quad": "Use value_quadratic.",
        "potentials potential_a potential_b dual duals alpha beta": (
            "Use `solution.f` and `solution.g`."
        ),
        "u v scalings": "Use the potentials: the plan is a b exp((f + g - C) / eps).",
        "a b marginal marginals": "Use `solution.marginal_a` and `solution.marginal_b`.",
        "transport_mass": "Use `solution.mass`.",
        "n_iters niter nit n_iter_": "Use `solution.n_iter`.",
        "errors err": "No history is kept. `solution.error` is the final error.",
        "success status log": "Use `solution.converged`, `solution.error` and `solution.n_iter`.",
        "epsilon reg geom": "The regularisation is `solution.eps`.",
        "to_dual_potentials transform predict": "To move points, call `solution.transport(x)`.",
        "inverse_transform": "To move target points back, call `solution.T.transport(y)`.",
    },
    "Divergence": {
        "divergence loss": "Use `divergence.value`.",
        "plan potentials f g n_iter": "Each of the three solutions has it: `divergence.across`.",
    },
    "GaussianTransport": {
        "A b": "The map is `x @ gaussians.matrix + gaussians.offset`.",
        "transform predict": "To move points, call `gaussians.transport(x)`.",
        "value": "Use `gaussians.distance`, which is not squared.",
    },
}
# The members of arrays that someone may look for on a result or a cost.
ARRAY_ATTRIBUTES = (
    "shape ndim dtype sum mean max min argmax dot round reshape item tolist numpy cpu detach "
    "backward cost_matrix"
)


def for_call(
    name: str, signature: inspect.Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> str | None:
    """A message for a call that has failed, or None if the tables and the signature find no cause.

    ``name`` is that of the function, and ``args`` are without ``self``.
    """
    parameters = signature.parameters
    unknown = {key: x for key, x in kwargs.items() if key not in parameters}
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        unknown = {}
    # An array under a foreign name, as in emd(a, b, M=M), counts as the next argument.
    kinds = (*map(_kind, args), *filter(None, map(_kind, unknown.values())))
    lines = [text for start, text in ORDERS.get(name, {}).items() if kinds[: len(start)] == start]
    lines += [for_keyword(name, key, list(parameters)) for key in unknown]
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        lines = lines or [_for_positions(name, signature, len(args)) or f"{name}: {error}."]
        lines.append(f"The signature is {name}{signature}.")
    return "\n".join(lines) or None


def _kind(x: object) -> object:
    """An argument's number of axes, or a word for what else it is."""
    if isinstance(x, type):
        return "class"
    if isinstance(x, str):
        return "str"
    if isinstance(x, Form):
        return "cost"
    if is_scipy_sparse(x):
        return "sparse"
    if type(x).__module__.partition(".")[0] == "ott":
        return "ott"
    if isinstance(x, list | tuple):
        inner = _kind(x[0]) if x else 0
        return inner + 1 if isinstance(inner, int) else None
    return 0 if isinstance(x, numbers.Number) else getattr(x, "ndim", None)


def for_keyword(name: str, key: str, parameters: list[str]) -> str:
    """The message for a keyword that is not among the ``parameters`` of the function ``name``."""
    ours = [word for word, theirs in KEYWORDS.items() if key in theirs.split()]
    advice = [ABSENT_KEYWORDS.get(f"{name}.{key}")]
    advice += [f"Call it {word}." for word in ours if word in parameters]
    advice += [ABSENT_KEYWORDS.get(word) for word in (key, *ours)]
    similar = difflib.get_close_matches(key, parameters, n=1, cutoff=0.75)
    advice += [f"Did you mean {word}?" for word in similar]
    return f"{name} has no argument {key}. " + next(filter(None, advice), "Leave it out.")


def _for_positions(name: str, signature: inspect.Signature, given: int) -> str | None:
    """The message for too many positional arguments, if keywords could take them."""
    parameters = signature.parameters.values()
    by_position = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    by_keyword = any(p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters)
    if given <= len(by_position) or not by_keyword:
        return None
    if not by_position:
        return f"{name} takes its arguments by keyword."
    return f"{name} takes only {', '.join(by_position)} by position. Pass the others by keyword."


def for_name(name: str, table: Mapping[str, str]) -> str | None:
    """The entry of `FUNCTIONS`, or of a table in `ATTRIBUTES`, for a name that was not found."""
    return next((text for names, text in table.items() if name in names.split()), None)
