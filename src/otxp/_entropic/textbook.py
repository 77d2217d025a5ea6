"""A fixed number of plain iterations, through which derivatives flow.

Where it is safe, several iterations are `products` with one kernel. Otherwise they are taken in
`logs`. A derivative keeps the potentials between kernels, and builds each kernel again.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._arrays import Array, library, ulp
from .._core.kernel import Kernel
from .._kernels import glance
from .finish import exact_transform, is_hot
from .logs import Halfway, iterated, last_iteration, update
from .problem import Entropic
from .products import Reached, products, safe_count
from .scaling import Scaling, scaling_of
from .tape import Stage

# Roundings of eps within which a potential that was read from a kernel's sums is only noise.
NOISE = 32

Sides = tuple[bool, bool]


class Steps(NamedTuple):
    count: int  # type: ignore[assignment]
    per_kernel: int = 0  # Iterations; or 0 for the log domain.
    padded: bool = False  # Whether some weights are zero.


class Iterated(NamedTuple):
    scaling: Scaling  # It holds the soft minimum of its g, which makes the last update of f.
    # The rest are constants.
    columns: Array  # The column sums of the plan of mass 1.
    before: Array  # The f from which `sharpened` starts.
    kernel: Kernel | None  # That of the scaling, if there are stages.
    stages: tuple[Stage, ...]


def steps_for(problem: Entropic, iters: int, even: Sides) -> Steps:
    """Weights that are not known to be ``even`` are looked at, if that is allowed."""
    if not (problem.balanced and problem.cost.has_blocks):
        return Steps(iters)
    lib, spread, padded = library(problem.a), 1.0, False
    for side, is_even in zip((problem.source, problem.target), even, strict=True):
        if is_even:
            spread *= side.shares.shape[-1]
        elif (least := glance(lib.compiled(_least_shares, lib.constant(side.shares)))) is None:
            return Steps(iters)
        else:
            spread /= float(np.min(least[..., 1], initial=1.0))
            padded = padded or not np.all(least[..., 0] > 0)
    return Steps(iters, min(iters, safe_count(spread, problem.a)), padded)


def _least_shares(shares: Array) -> Array:
    """The least, and the least that is not 0."""
    lib = library(shares)
    positive = lib.xp.where(shares > 0, shares, 1.0)
    return lib.xp.concat([lib.least(shares), lib.least(positive)], axis=-1)


def textbook(problem: Entropic, f: Array, *, steps: Steps, record: bool = False) -> Iterated:
    """``steps.count`` iterations from f. Only those that nothing tracks can be recorded."""
    lib, first, (count, per_kernel, padded) = library(f), f, steps
    xp, tape = lib.xp, list[Stage]() if record else None

    def on_one_kernel(count: int, f: Array, keep: bool = False) -> Reached:
        reached = products(problem, f, count, padded=padded, keep=keep)
        if tape is not None:
            tape.append(reached.stage)
        return reached

    def next_f(count: int, f: Array) -> Array:
        reached = on_one_kernel(count, f)
        return reached.stage.F - problem.eps * reached.log_s

    # Products give the rows their potential at a weight of zero too, but not the columns.
    last = count if not per_kernel else 1 if padded else (count - 1) % per_kernel + 1
    if per_kernel:
        kernels, rest = divmod(count - last, per_kernel)
        f = lib.repeat(kernels, functools.partial(next_f, per_kernel), f)
        f = next_f(rest, f) if rest else f
    if per_kernel and not padded:
        w, log_s, stage, kernel = on_one_kernel(last, f, keep=record)
        eps, b, f, *logs = lib.constant((problem.eps, problem.target.shares, f, w, log_s))
        F, G = stage.F, stage.G
        scaling = Scaling(G + eps * logs[0], F - eps * logs[1], F, G, xp.ones_like(G), w, log_s)
        columns = b * (stage.v[..., -2, :] / stage.v[..., -1, :])
        before = F - eps * xp.log(stage.s[..., -2, :]) if last > 1 else f
        return Iterated(scaling, columns, before, kernel, tuple(tape or ()))

    f, g = last_iteration(problem, f, last, tape)
    scaling, kernel = scaling_of(problem, g)
    fixed, unit, kernel, f = lib.constant((scaling, problem.without_cost, kernel, f))
    if tape is not None:
        G = fixed.G + unit.eps * xp.log(unit.target.shares / fixed.beta)
        tape.append(Halfway(fixed.F, G, fixed.log_s, of_g=False))
    columns, before = (
        fixed.column_sums(unit, kernel),
        f if problem.balanced else lib.constant(first),
    )
    return Iterated(scaling, columns, before, kernel if record else None, tuple(tape or ()))


def levelled(problem: Entropic, f: Array) -> Array:
    """A first f without a constant that would change nothing, and cost digits at every step."""
    lib = library(f)
    if problem.relaxed:
        return f
    top = lib.largest(lib.xp.where(problem.a > 0, lib.constant(f), -lib.xp.inf))
    return lib.xp.where(problem.a > 0, f - top, 0.0)


def sharpened(
    problem: Entropic, scaling: Scaling, before: Array, *, iters: int
) -> tuple[Array, Array]:
    """g and its soft minimum again, if eps is so large that kernels lose their digits.

    At such an eps a balanced iteration forgets the noise in its f, so the last one is enough.
    """
    lib, hot = library(before), is_hot(problem, scaling)
    xp = lib.xp

    def again(rough: tuple[Array, Array]) -> tuple[Array, Array]:
        if problem.balanced:
            f = levelled(problem, before)
            f = xp.where(xp.abs(f) < NOISE * ulp(f) * problem.eps, 0.0, f)
        else:
            f = iterated(exact_transform, problem, before, iters - 1)
        g = update(exact_transform, problem.transposed, f)
        return lib.select(hot, (g, exact_transform(problem, g)), rough)

    return lib.when(xp.any(hot), again, (scaling.g, scaling.softmin))
