"""Pickles of version 0.1.0, which hold its private objects. Only this module knows their names.

pickle rebuilds each such object from whatever now has its name: a stand-in from here, or a live
class that may have changed since. So only their attributes are read, through `vars`. A live class
that keeps one of these names must accept any attributes, and `Stopping` its four old fields.
"""

import importlib
import importlib.machinery
import importlib.util
import math
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .._backend import Array, library
from .format import State

# Every name that such a pickle can refer to, by its module within otxp.
OLD_NAMES = {
    "_arrays.dispatch": "library",
    "_certify": "Certificate certify",
    "_costs.cloud": "Mended PointCloud Wrapped",
    "_costs.dense": "Dense",
    "_costs.grid": "Grid",
    "_costs.metrics": "cityblock euclidean product sqeuclidean",
    "_costs.pooling": "Pooling",
    "_costs.separable": "Separable",
    "_costs.streamed": "Quadratic Streamed",
    "_emd": "emd",
    "_entropic.coupling": "EntropicCoupling",
    "_entropic.driver": "Stopping",
    "_entropic.problem": "Entropic",
    "_entropic.scaling": "Scaling",
    "_errors": "ConvergenceWarning InfeasibleError",
    "_exact.coupling": "ExactCoupling",
    "_losses.barycenter": "barycenter",
    "_losses.divergence": "sinkhorn_divergence",
    "_losses.wasserstein": "sliced_wasserstein_distance wasserstein_distance",
    "_problem": "Problem",
    "_sinkhorn": "sinkhorn",
    "_solution": "Solution",
    "_sorting.operators": "soft_permutation soft_quantile soft_rank soft_sort soft_topk_mask",
}


class _Inert:
    def __init__(self, *arguments: object) -> None:
        """pickle calls the stand-in for a function, and gives that for a class its attributes."""


class _InertTuple(tuple[object, ...]):
    def __new__(cls, *items: object) -> "_InertTuple":
        return super().__new__(cls, items)


def stand_in(name: str) -> type:
    return type(name, (_InertTuple if name == "Stopping" else _Inert,), {})


def supply_old_names(public: Mapping[str, object]) -> None:
    """Let pickle find each old name: as today's ``public`` object, or else as a stand-in."""
    for path, names in OLD_NAMES.items():
        found = vars(_module(f"otxp.{path}"))
        for name in names.split():
            found.setdefault(name, public.get(name) or stand_in(name))


def _module(name: str) -> ModuleType:
    """The module of this name, which is an empty one if it no longer exists."""
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        if importlib.util.find_spec(name) is None:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            sys.modules[name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def solution_state(old: dict[str, Any]) -> State:
    """Format 2 of the attributes of an old `Solution`."""
    coupling, flipped = vars(old["_coupling"]), old["_flipped"]
    problem, order = vars(coupling["problem"]), -1 if flipped else 1
    a, b = (problem["a"], problem["b"])[::order]
    state = {name: old[name] for name in ("error", "converged", "n_iter", "eps")}
    state |= {"cost": _cost_state(vars(problem["cost"]), order), "a": a, "b": b}
    if "scaling" not in coupling:
        vertex = {name: coupling[name] for name in ("rows", "columns", "f", "g")}
        return state | {"exact": vertex | {"masses": coupling["fixed_masses"]}}
    scaling, slack, stop = vars(coupling["scaling"]), problem["slack"], coupling["stop"]
    entropic = {
        "eps": problem["eps"],
        "rho": slack and tuple(1 / side for side in slack[::order]),
        "stop": stop and dict(zip(("tol", "max_iter", "warn"), stop, strict=False)),
        "transposed": flipped,
    }
    return state | {"entropic": entropic | _scaling_state(scaling, problem["b"], problem["eps"])}


def _scaling_state(old: dict[str, Any], b: Array, eps: Array) -> State:
    """Its sums were over the weights b, where those of format 2 are over their shares."""
    lib = library(b)
    xp, F, G, w, log_s = lib.xp, old["f"], old["g"], old["w"], old["log_s"]
    log_mass = xp.log(lib.total(b))
    # Zero weights may have had a beta that no float can hold.
    span = -math.log(xp.finfo(b.dtype).smallest_normal)
    beta = xp.exp(lib.clip(old["log_beta"] - log_mass, -span, span))
    g, softmin = G + eps * (w - old["log_beta"]), F - eps * (log_s - log_mass)
    return {"g": g, "softmin": softmin, "F": F, "G": G, "beta": beta, "w": w, "log_s": log_s}


def _cost_state(cost: dict[str, Any], order: int) -> State:
    if "stored" in cost:
        return {"matrix": cost["stored"], "clean": cost["clean"]}
    if "axes" in cost:
        return {"axes": cost["axes"]}
    (x, y), centre, metric = (cost["x"], cost["y"])[::order], cost["centre"], cost["metric"]
    if centre is None:  # A user's metric, within two wrappers.
        return {"x": x, "y": y, "centre": None, "metric": vars(vars(metric)["metric"])["fn"]}
    if (
        metric.__name__ == "product"
    ):  # The factors begin with the centred points, and -2 times them.
        x, y = x[..., :-2], y[..., :-2] / -2
        return {"x": x, "y": y, "centre": 0 * centre, "metric": "sqeuclidean"}
    return {"x": x, "y": y, "centre": centre, "metric": metric.__name__}


def module_state(old: dict[str, Any]) -> State:
    """Format 2 of the attributes of an old `otxp.nn` module."""
    kept = {name: x for name, x in old.items() if name not in ("_function", "_names", "_given")}
    return {"given": old["_given"], "module": kept}
