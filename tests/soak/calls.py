"""A case as a call of otxp's public API: from arrays by name to outputs by name."""

import contextlib
import importlib
import math
import warnings

import array_api_compat
import numpy as np
import scipy.sparse

import otxp

STATUS = ["error", "converged", "n_iter", "eps"]
FIELDS = ["plan", "f", "g", "marginal_a", "marginal_b", "value", "value_linear", "value_entropy"]


def call(case, arrays):
    return CALLS.get(case.function, _operator)(case, arrays)


def uphill(x, y):
    """A user's metric, which is not symmetric."""
    xp = array_api_compat.array_namespace(x)
    steps = x[..., :, None, :] - y[..., None, :, :]
    return xp.sum(steps * steps + xp.where(steps > 0, steps, 0 * steps) ** 2, axis=-1)


def _cloud_options(case):
    metric = case.how["metric"]
    return {"metric": uphill if metric == "uphill" else metric, "stream": case.how["stream"]}


def _cost(case, arrays):
    if case.kind == "grid":
        return otxp.Grid(*(arrays[name] for name in sorted(arrays) if name.startswith("axis")))
    if case.kind == "cloud":
        return otxp.PointCloud(arrays["x"], arrays["y"], **_cloud_options(case))
    return _sparse(case, arrays["cost"]) if case.how.get("sparse") else arrays["cost"]


