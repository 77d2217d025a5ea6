"""Derivatives of a dense cost's kernel and plan, in a few passes where a tape would take dozens.

None of the plan's rules reads its value, since users may write to that.
"""

import math
from typing import TYPE_CHECKING, TypeAlias

from .._arrays import Array, Local, Shortcut, library, namespace
from .._core.cost import Arrays, Cost

if TYPE_CHECKING:
    from .dense import Dense

# The arguments of `Dense.log_plan`; and those of `Dense.plan`, with its kernel.
Logged: TypeAlias = tuple["Dense", Array, Array, Array, Array, Array]
Planned: TypeAlias = tuple["Dense", Array, Array, Array, Array, Array, Array]


def kernel_rule(kernel: Array, inputs: Arrays) -> Local[Arrays]:
    factor = -1 / inputs[-1]

    def backwards(cotangent: Array) -> tuple[Array]:
        gradient = cotangent * kernel
        gradient *= factor
        return (gradient,)

    return Local(lambda near: kernel * factor * near[0], Shortcut(inputs[:1], backwards))


def scaled(matrix: Array, u: Array, v: Array) -> Array:
    """diag(u) ``matrix`` diag(v), with one new array."""
    result = matrix * v[..., None, :]
    result *= u[..., None]
    return result


def for_plan(cost: "Dense", kernel: Array, eps: Array, u: Array, v: Array, x: Array) -> Arrays:
    """From the cotangent x of the plan, the gradients for the stored cost, u and v."""
    lib, terms = library(x), x * kernel
    for_u, for_v = lib.matvec(terms, v), lib.vecmat(u, terms)
    terms *= v[..., None, :]
    terms *= (u / -eps)[..., None]
    return terms.mT if cost.flipped else terms, for_u, for_v


def for_log_plan(cost: "Dense", eps: Array, rows: Array, columns: Array, x: Array) -> Arrays:
    """The same for the log, log u and log v. ``rows`` and ``columns`` flag those without mass."""
    xp = namespace(x)
    terms = xp.where((cost.matrix == math.inf) | (rows[..., None] | columns[..., None, :]), 0.0, x)
    for_u, for_v = xp.sum(terms, axis=-1), xp.sum(terms, axis=-2)
    terms *= -1 / eps[..., None]
    return terms.mT if cost.flipped else terms, for_u, for_v


def plan_formula(inputs: Planned) -> Array:
    cost, F, G, eps, u, v, _ = inputs
    return cost.kernel(F, G, eps).matrix * library(u).matmul(u[..., None], v[..., None, :])


def plan_rule(_: Array, inputs: Planned) -> Local[Planned]:
    cost, _, _, eps, u, v, kernel = inputs
    shortcut = Shortcut((cost.stored, u, v), lambda x: for_plan(cost, kernel, eps, u, v, x))
    return Local(plan_formula, shortcut)


def log_plan_formula(inputs: Logged) -> Array:
    return Cost.log_plan(*inputs)


def log_plan_rule(_: Array, inputs: Logged) -> Local[Logged]:
    cost, _, _, eps, log_u, log_v = inputs
    empty = log_u == -math.inf, log_v == -math.inf
    shortcut = Shortcut((cost.stored, log_u, log_v), lambda x: for_log_plan(cost, eps, *empty, x))
    return Local(log_plan_formula, shortcut)
