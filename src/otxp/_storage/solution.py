"""A solution's coupling as a stored state, and back. The state is fixed; these follow the code."""

import math

from .._arrays import Array, library
from .._core.marginal import Relaxed
from .._costs.base import Cost
from .._costs.cloud import Mended, Wrapped
from .._costs.dense import Dense
from .._costs.grid import Grid, on_grid, tuned
from .._costs.metrics import METRICS
from .._costs.separable import Separable
from .._costs.streamed import Quadratic, Streamed
from .._entropic.coupling import Converged, EntropicCoupling, Unrolled
from .._entropic.problem import Entropic
from .._entropic.scaling import Scaling
from .._entropic.stopping import Stopping
from .._exact.coupling import ExactCoupling
from .._problem import Problem
from .format import State

Coupling = EntropicCoupling | ExactCoupling
SCALING = ("g", "softmin", "F", "G", "beta", "w", "log_s")


def state_of(coupling: Coupling, flipped: bool) -> State:
    """``flipped`` says that the coupling is that of the transposed problem."""
    if isinstance(coupling, ExactCoupling):
        vertex = {"rows": coupling.rows, "columns": coupling.columns, "f": coupling.f}
        vertex |= {"g": coupling.g, "masses": coupling.fixed_masses}
        return _problem_state(coupling.problem) | {"exact": vertex}
    problem = coupling.problem.transposed if flipped else coupling.problem
    stop = coupling.stop if isinstance(coupling, Converged) else None
    sides = [side.rho for side in (problem.source, problem.target) if isinstance(side, Relaxed)]
    entropic = {
        "eps": problem.eps,
        "rho": tuple(sides) or None,
        "stop": stop and {"tol": stop.tol, "max_iter": stop.max_iter, "warn": stop.warn},
        "transposed": flipped,
    }
    entropic |= {name: getattr(coupling.scaling, name) for name in SCALING}
    return _problem_state(problem) | {"entropic": entropic}


def coupling_of(state: State) -> tuple[Coupling, bool]:
    """The inverse of `state_of`."""
    a, b, cost = state["a"], state["b"], _cost_of(state)
    if vertex := state.get("exact"):
        arrays = (vertex[name] for name in ("rows", "columns", "masses", "f", "g"))
        return ExactCoupling(Problem(cost, a, b), *arrays), False
    entropic = state["entropic"]
    rho, stop, flipped = entropic["rho"], entropic["stop"], entropic["transposed"]
    problem = Entropic.between(cost, a, b, entropic["eps"])
    if rho:
        problem = problem.replace(source=Relaxed.of(a, rho[0]), target=Relaxed.of(b, rho[1]))
    problem = problem.transposed if flipped else problem
    scaling = Scaling(**{name: entropic[name] for name in SCALING})
    if not stop:
        return Unrolled(problem, scaling), flipped
    return Converged(
        problem, scaling, Stopping(stop["tol"], stop["max_iter"], stop["warn"])
    ), flipped


def _problem_state(problem: Problem | Entropic) -> State:
    return {"cost": _cost_state(problem.cost), "a": problem.a, "b": problem.b}


def _cost_state(cost: Cost) -> State:
    if isinstance(cost, Dense):
        return {"matrix": cost.stored, "clean": cost.clean}
    if isinstance(cost, Separable):
        return {"axes": cost.axes}
    assert isinstance(cost, Streamed)
    points = {"x": cost.x, "y": cost.y, "centre": cost.centre}
    if isinstance(cost.metric, Mended):
        assert isinstance(cost.metric.metric, Wrapped)
        return points | {"metric": cost.metric.metric.fn}
    if isinstance(cost, Quadratic):
        return points | dict(zip("xy", cost.points, strict=True)) | {"metric": "sqeuclidean"}
    return points | {"metric": next(name for name, fn in METRICS.items() if fn is cost.metric)}


def _cost_of(state: State) -> Cost:
    cost, lib = state["cost"], library(state["a"])
    if "matrix" in cost:
        return Dense(cost["matrix"], clean=cost["clean"])
    if "axes" in cost:
        axes = tuple(map(_unbatched, cost["axes"]))
        grid = lib.compiled(on_grid, axes, state["a"], state["b"])
        return tuned(grid, Grid(*axes), state["eps"]) if "entropic" in state else grid
    x, y, centre, metric = (cost[name] for name in ("x", "y", "centre", "metric"))
    if callable(metric):
        return Streamed(x, y, None, Mended(Wrapped(metric, lib, lib.device(x), x.dtype)), False)
    if metric == "sqeuclidean":
        return Quadratic.of(x, y, centre)
    return Streamed(x, y, centre, METRICS[metric], False)


def _unbatched(axis: Array) -> Array:
    """The vector that all problems share, unless `vmap` gave each its own."""
    if math.prod(axis.shape) == 0:
        return axis
    first = axis[(0,) * (axis.ndim - 1) + (...,)]
    return first if library(axis).known(axis == first) else axis