def _sparse(case, matrix):
    """The pairs that some problem of the batch allows, in any order."""
    xp, (n, m) = array_api_compat.array_namespace(matrix), matrix.shape[-2:]
    stored = np.flatnonzero(np.any([p["cost"] != math.inf for p in case.problems], axis=0))
    stored = np.random.default_rng(case.number).permutation(stored)
    index = xp.asarray(stored, device=array_api_compat.device(matrix))
    values = xp.take(xp.reshape(matrix, (*matrix.shape[:-2], n * m)), index, axis=-1)
    return otxp.Sparse(index // m, index % m, values, (n, m))


def _problem(case, arrays):
    return _cost(case, arrays), arrays.get("a"), arrays.get("b")


def _entropic_options(case, arrays):
    rho = arrays.get("rho")
    sides = {"each": (rho, arrays.get("rho2")), "rows": (rho, math.inf), "columns": (math.inf, rho)}
    return case.options | {"eps": arrays.get("eps"), "rho": sides.get(case.how["rho"], rho)}


def _init(case, arrays, options):
    """Potentials from nowhere, from this very problem, or from one that is far from it."""
    kind = case.how.get("init")
    if kind in (None, "noise"):
        return kind and (arrays["f0"], arrays["g0"])
    if kind == "stale" and case.kind == "matrix":
        arrays = arrays | {"cost": 30 * arrays["cost"]}
    elif kind == "stale" and case.kind == "cloud":
        arrays = arrays | {"x": arrays["x"] + 5}
    elif kind == "stale":
        arrays = arrays | {"a": arrays["b"], "b": arrays["a"]}
    options = options | {"warn": False, "progress": False, "max_iter": 100}
    return otxp.sinkhorn(*_problem(case, arrays), **options)


def _members(case, arrays, solution):
    def read():
        return {name: getattr(solution, name) for name in STATUS + FIELDS} | {
            "log_plan": solution.log_plan,
            "apply": solution.apply(arrays["v"]),
            "apply_transpose": solution.apply_transpose(arrays["u"]),
            "project": solution.project(arrays["v"]),
        }

    outputs = read()
    if case.form is None and not case.gradient and case.number % 3 == 0:
        with contextlib.suppress(UserWarning), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*compute streamed costs again")
            outputs |= _selections(case, arrays, solution)
    if case.how["overwrite_outputs"] and not case.gradient:
        # Writing to an output must change no other, so the ones to be judged are read afterwards.
        for name, x in outputs.items():
            if name not in STATUS and not isinstance(x, np.generic):
                with contextlib.suppress(ValueError):  # It may be read-only.
                    x[...] = 0
        outputs = read()
    return outputs


def _selections(case, arrays, solution):
    found = {
        "mass": solution.mass,
        "last row": solution.rows(-1),
        "first column": solution.T.rows(0),
    }
    layouts = (x.shape[len(case.batch) :] for x in (solution.f, solution.g))
    rows, columns = (np.arange(math.prod(shape)).reshape(shape) for shape in layouts)
    found["table"] = solution.table(rows % 3, (columns % 2).astype(str))
    found["sparse apply"] = solution.apply(scipy.sparse.eye_array(columns.size, 2))
    if case.kind == "grid":
        found["transport"] = solution.transport()
    for name, side in ("top", solution), ("top of T", solution.T):
        partners, masses = side.top_k(min(3, side.plan.shape[-1]))
        found |= {f"{name}, partners": partners, f"{name}, masses": masses}
    if not bool(_all(solution.mass > 0)):  # There is nothing to draw, and `sample` would refuse.
        return found
    return found | dict(zip(("drawn rows", "drawn columns"), solution.sample(8, 0), strict=True))


def _sinkhorn(case, arrays):
    options = _entropic_options(case, arrays)
    init = _init(case, arrays, options)
    outputs = _members(case, arrays, otxp.sinkhorn(*_problem(case, arrays), init=init, **options))
    plain = case.form is None and not case.gradient and case.number % 3 == 1
    return outputs | _of_the_cost(case, arrays) if plain else outputs


def _of_the_cost(case, arrays):
    """Its median, unless that is no unit; and a cloud's matrix, unless some point is junk."""
    found, (cost, a, b) = {}, _problem(case, arrays)
    options = {"eps": 1, "rho": 1, "iters": 1, "warn": False}
    with _unless_refused("needs it to be positive"):
        found["median"] = otxp.sinkhorn(cost, a, b, relative="median", **options).eps
    if case.kind == "cloud" and case.how["metric"] != "uphill" and not case.how.get("points"):
        with _unless_refused("leave it out"):
            matrix = cost.matrix()
            xp = array_api_compat.array_namespace(matrix)
            found["matrix"] = xp.broadcast_to(matrix, (*case.batch, *matrix.shape[-2:]))
    return found


@contextlib.contextmanager
def _unless_refused(words):
    try:
        yield
    except ValueError as error:
        if words not in str(error):
            raise


def _emd(case, arrays):
    solution = otxp.emd(*_problem(case, arrays), **case.options)
    if case.gradient:  # JAX would refuse to differentiate the duals along with it.
        return {"value": solution.value}
    outputs = dict(zip(("rows", "columns", "masses"), solution.sparse_plan(), strict=True))
    n, m = solution.plan.shape[-2:]
    if n == m and "a" not in arrays:
        outputs["assignment"] = solution.assignment()
    return outputs | _members(case, arrays, solution)


def _certify(case, arrays):
    if case.how["of"] == "emd":
        solution = otxp.emd(*_problem(case, arrays))
    else:
        solution = otxp.sinkhorn(*_problem(case, arrays), **_entropic_options(case, arrays))
    bounds = otxp.certify(solution)
    return {"lower": bounds.lower, "upper": bounds.upper}


def _partial(case, arrays):
    problem, mass = _problem(case, arrays), arrays.get("mass", "max")
    if case.how["of"] == "emd":
        solution = otxp.emd(*problem, mass=mass, **case.options)
    else:
        options = case.options | {"eps": arrays.get("eps"), "init": _init(case, arrays, None)}
        solution = otxp.sinkhorn(*problem, mass=mass, **options)
    outputs = _members(case, arrays, solution)
    return outputs if case.gradient else outputs | otxp.certify(solution)._asdict()


def _distance(case, arrays):
    weights = {"a": arrays.get("a"), "b": arrays.get("b")}
    function = getattr(otxp, case.function)
    return {"value": function(arrays["x"], arrays["y"], **weights, **case.options)}


def _assign(case, arrays):
    return {"value": otxp.assign(**arrays | {"cost": _cost(case, arrays)}, **case.options)}


def _pairwise(case, arrays):
    """The batch's clouds as lists, whose distances hold those of the batch on a diagonal."""
    places = list(np.ndindex(case.batch))

    def listed(name):
        x = arrays.get(name)
        return [x if x is None or name in case.shared else x[(*k, ...)] for k in places]

    x, y, a, b = map(listed, "xyab")
    if case.number % 8 == 1:
        found = otxp.pairwise_wasserstein_distance(x, y, a=a, b=b, **case.options)
    else:
        found = otxp.pairwise_wasserstein_distance(x + y, a=a + b, **case.options)
        found = found[len(x) :, : len(x)]
    xp = array_api_compat.array_namespace(found)
    return {"value": xp.reshape(xp.linalg.diagonal(found), case.batch)}


def _module(name):
    return getattr(importlib.import_module("otxp.nn"), name)


def _divergence(case, arrays):
    options = _entropic_options(case, arrays)
    if case.how["module"]:
        loss = _module("SinkhornLoss")(**_cloud_options(case), **options)
        return {"value": loss(*(arrays.get(name) for name in "xyab"))}
    if case.form is not None or case.number % 2:
        return {"value": otxp.sinkhorn_divergence(*_problem(case, arrays), **options)}
    result = otxp.debiased_sinkhorn(*_problem(case, arrays), **options)
    if case.number % 4 and "iters" not in options and bool(_all(result.converged)):
        result = otxp.debiased_sinkhorn(*_problem(case, arrays), **options, init=result)
    own = {name: getattr(result.within_a, name) for name in ("plan", "f", "g", "error")}
    return {"value": result.value} | own


def _all(flags):
    return array_api_compat.array_namespace(flags).all(flags)


def _barycenter(case, arrays):
    cost = _cost(case, arrays | {"y": arrays.get("x")})
    options = case.options | {"weights": arrays["weights"], "eps": arrays.get("eps")}
    options |= {"eps": 0} if case.how["plans"] == "exact" else {"rho": arrays.get("rho")}
    return {"value": otxp.barycenter(cost, arrays["measures"], **options)}


def _operator(case, arrays):
    """A sorting operator or its module, with the result's axes put back to the batch's first."""
    xp, axis = array_api_compat.array_namespace(arrays["x"]), case.how["axis"]
    x, weights = (
        xp.moveaxis(arrays[k], -1, axis) if k in arrays else None for k in ("x", "weights")
    )
    options = {name: arrays[name] for name in ("eps", "targets", "k", "q") if name in arrays}
    options |= case.options | {"axis": axis}
    if case.how["eps"] == "zero" or "fixed eps" in case.how:
        options["eps"] = case.how.get("fixed eps", 0)
    if case.how["module"]:
        value = _module(MODULES[case.function])(**options)(x, weights)
    else:
        value = getattr(otxp, case.function)(x, weights=weights, **options)
    if case.function == "soft_quantile":
        return {"value": xp.moveaxis(value, 0, -1) if case.how["q"] else value}
    return {"value": value if case.function == "soft_permutation" else xp.moveaxis(value, axis, -1)}


# Gromov-Wasserstein.

GROMOV_MEMBERS = ["plan", "f", "g", "value_linear", "value_quadratic", "marginal_a", "marginal_b"]


def _gromov(case, arrays):
    how, rho = case.how, arrays.get("rho")
    spaces = [
        otxp.PointCloud(x, metric=how["metric"], stream=how["stream"]) if kind == "cloud" else x
        for x, kind in zip((arrays["cx"], arrays["cy"]), how["kinds"], strict=True)
    ]
    options = {name: arrays[name] for name in ("cost", "alpha", "init", "mass") if name in arrays}
    options |= {
        "eps": None if how["default"] else arrays.get("eps", 0),
        "rho": (rho, math.inf) if how["rho"] == "rows" else rho,
    }
    solution = otxp.gromov_wasserstein(*spaces, arrays["a"], arrays["b"], **options)
    outputs = {name: getattr(solution, name) for name in ("value", "error", "converged", "eps")}
    if case.gradient and case.library == "jit":
        import jax

        solution = jax.lax.stop_gradient(solution)
    return outputs | {name: getattr(solution, name) for name in GROMOV_MEMBERS}


def _pairwise_gromov(case, arrays):
    return {"value": otxp.pairwise_gromov_wasserstein(**arrays, **case.options)}


def _gromov_barycenter(case, arrays):
    return {"value": otxp.gromov_barycenter(**arrays, **case.options)}


# The circle, the caller's own directions, Gaussians and free barycenters.


def _circle(case, arrays):
    return {"value": otxp.wasserstein_distance(**arrays, **case.options)}


def _own_directions(case, arrays):
    return {"value": otxp.sliced_wasserstein_distance(**arrays, **case.options)}


def _gaussian_transport(case, arrays):
    L, M = arrays["factor_a"], arrays["factor_b"]
    found = otxp.gaussian_transport(arrays["mean_a"], L @ L.mT, arrays["mean_b"], M @ M.mT)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `has_map` is judged.
        members = {name: getattr(found, name) for name in ("matrix", "offset", "has_map")}
    return {"value": found.distance} | members


def _gaussian_barycenter(case, arrays):
    covariances = arrays["factors"] @ arrays["factors"].mT
    found = otxp.gaussian_barycenter(arrays["means"], covariances, weights=arrays["weights"])
    return {"mean": found[0], "value": found[1]}


def _free_barycenter(case, arrays):
    if case.how["listed"]:
        each = range(arrays["clouds"].shape[0])
        stacked = {"clouds", "a"} & {*arrays}
        arrays = arrays | {name: [arrays[name][k, ...] for k in each] for name in stacked}
    return {"value": otxp.free_barycenter(**arrays, **case.options)}


MODULES = {
    "soft_rank": "SoftRank",
    "soft_sort": "SoftSort",
    "soft_permutation": "SoftPermutation",
    "soft_topk_mask": "SoftTopKMask",
    "soft_quantile": "SoftQuantile",
}
CALLS = {
    "sinkhorn": _sinkhorn,
    "emd": _emd,
    "certify": _certify,
    "partial": _partial,
    "wasserstein_distance": _distance,
    "sliced_wasserstein_distance": _distance,
    "sinkhorn_divergence": _divergence,
    "barycenter": _barycenter,
    "assign": _assign,
    "gromov_wasserstein": _gromov,
    "pairwise_gromov_wasserstein": _pairwise_gromov,
    "gromov_barycenter": _gromov_barycenter,
    "pairwise_wasserstein_distance": _pairwise,
    "circle": _circle,
    "own_directions": _own_directions,
    "gaussian_transport": _gaussian_transport,
    "gaussian_barycenter": _gaussian_barycenter,
    "free_barycenter": _free_barycenter,
}
