"""A solution's coupling as a stored state, and back.

The keys of the state are fixed by docs/developers/formats.md. When a solver's records change,
change these functions, and not the keys.
"""

import math

from .._backend import Array, library, replace
from .._core.checksum import kept
from .._core.cost import Cost
from .._core.marginal import Relaxed
from .._core.problem import Coupling, Problem, Transposed
from .._costs.dense import Dense
from .._costs.grid import Separable, on_grid
from .._costs.lattice import Lattice
from .._costs.metrics import METRICS
from .._costs.sparse import Listed
from .._costs.streamed import Quadratic, Streamed
from .._exact.coupling import ExactCoupling, PartialCoupling
from .._gromov.coupling import GromovCoupling
from .._gromov.problem import Gromov, Space, products
from .._sinkhorn.coupling import Converged, Scaled
from .._sinkhorn.problem import Entropic, Focus, Options
from .._sinkhorn.scaling import Scaling
from .._sinkhorn.unrolled import Unrolled
from .._validate.grid import GridAxes
from .._validate.members import Side, Support
from .._validate.points import CheckedMetric
from .._validate.sparse import listed
from .format import State

SCALING = ("g", "softmin", "F", "G", "beta", "w", "log_s")


def state_of(coupling: Coupling) -> State:
    """The keys of a stored `Solution` that describe its problem and its plan."""
    if isinstance(coupling, GromovCoupling):
        return {"gromov": _gromov_state(coupling)}
    if isinstance(coupling, ExactCoupling):
        vertex = {"rows": coupling.rows, "columns": coupling.columns, "f": coupling.f}
        vertex |= {"g": coupling.g, "masses": coupling.fixed_masses}
        return _problem_state(coupling.problem) | {"exact": vertex}
    problem, solved = coupling.problem, coupling.as_solved
    assert isinstance(solved, Scaled)
    with library(problem.a).scope(problem.a):
        scaling = solved.settled().refined().scaling
        unrepaired = solved if isinstance(solved, Converged) and solved.needs_repair() else None
    options = solved.options if isinstance(solved, Converged) else None
    sides = [side.rho for side in (problem.source, problem.target) if isinstance(side, Relaxed)]
    entropic: State = {
        "eps": solved.problem.eps,
        "rho": tuple(sides) or None,
        "stop": options
        and {"tol": options.tol, "max_iter": options.max_iter, "warn": options.warn},
        "transposed": solved is not coupling,
    }
    entropic |= _scaling_state(scaling)
    if unrepaired:  # The plan is read without repairs, and must come back with the same bits.
        light = {"unsettled": unrepaired.unsettled}
        entropic["unrepaired"] = _scaling_state(unrepaired.scaling) | light
    return _problem_state(problem) | {"entropic": entropic}


def _scaling_state(scaling: Scaling) -> State:
    return {name: getattr(scaling, name) for name in SCALING}


def coupling_of(state: State) -> Coupling:
    """The inverse of `state_of`."""
    if "gromov" in state:
        return _gromov_of(state["gromov"])
    plain = Problem.between(_cost_of(state), state["a"], state["b"])
    if "mass" in state:
        plain = plain.moving(state["mass"])
    if vertex := state.get("exact"):
        return (PartialCoupling if plain.partial else ExactCoupling)(
            plain, *(vertex[name] for name in ("rows", "columns", "masses", "f", "g"))
        )
    entropic = state["entropic"]
    rho, options, transposed = entropic["rho"], entropic["stop"], entropic["transposed"]
    problem = Entropic.of(plain, entropic["eps"])
    if rho:
        source, target = Relaxed.like(plain.source, rho[0]), Relaxed.like(plain.target, rho[1])
        problem = replace(problem, source=source, target=target)
    problem = problem.transposed if transposed else problem
    vectors = entropic.get("unrepaired", entropic)
    scaling = Scaling(**{name: vectors[name] for name in SCALING})
    coupling: Coupling = Unrolled(problem, scaling)
    if options:
        stopping = Options(options["tol"], options["max_iter"], options["warn"], focus=Focus.VALUE)
        # An array even where no column is unsettled, so that the pytree is that of a new solution.
        none = library(scaling.g).xp.zeros_like(scaling.g) != 0
        coupling = Converged(problem, scaling, stopping, vectors.get("unsettled", none))
    return Transposed(coupling) if transposed else coupling


