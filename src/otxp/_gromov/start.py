"""Where a solve begins."""

import math
from typing import NamedTuple, Self

from .._arrays import Array, namespace
from .problem import Gromov, Terms


class Start(NamedTuple):
    plan: Terms  # Its moments.
    matrix: Array | None  # The plan itself, if an exact solve may have to keep a share of it.
    f: Array
    g: Array
    settled: Array  # The value of an earlier solve at this eps, whose ties are broken; or NaN.

    @classmethod
    def at(cls, plan: Terms, matrix: Array | None = None) -> Self:
        xp = namespace(plan.rows)
        unknown = xp.full_like(plan.rows[..., :1], math.nan)
        return cls(plan, matrix, xp.zeros_like(plan.rows), xp.zeros_like(plan.columns), unknown)

    @property
    def transposed(self) -> "Start":
        core, rows, columns = self.plan
        matrix = None if self.matrix is None else self.matrix.mT
        return Start(Terms(core.mT, columns, rows), matrix, self.g, self.f, self.settled)


def independent(problem: Gromov, *, whole: bool) -> Start:
    """At the product of the weights, which is formed if it is wanted ``whole``."""
    p, q = problem.source.shares, problem.mass * problem.target.shares
    core = problem.cx.lowered(p[..., None]) * problem.cy.lowered(q[..., None]).mT
    matrix = p[..., None] * q[..., None, :] if whole else None
    return Start.at(Terms(core, problem.mass * p, q), matrix)
