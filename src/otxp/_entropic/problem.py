"""The entropic problem, and the marginals that potentials ask for."""

from typing import NamedTuple

from .._arrays import Array, Record, library
from .._costs.base import Cost


class Dual(NamedTuple):
    f: Array
    g: Array
    rows: Array  # a exp(-f / rho): the row sums that f asks for
    columns: Array  # b exp(-g / rho)
    shift: Array


class Entropic(Record):
    """Minimise <P, C> + eps KL(P | a x b) + KL(P 1 | a) / slack_a + KL(P.T 1 | b) / slack_b.

    A slack is 1 / rho, so 0 holds a marginal exactly. ``slack`` is None if both are held.
    A ``relative`` error takes each column's miss as a share of its own weight, not of the mass.
    A ``bare`` value leaves out the mass of a x b, which would drown a difference of values.
    """

    static = ("relative", "bare")
    cost: Cost
    a: Array
    b: Array
    eps: Array
    slack: tuple[Array, Array] | None = None
    relative: bool = False
    bare: bool = False

    @property
    def transposed(self) -> "Entropic":
        slack = self.slack and (self.slack[1], self.slack[0])
        return Entropic(
            self.cost.transposed, self.b, self.a, self.eps, slack, self.relative, self.bare
        )

    @property
    def mass(self) -> Array:
        total = library(self.a).total
        return (total(self.a) + total(self.b)) / 2

    @property
    def product_mass(self) -> Array:
        total = library(self.a).total
        return 0.0 if self.bare else total(self.a) * total(self.b)

    @property
    def contraction(self) -> Array:
        """The factor by which relaxed marginals shrink an iteration's Jacobian."""
        return 1.0 if self.slack is None else self.damping[0] * self.damping[1]

    @property
    def damping(self) -> tuple[Array, Array]:
        """rho / (rho + eps) for each side: an optimal potential over the soft minimum."""
        assert self.slack is not None
        return 1 / (1 + self.eps * self.slack[0]), 1 / (1 + self.eps * self.slack[1])

    def relax(self, softmin: Array, g: Array, *, shifted: bool = True) -> Dual:
        """Complete g by the best f and the best shift.

        ``softmin`` is that of C - g. A constant moved from f to g changes an unbalanced problem,
        and plain steps find the best one only at the rate eps / rho. It is the one that gives both
        marginals the same mass (Sejourne, Vialard and Peyre, 2022), so it is applied here.
        """
        if self.slack is None:
            return Dual(softmin, g, self.a, self.b, 0.0)
        xp = library(g).xp
        damping = self.damping[0]
        rate_a, rate_b = self.slack[0] * damping, self.slack[1]
        if not shifted:
            rows, columns = _decay(self.a, rate_a * softmin), _decay(self.b, rate_b * g)
            return Dual(damping * softmin, g, rows, columns, 0.0)
        log_a, shape_a = tilt(self.a, -rate_a * softmin)
        log_b, shape_b = tilt(self.b, -rate_b * g)
        shift = (log_b - log_a) / (rate_a + rate_b)
        mass = xp.exp((rate_b * log_a + rate_a * log_b) / (rate_a + rate_b))
        return Dual(damping * (softmin - shift), g + shift, mass * shape_a, mass * shape_b, shift)


def bounded(weights: Array, x: Array) -> Array:
    """x, except that exp(-x) cannot overflow at zero weights, where it would make 0 x inf."""
    lib = library(x)
    return lib.xp.where(weights > 0, x, lib.at_least(x, -50.0))


def _decay(weights: Array, x: Array) -> Array:
    return weights * library(x).xp.exp(-bounded(weights, x))


def tilt(weights: Array, exponent: Array) -> tuple[Array, Array]:
    """The log of the mass of weights x exp(exponent), and that measure with mass 1."""
    lib = library(weights)
    xp = lib.xp
    top = lib.largest(xp.where(weights > 0, lib.constant(exponent), -xp.inf))
    tilted = _decay(weights, top - exponent)
    mass = lib.total(tilted)
    return top + xp.log(mass), tilted / mass