def _gromov_state(coupling: GromovCoupling) -> State:
    problem = coupling.gromov
    spaces = {"cx": problem.cx, "cy": problem.cy}
    state: State = {k: {"matrix": x.matrix, "basis": x.basis} for k, x in spaces.items()}
    state |= {"cost": problem.cost and _cost_state(problem.cost), "alpha": problem.alpha}
    state |= {"streamed": problem.streamed, "offsets": coupling.offsets}
    flipped = isinstance(coupling.step, Transposed)
    return state | {
        "step": state_of(coupling.step.transposed if flipped else coupling.step),
        "T": flipped,
    }


def _gromov_of(state: State) -> GromovCoupling:
    step = coupling_of(state["step"])
    step = step.transposed if state["T"] else step
    cost = state["cost"] and _cost_of({"cost": state["cost"], "a": state["alpha"]})
    assert cost is None or isinstance(cost, Dense | Quadratic)
    spaces = [Space(_kept(state[k]["matrix"]), state[k]["basis"]) for k in ("cx", "cy")]
    sides = step.problem.source, step.problem.target
    problem = Gromov(spaces[0], spaces[1], cost, state["alpha"], *sides, state["streamed"])
    return GromovCoupling(problem, step, state["offsets"])


def points_state(support: Support | None, coupling: Coupling) -> State:
    """The key "points". A user's metric is left out if possible, since it may not be picklable."""
    if support is None:
        return {"points": None}
    sides = {"x": support.x, "y": support.y}
    points: State = {k: {"high": x.high, "low": x.low, "flat": x.flat} for k, x in sides.items()}
    return {"points": points | {"metric": support.without_function(coupling.problem.cost).metric}}


def support_of(state: State) -> Support | None:
    if (points := state.get("points")) is None:
        return None
    return Support(Side(**points["x"]), Side(**points["y"]), points["metric"])


def _problem_state(problem: Problem) -> State:
    state = {"cost": _cost_state(problem.cost), "a": problem.a, "b": problem.b}
    return state | {"mass": problem.moved} if problem.partial else state


def _cost_state(cost: Cost) -> State:
    if isinstance(cost, Dense):
        return {"matrix": cost.stored, "clean": cost.clean}
    if isinstance(cost, Listed):
        pairs = {"rows": cost.rows.index, "columns": cost.columns.index, "values": cost.values}
        return pairs | {"shape": cost.shape}
    if isinstance(cost, Separable):
        return {"axes": cost.axes}
    if not isinstance(cost, Streamed):
        raise TypeError(
            "This solution cannot be stored: other processes hold rows of its cost. Store its f "
            "and g, and pass them as init= later."
        )
    points = {"x": cost.x, "y": cost.y, "centre": cost.centre}
    if isinstance(cost.metric, CheckedMetric):
        return points | {"centre": None, "metric": cost.metric.fn}
    if cost.metric is products:
        return points | {"metric": "products"}
    if isinstance(cost, Lattice):
        return points | {"metric": "sqeuclidean", "lattice": cost.error}
    if isinstance(cost, Quadratic):
        return points | dict(zip("xy", cost.points, strict=True)) | {"metric": "sqeuclidean"}
    return points | {"metric": next(name for name, fn in METRICS.items() if fn is cost.metric)}


def _cost_of(state: State) -> Cost:
    cost, lib = state["cost"], library(state["a"])
    if "matrix" in cost:
        return Dense(_kept(cost["matrix"]), clean=cost["clean"])
    if "values" in cost:
        return listed(cost["rows"], cost["columns"], cost["values"], cost["shape"], state["a"])[0]
    if "axes" in cost:
        axes = tuple(map(_unbatched, cost["axes"]))
        grid = lib.compiled(on_grid, axes, state["a"], state["b"])
        return GridAxes(axes)._tuned(grid, state["eps"]) if "entropic" in state else grid
    x, y, centre, metric = (cost[name] for name in ("x", "y", "centre", "metric"))
    if callable(metric):
        return Streamed(x, y, y[..., :1, :], CheckedMetric.for_points(x, metric), False)
    if metric == "sqeuclidean":
        squares = Quadratic.of(x, y, centre)
        return Lattice(*squares.parts, cost["lattice"]) if "lattice" in cost else squares
    return Streamed(x, y, centre, products if metric == "products" else METRICS[metric], False)


def _kept(matrix: Array) -> Array:
    """Copy a small matrix, as a solve does. The caller may have stored it too, and write to it."""
    with library(matrix).recording():
        return kept(matrix, matrix.shape)


def _unbatched(axis: Array) -> Array:
    """The vector that all problems share, unless `vmap` gave each its own."""
    if math.prod(axis.shape) == 0:
        return axis
    first = axis[(0,) * (axis.ndim - 1) + (...,)]
    return first if library(axis).known(axis == first) else axis
