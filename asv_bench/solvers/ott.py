"""OTT-JAX, under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching
from ott.geometry.epsilon_scheduler import Epsilon
from ott.geometry.geometry import Geometry
from ott.geometry.grid import Grid
from ott.geometry.pointcloud import PointCloud
from ott.problems.linear.barycenter_problem import FixedBarycenterProblem
from ott.solvers import linear
from ott.solvers.linear.acceleration import AndersonAcceleration, Momentum
from ott.solvers.linear.discrete_barycenter import FixedBarycenter
from ott.solvers.linear.implicit_differentiation import ImplicitDiff
from ott.tools import sinkhorn_divergence, soft_sort

from ..arrays import bind

# OTT 0.6.0's tiling asks JAX which custom types are leaves, by a name that JAX 0.10 lacks. It only
# ever passes arrays, which are leaves anyway.
if not hasattr(batching, "is_vmappable"):
    batching.is_vmappable = lambda x: False


def _options(
    threshold, momentum=1.0, adapt_at=0, anderson=0, backward="implicit", ridge=None, **options
):
    """The arguments of OTT's solver for a setting."""
    # OTT carries one error for each check through its loop, so a needlessly high cap slows it.
    options = {"threshold": threshold, "max_iterations": 5000, "lse_mode": False} | options
    if anderson:
        options["anderson"] = AndersonAcceleration(memory=anderson)
    elif adapt_at or momentum != 1:
        options["momentum"] = Momentum(start=adapt_at, value=momentum)
    solver = ridge and ridge | {"rtol": threshold, "atol": threshold}
    options["implicit_diff"] = {
        "implicit": ImplicitDiff(),
        "symmetric": ImplicitDiff(symmetric=True, solver_kwargs=solver),
        "unrolled": None,
    }[backward]
    return options


def _solver(p, threshold, geometry=Geometry, decay=None, **setting):
    """A function from weights and a geometry's arguments to OTT's output."""
    eps = Epsilon(p.eps, init=100.0, decay=decay) if decay else p.eps
    options = _options(threshold, **setting)
    return lambda a, b, *args, **kwargs: linear.solve(
        geometry(*args, epsilon=eps, **kwargs), a, b, **options
    )


def sinkhorn(p, library, threshold, **setting):
    cost = p.cost
    if p.rho is not None:
        setting["tau_a"] = setting["tau_b"] = p.rho / (p.rho + p.eps)
        # OTT measures entropy against 1 and not a x b, which matters once the mass is free.
        cost = cost - p.eps * np.log(np.outer(p.a, p.b))
    solver = _solver(p, threshold, **setting)

    def solve(cost, a, b):
        out = solver(a, b, cost)
        return {"plan": out.matrix, "passes": out.n_iters}

    batched = jax.vmap(solve, (0, None, None))
    return bind(library, p.dtype, batched if cost.ndim == 3 else solve, cost, p.a, p.b)


def value_gradient(p, library, threshold, **setting):
    def solve(cost, a, b):
        return {"value": _solver(p, threshold, **setting)(a, b, cost).reg_ot_cost}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b, grad=True)


def plan_gradient(p, library, threshold, **setting):
    def solve(cost, a, b, cotangent):
        plan = _solver(p, threshold, **setting)(a, b, cost).matrix
        return {"value": (plan * cotangent).sum(), "plan": plan}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b, p.cotangent, grad=True)


def _potentials(p, out):
    """OTT's potentials include the weights."""
    f, g = out.f - p.eps * jnp.log(out.a), out.g - p.eps * jnp.log(out.b)
    return {"f": f, "g": g, "passes": out.n_iters}


def streamed(p, library, threshold, batch_size, **setting):
    def solve(x, y, a, b):
        solver = _solver(p, threshold, PointCloud, **setting)
        return _potentials(p, solver(a, b, x, y, batch_size=min(batch_size, len(x))))

    return bind(library, p.dtype, solve, p.x, p.y, p.a, p.b)


def low_rank(p, library, threshold, rank):
    """It factors the squared Euclidean cost, so a step takes linear time.

    Unless the costs are about 1, it stops at the independent plan. The log domain gives the same
    plan, 25 times as slowly.
    """

    def solve(x, y):
        cloud = PointCloud(x / p.mean_cost**0.5, y / p.mean_cost**0.5)
        solution = linear.solve(cloud, rank=min(rank, len(x)), lse_mode=False)
        return {"cost": solution.primal_cost * p.mean_cost}

    return bind(library, p.dtype, solve, p.x, p.y)


def grid(p, library, threshold, dtype=None, **setting):
    def solve(axis, a, b):
        return _potentials(p, _solver(p, threshold, Grid, **setting)(a, b, [axis, axis]))

    return bind(library, dtype or p.dtype, solve, p.axis, p.a.ravel(), p.b.ravel())


def divergence(p, library, threshold, **setting):
    def solve(x, y):
        costs = (PointCloud(s, t).cost_matrix for s, t in ((x, y), (x, x), (y, y)))
        value, _ = sinkhorn_divergence.sinkhorn_divergence(
            Geometry,
            cost_matrix=tuple(costs),
            epsilon=p.eps,
            solve_kwargs=_options(threshold, **setting),
        )
        return {"value": value}

    return bind(library, p.dtype, solve, p.x, p.y, grad=True)


def barycenter(p, library, threshold, **setting):
    def solve(axis, measures):
        problem = FixedBarycenterProblem(Grid([axis, axis], epsilon=p.eps), measures)
        solver = FixedBarycenter(threshold, max_iterations=50_000, debiased=p.debias, **setting)
        # The start that the other solvers use.
        return {"histogram": solver(problem, jnp.zeros_like(measures)).histogram}

    return bind(library, p.dtype, solve, p.axis, p.measures.reshape(len(p.measures), -1))


def ranks(p, library, threshold, **setting):
    def solve(x, cotangent):
        ranks = 1 + soft_sort.ranks(x, epsilon=p.eps, **_options(threshold, **setting))
        return {"value": (ranks * cotangent).sum(), "ranks": ranks}

    return bind(library, p.dtype, solve, p.x, p.cotangent, grad=True)
