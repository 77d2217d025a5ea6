"""GeomLoss. It has no stopping rule: ``scaling``, the pace of its annealing, sets the error."""

from geomloss import SamplesLoss

from ..arrays import bind


def _loss(p, **setting):
    """GeomLoss halves the cost, so eps is halved going in and results are doubled coming out."""
    return SamplesLoss("sinkhorn", p=2, blur=(p.eps / 2) ** 0.5, **setting)


def divergence(p, library, threshold, **setting):
    loss = _loss(p, **setting)
    return bind(library, p.dtype, lambda x, y: {"value": 2 * loss(x, y)}, p.x, p.y, grad=True)


def plan(p, library, threshold, **setting):
    loss = _loss(p, debias=False, potentials=True, **setting)

    def solve(x, y, cost):
        f, g = loss(x, y)
        density = ((2 * (f[..., None] + g[..., None, :]) - cost) / p.eps).exp()
        return {"plan": density.reshape(cost.shape) / (cost.shape[-2] * cost.shape[-1])}

    return bind(library, p.dtype, solve, p.x, p.y, p.cost)


def streamed(p, library, threshold, **setting):
    loss = _loss(p, debias=False, potentials=True, **setting)

    def solve(x, y):
        f, g = loss(x, y)
        return {"f": 2 * f.ravel(), "g": 2 * g.ravel()}

    bind(library, p.dtype, solve, p.x[:100], p.y[:100])()  # KeOps compiles at its first call.
    return bind(library, p.dtype, solve, p.x, p.y)
