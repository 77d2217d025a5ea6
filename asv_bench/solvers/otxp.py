"""otxp, with its default settings."""

import otxp

from ..arrays import bind, on_gpu


def _warn(library):
    """The callback of a warning would keep JAX from caching the programs that `gpu` rehearses."""
    return not (library == "jax" and on_gpu())


def sinkhorn(p, library, threshold):
    def solve(cost, a, b):
        solution = otxp.sinkhorn(
            cost, a, b, eps=p.eps, tol=threshold, warn=_warn(library), rho=p.rho
        )
        return {"plan": solution.plan, "passes": solution.n_iter}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b)


def from_points(p, library, threshold):
    def solve(x, y, a, b):
        cloud = otxp.PointCloud(x, y, metric=p.metric)
        solution = otxp.sinkhorn(cloud, a, b, eps=p.eps, tol=threshold, warn=_warn(library))
        return {"plan": solution.plan, "passes": solution.n_iter}

    return bind(library, p.dtype, solve, p.x, p.y, p.a, p.b)


def value_gradient(p, library, threshold, grad=True):
    def solve(cost, a, b):
        return {
            "value": otxp.sinkhorn(cost, a, b, eps=p.eps, tol=threshold, warn=_warn(library)).value
        }

    return bind(library, p.dtype, solve, p.cost, p.a, p.b, grad=grad)


def plan_gradient(p, library, threshold, grad=True):
    def solve(cost, a, b, cotangent):
        plan = otxp.sinkhorn(cost, a, b, eps=p.eps, tol=threshold, warn=_warn(library)).plan
        return {"value": (plan * cotangent).sum(), "plan": plan}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b, p.cotangent, grad=grad)


def layer(p, library, threshold, check=True):
    def solve(cost, cotangent):
        plan = otxp.sinkhorn(cost, eps=p.eps, iters=p.iters, check=check).plan
        return {"value": (plan * cotangent).sum(), "plan": plan}

    return bind(library, p.dtype, solve, p.cost, p.cotangent, grad=True)


def _potentials(solution):
    return {"f": solution.f, "g": solution.g, "passes": solution.n_iter}


def streamed(p, library, threshold, grad=False, progress=False, stream=True):
    def solve(x, y):
        cloud = otxp.PointCloud(x, y, stream=stream)
        solution = otxp.sinkhorn(
            cloud, eps=p.eps, tol=threshold, warn=_warn(library), progress=progress
        )
        return _potentials(solution) | ({"value": solution.value} if grad else {})

    return bind(library, p.dtype, solve, p.x, p.y, grad=grad)


def member(p, library, threshold, k=None):
    """`top_k`, or one `apply`, of a solution that is found beforehand."""
    x, y = (points.astype(p.dtype) for points in (p.x, p.y))
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), eps=p.eps, tol=threshold)
    found = _potentials(solution)
    return lambda: found | {"read": solution.top_k(k)[1] if k else solution.apply(y[:, 0])}


def grid(p, library, threshold, traced_axes=False):
    def solve(axis, a, b):
        axis = axis if traced_axes else p.axis
        return _potentials(
            otxp.sinkhorn(
                otxp.Grid(axis, axis), a, b, eps=p.eps, tol=threshold, warn=_warn(library)
            )
        )

    return bind(library, p.dtype, solve, p.axis, p.a, p.b)


def divergence(p, library, threshold):
    def solve(x, y):
        return {
            "value": otxp.sinkhorn_divergence(
                otxp.PointCloud(x, y), eps=p.eps, tol=threshold, warn=_warn(library)
            )
        }

    return bind(library, p.dtype, solve, p.x, p.y, grad=True)


def barycenter(p, library, threshold):
    def solve(measures):
        grid = otxp.Grid(p.axis, p.axis)
        mean = otxp.barycenter(
            grid, measures, eps=p.eps, debias=p.debias, tol=threshold, warn=_warn(library)
        )
        return {"histogram": mean}

    return bind(library, p.dtype, solve, p.measures)


def ranks(p, library, threshold):
    def solve(x, cotangent):
        ranks = otxp.soft_rank(x, eps=p.eps, warn=_warn(library))
        return {"value": (ranks * cotangent).sum(), "ranks": ranks}

    return bind(library, p.dtype, solve, p.x, p.cotangent, grad=True)


def isotonic(p, library, threshold):
    def solve(x, cotangent):
        ranks = otxp.soft_rank(x, method="isotonic", squash=None, eps=1 / x.shape[-1])
        return {"value": (ranks * cotangent).sum(), "ranks": ranks}

    return bind(library, p.dtype, solve, p.x, p.cotangent, grad=True)


def exact(p, library, threshold):
    def solve():
        cost = otxp.PointCloud(p.x, p.y, stream=True) if p.cost is None else p.cost
        solution = otxp.emd(cost, p.a, p.b)
        return {"value": solution.value, "g": lambda: solution.g}

    return solve


def exact_images(p, library, threshold):
    def solve(side=None):
        a, b = (image[:side, :side] / image[:side, :side].sum() for image in (p.a, p.b))
        solution = otxp.emd(otxp.Grid(p.axis[:side], p.axis[:side]), a, b)
        return {"value": solution.value, "g": lambda: solution.g}

    solve(64)  # The one timed call must not load compiled code.
    return solve


def sparse_relaxed(p, library, threshold):
    def solve(values):
        cost = otxp.Sparse(p.rows, p.columns, values, p.shape)
        return _potentials(otxp.sinkhorn(cost, eps=p.eps, rho=p.rho, tol=threshold))

    return bind(library, p.dtype, solve, p.values)


def sparse_exact(p, library, threshold):
    def solve():
        solution = otxp.emd(p.matrix, p.a, p.b)
        return {"value": solution.value, "g": lambda: solution.g}

    return solve


def partial(p, library, threshold):
    def solve(cost, a, b):
        options = {"eps": p.eps, "tol": threshold, "warn": _warn(library)}
        solution = otxp.sinkhorn(cost, a, b, mass=p.mass, **options)
        return {"plan": solution.plan, "passes": solution.n_iter}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b)


def exact_partial(p, library, threshold):
    def solve():
        solution = otxp.emd(p.cost, p.a, p.b, mass=p.mass)
        return {"plan": solution.plan, "g": lambda: solution.g}

    return solve


def line(p, library, threshold):
    return lambda: {"value": otxp.wasserstein_distance(p.x, p.y, a=p.a, b=p.b)}


def assign(p, library, threshold):
    def solve(cost, present):
        return {"columns": otxp.assign(cost, columns=present > 0)}

    return bind(library, "float64", solve, p.cost, p.sizes[:, None] > range(p.cost.shape[-1]))


def pairwise(p, library, threshold):
    def solve(*clouds):
        return {"distances": otxp.pairwise_wasserstein_distance(clouds)}

    return bind(library, "float64", solve, *p.clouds)


def square(p, library, threshold):
    return lambda: {"columns": otxp.assign(p.cost)}


def minibatch(p, library, threshold):
    def solve(x, y):
        return {"columns": otxp.assign(otxp.PointCloud(x, y))}

    return bind(library, "float32", solve, p.x, p.y)
