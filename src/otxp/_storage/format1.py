"""Read the pickles of version 0.1.0, which hold its private objects under their private names.

pickle finds each class by importing its module and looking its name up there. `supply_old_names`
makes both steps succeed, and only this file knows those names. A private name leads to a stand-in,
or to a class of today that happens to have it. So this file reads only an object's attributes,
through `vars`. A class that takes one of these names must accept any attributes from pickle.
"""

import math
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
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


class _StandIn:
    def __init__(self, *arguments: object) -> None:
        """pickle may call it in place of a function, or give it the attributes of an object."""


class _TupleStandIn(tuple[object, ...]):
    def __new__(cls, *items: object) -> "_TupleStandIn":
        return super().__new__(cls, items)


def stand_in(name: str) -> type:
    """A class that pickle can use for this old name. `Stopping` was a named tuple."""
    return type(name, (_TupleStandIn if name == "Stopping" else _StandIn,), {})


def supply_old_names(public: Mapping[str, object]) -> None:
    """Let pickle find each old name: as today's ``public`` object, or else as a stand-in.

    Call this once all modules that `import otxp` needs are loaded. It imports and creates none.
    """
    old_modules = _OldModules(public)
    sys.meta_path.append(old_modules)
    for path in OLD_NAMES:
        if module := sys.modules.get(f"otxp.{path}"):
            old_modules.exec_module(module)


class _OldModules:
    """An import finder and loader for the old modules that no longer exist.

    It comes last in `sys.meta_path`, so Python asks it only for modules that it has not found.
    """

    def __init__(self, public: Mapping[str, object]) -> None:
        self.public = public

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        # The old module itself, or a package around it.
        if any(f"otxp.{path}.".startswith(f"{name}.") for path in OLD_NAMES) and name != "otxp":
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for a plain empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Add the old names that the module lacks."""
        for name in OLD_NAMES.get(module.__name__.removeprefix("otxp."), "").split():
            vars(module).setdefault(name, self.public.get(name) or stand_in(name))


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
    """The seven vectors of format 2. The old sums were over b, and the new ones over b / sum(b)."""
    lib = library(b)
    xp, F, G, w, log_s = lib.xp, old["f"], old["g"], old["w"], old["log_s"]
    log_mass = xp.log(lib.total(b))
    # Zero weights may have had a beta that no float can hold.
    span = -math.log(xp.finfo(b.dtype).smallest_normal)
    beta = xp.exp(lib.clip(old["log_beta"] - log_mass, -span, span))
    g, softmin = G + eps * (w - old["log_beta"]), F - eps * (log_s - log_mass)
    return {"g": g, "softmin": softmin, "F": F, "G": G, "beta": beta, "w": w, "log_s": log_s}


def _cost_state(cost: dict[str, Any], order: int) -> State:
    """Format 2 of the attributes of an old cost. ``order`` is -1 if it is to be transposed."""
    if "stored" in cost:
        return {"matrix": cost["stored"], "clean": cost["clean"]}
    if "axes" in cost:
        return {"axes": cost["axes"]}
    (x, y), centre, metric = (cost["x"], cost["y"])[::order], cost["centre"], cost["metric"]
    if centre is None:  # A user's metric, within two wrappers.
        return {"x": x, "y": y, "centre": None, "metric": vars(vars(metric)["metric"])["fn"]}
    if metric.__name__ == "product":
        # Squared distances were stored as x @ y.T. x began with the centred sources, and y with -2
        # times the centred targets.
        x, y = x[..., :-2], y[..., :-2] / -2
        return {"x": x, "y": y, "centre": 0 * centre, "metric": "sqeuclidean"}
    return {"x": x, "y": y, "centre": centre, "metric": metric.__name__}


def module_state(old: dict[str, Any]) -> State:
    """Format 2 of the attributes of an old `otxp.nn` module."""
    kept = {name: x for name, x in old.items() if name not in ("_function", "_names", "_given")}
    return {"given": old["_given"], "module": kept}
