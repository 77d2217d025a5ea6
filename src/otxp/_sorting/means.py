"""The mean target of each value under the converged plan, and its derivative in closed form.

Ranks are such means. With the shares p_ij of value i, D_ij = p_ij (y_j - mean_i), and the Hessian
H = diag(b) - p.T diag(a) p of the dual objective, their Jacobian for the values z is

    (2 / eps) (diag(D y) - D H^-1 D.T diag(a)).

So a backward pass needs only the shares, and no tape through the cost and the kernel.
"""

import functools
from typing import NamedTuple

from .._arrays import Array, Local, Shortcut, library
from .._core.coupling import ROWS, Coupling
from .._core.kernel import over
from .._costs.dense import Matrix
from .._input.sample import Sample
from .._kernels import opaque, replaceable
from .._sinkhorn.linear import DIRECT, FixedPoint, Jacobian
from .._sinkhorn.options import Options
from .._sinkhorn.run import run
from .matching import Settings, Soft, Targets, is_streamed, on_line, soft_match


class Line(NamedTuple):
    """Values and increasing targets with weights of any mass. Targets of weight 0 come last."""

    z: Array
    y: Array
    a: Array
    b: Array
    eps: Array


class Means(NamedTuple):
    means: Array
    shares: Array  # (..., m, n). Those of a value sum to 1, unless it has no weight.
    f: Array

    def potential(self) -> Array:
        return self.f


def match_for_means(sample: Sample, targets: Targets, how: Settings) -> Means | Soft:
    """A converged match, which is the general one unless the closed form saves something.

    It does not under a compiler, for other derivatives, or if the plan is too large to keep.
    """
    lib, m = library(sample.z), targets.y.shape[-1]
    assert how.eps is not None
    others = sample.weights, targets.y, targets.weights, how.eps
    if lib.may_differentiate(others) or is_streamed(sample.z, m):
        return soft_match(sample, targets, how)
    y, b = (lib.xp.broadcast_to(x, (*sample.z.shape[:-1], m)) for x in targets[:2])
    line = Line(sample.z, y, sample.weights, b, lib.snapshot(how.eps))
    found = opaque(solve_line, line, options=how.options)
    rule = functools.partial(_rule, how.options)
    return found._replace(means=lib.with_derivative(rule, found.means, (line, found.shares)))


def _rule(options: Options, means: Array, inputs: tuple[Line, Array]) -> Local[tuple[Line, Array]]:
    def general(inputs: tuple[Line, Array]) -> Array:
        line = inputs[0]
        return _coupling(line, options).averages(line.y[..., None], side=ROWS)[..., 0]

    def short(cotangent: Array) -> tuple[Array]:
        return (opaque(pull_back, *inputs, means, cotangent, options=options),)

    return Local(general, Shortcut((inputs[0].z,), short))


def _coupling(line: Line, options: Options) -> Coupling:
    return run(on_line(*line), options, None)[0]


@replaceable(lambda *_: 1, least=1)
def solve_line(line: Line, *, options: Options) -> Means:
    """The shares come from logarithms, since the plan of a very light value underflows."""
    lib, coupling = library(line.z), _coupling(line, options)
    logs = coupling.log_plan()
    top = lib.xp.where(line.a[..., None] == 0, 0.0, lib.largest(logs))
    shares = lib.xp.exp(logs - top)
    shares = over(shares, lib.total(shares))
    return Means(lib.matvec(shares, line.y), shares.mT, coupling.potential(side=ROWS))


@replaceable(lambda *_: 1, least=1)
def pull_back(
    line: Line, shares: Array, means: Array, cotangent: Array, *, options: Options
) -> Array:
    """The gradient of <means, cotangent> for z."""
    lib, shares = library(means), shares.mT
    a, offsets = line.a / lib.total(line.a), line.y[..., None, :] - means[..., None]
    D, root = shares * offsets, lib.xp.sqrt(lib.vecmat(a, shares))
    right = over(lib.xp.astype(root > 0, root.dtype), root)
    jacobian = Jacobian(Matrix(shares), a, right, root)
    system = FixedPoint(root.shape[-1] <= DIRECT, options, for_weights=False, jacobian=jacobian)
    moves = right * system.solve(right * lib.vecmat(cotangent, D))
    return (lib.dot(D, offsets)[..., 0] * cotangent - a * lib.matvec(D, moves)) * (2 / line.eps)
