"""What one side of a plan must sum to: its weights exactly, or something close for a price.

`Fixed` holds the weights, and `Relaxed` charges a KL divergence from them. `Penalised` is the base
class for any other convex penalty. The sides of partial transport are in `bounded`.

The solver finds a plan of mass 1, and scales it afterwards. So a marginal works with shares, which
are the weights over their mass, and a constant added to a potential changes nothing but that side's
term of the dual objective.

A `Marginal` has the formulas in the potentials. Each time the solver builds a kernel, it asks each
side for an `Update`, which has the same formulas in the sums of that kernel.
"""

import dataclasses
import math
from abc import abstractmethod
from typing import NamedTuple, Self

from .._backend import Array, Record, library, replace, ulp
from .arithmetic import capped_exponent, log_of_positive, soft_minimum
from .cost import Kernel, ProxDiv, absorption_threshold

# A mass within this many ulps of 1 counts as exactly 1. Its log would otherwise be multiplied by
# eps and by rho, which may be 1e8 times the costs.
UNIT_ROUNDINGS = 8

# A row whose mass is this many absorption thresholds below its share, in logs, is left out of the
# column sums. Its products with the kernel would be subnormal, and so very slow.
IDLE = 1.5


class Marginal(Record):
    """One side of a problem: its weights, and what it demands of the plan's sums on that side."""

    weights: Array
    shares: Array  # The weights over their mass.
    mass: Array

    def on(self, weights: Array) -> Self:
        """The same constraint for other weights."""
        mass = library(weights).total(weights)
        return replace(self, weights=weights, shares=weights / mass, mass=mass)

    @property
    def log_mass(self) -> Array:
        """The log of the mass. It is exactly 0 for weights that sum to 1 up to rounding."""
        lib = library(self.mass)
        log = lib.xp.log(self.mass)
        fixed = lib.constant(log)
        return log - lib.xp.where(lib.xp.abs(fixed) <= UNIT_ROUNDINGS * ulp(log), fixed, 0.0)

    @property
    def slack(self) -> Array | float:
        """1 / rho for a side with the penalty rho KL, and 0 for any other."""
        return 0.0

    @abstractmethod
    def softened(self, eps: Array) -> "Marginal":
        """The side whose `dual` and `target_marginal` take a soft minimum in place of a potential.

        They are those of the semi-dual, in which this side's potential is the best one for the
        other side's. For a KL penalty, that adds eps to rho.
        """

    @abstractmethod
    def target_marginal(self, potential: Array) -> Array:
        """The shares that this side asks for at a potential."""

    @abstractmethod
    def dual(self, potential: Array) -> Array:
        """This side's term of the dual objective. Its gradient is the target marginal."""

    @abstractmethod
    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        """The best potential for a soft minimum: one half of a Sinkhorn iteration.

        The constant in the result is the right one if the `dual` of the soft minimum is ``level``,
        or 0 by default.
        """

    @abstractmethod
    def as_rows(self, F: Array, eps: Array) -> "Update":
        """The update of this side as the rows of a kernel that has absorbed F."""

    @abstractmethod
    def as_columns(self, g: Array, eps: Array) -> "Update":
        """The update of this side as the columns of a kernel that has absorbed g."""

    def kl_penalty(self, divergence: Array) -> Array | float:
        """rho times a KL divergence from the weights, or 0 for a side that has no finite rho."""
        return 0.0

    def dual_gradient(self, excess: Array) -> Array:
        """The gradient of `dual` for the shares, where ``excess`` is the potential less that dual.

        Bounded and penalised sides have derivatives of their own, and are never asked.
        """
        return excess

    def at_new_eps(self, potential: Array, old: Array, new: Array) -> Array:
        """The best potential at the ``new`` eps, for the soft minimum that gave it at the old."""
        return potential


class Linearized(NamedTuple):
    """What the Jacobian of an iteration needs to know of the rows."""

    marginal: Array
    # How freely each row's sum follows the kernel while the total is held: 0 or False for a sum
    # that is held itself, up to 1 or True for one that pays no price. It is None for a `Fixed`
    # side, and for a `Relaxed` one, whose `damping` says the same for all rows.
    free: Array | None = None


class Ceiling(NamedTuple):
    """How the columns of a `Bounded` side stand to the upper limit of their potential."""

    # The columns that could take more mass, and whose potential so belongs at that limit.
    free: Array
    # The step in z that would take each column's potential to the limit.
    rise: Array


class Update(Record):
    """One side's part in a Sinkhorn iteration. This class itself serves a `Fixed` side.

    The columns are asked about ``z``, the move of their potential since the kernel was built, in
    units of eps x damping. The rows are asked about ``s``, the row sums K v.
    """

    shares: Array  # The target marginal at z = 0.

    def damped(self, z: Array) -> Array:
        """The move z in units of eps."""
        return z

    def target_marginal(self, z: Array) -> Array:
        """The shares that this side asks for after the move z."""
        return self.shares

    def column_targets(self, z: Array, sums: Array, floor: Array) -> tuple[Array, Ceiling | None]:
        """What the column ``sums`` should be. Sums below ``floor`` are not known accurately."""
        return self.target_marginal(z), None

    def moved(self, z: Array) -> Self:
        """The same columns, for moves that are counted from z."""
        return replace(self, shares=self.target_marginal(z))

    def reweighted(self, factors: Array) -> Self:
        """The same columns, with their weights times ``factors``."""
        return replace(self, shares=_of_mass_one(self.shares * factors))

    def linearize(self, s: Array) -> Linearized:
        """The rows after their update for the sums s."""
        return Linearized(self.shares)

    @property
    def proxdiv(self) -> ProxDiv:
        """The map from s to the rows' new factors u, up to a factor that all rows share."""
        return ProxDiv(self.shares)

    def sweep(self, kernel: Kernel, v: Array) -> tuple[Array, Array]:
        """s = K v, and K.T u for the rows' new factors u."""
        return kernel.sweep(v, self.proxdiv)

    def normalised(self, sums: Array, targets: Array) -> Array:
        """The plan's column sums, without the common factor that `proxdiv` leaves open."""
        return sums

    def gain_of_rows(self, s: Array, df: Array) -> Array:
        """The rise of the rows' dual if their soft minimum moves by df, both in units of eps."""
        return self._gain(self.linearize(s).marginal, df)

    def gain_of_columns(self, targets: Array, z: Array, dz: Array) -> Array:
        """The rise of the columns' dual, in units of eps, from z to z + dz."""
        return self.damped(self._gain(targets, dz))

    def _gain(self, targets: Array, move: Array) -> Array:
        return library(move).dot(targets, move)


class Fixed(Marginal):
    """The plan's marginal must equal the weights."""

    @classmethod
    def of(cls, weights: Array) -> "Fixed":
        mass = library(weights).total(weights)
        return cls(weights, weights / mass, mass)

    def softened(self, eps: Array) -> Marginal:
        return self

    def target_marginal(self, potential: Array) -> Array:
        return self.shares

    def dual(self, potential: Array) -> Array:
        return library(potential).dot(self.shares, potential)

    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        return softmin

    def as_rows(self, F: Array, eps: Array) -> Update:
        return Update(self.shares)

    def as_columns(self, g: Array, eps: Array) -> Update:
        return Update(self.shares)


class Relaxed(Marginal):
    """The plan's marginal p pays rho KL(p | weights). An infinite rho holds it exactly."""

    rho: Array

    @classmethod
    def like(cls, side: Marginal, rho: Array) -> "Relaxed":
        return cls(side.weights, side.shares, side.mass, rho)

    @property
    def slack(self) -> Array:
        return 1 / self.rho

    @property
    def finite_rho(self) -> tuple[Array, Array]:
        """Whether rho is finite; and rho with 1 in place of inf, which keeps derivatives finite."""
        finite = self.rho != math.inf
        return finite, library(finite).xp.where(finite, self.rho, 1.0)

    def softened(self, eps: Array) -> Marginal:
        return replace(self, rho=self.rho + eps)

    def target_marginal(self, potential: Array) -> Array:
        lib = library(potential)
        least = -lib.largest(lib.xp.where(self.shares > 0, -lib.constant(potential), -math.inf))
        exponent = capped_exponent((least - potential) * self.slack, self.shares)
        return _of_mass_one(self.shares * lib.xp.exp(exponent))

    def dual(self, potential: Array) -> Array:
        lib, (finite, rho) = library(potential), self.finite_rho
        soft = soft_minimum(potential, self.shares, rho)
        return lib.xp.where(finite, soft, lib.dot(self.shares, potential))

    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        factor = damping(self, eps)
        if level is None:
            return factor * softmin
        # This is level + factor x (softmin - level), written as a weighted mean because the
        # difference from a huge level would round the soft minimum away.
        return factor * softmin + (eps * self.slack * factor) * level

    def as_rows(self, F: Array, eps: Array) -> Update:
        return self._update(self.softened(eps).target_marginal(F), eps)

    def as_columns(self, g: Array, eps: Array) -> Update:
        return self._update(self.target_marginal(g), eps)

    def kl_penalty(self, divergence: Array) -> Array:
        finite, rho = self.finite_rho
        return library(rho).xp.where(finite, rho * divergence, 0.0)

    def dual_gradient(self, excess: Array) -> Array:
        xp, (finite, rho) = library(excess).xp, self.finite_rho
        soft = -rho * xp.expm1(capped_exponent(-excess / rho, self.shares))
        return xp.where(finite, soft, excess)

    def at_new_eps(self, potential: Array, old: Array, new: Array) -> Array:
        change = damping(self, new) / damping(self, old) - 1
        return potential + change * (potential - self.dual(potential))

    def _update(self, targets: Array, eps: Array) -> Update:
        return _RelaxedUpdate(targets, damping(self, eps), eps / (self.rho + eps))


class _RelaxedUpdate(Update):
    """The update of a `Relaxed` side, whose factor is raised to the power ``damping``."""

    damping: Array
    complement: Array  # 1 - damping, without the rounding of that difference.

    def damped(self, z: Array) -> Array:
        return self.damping * z

    def target_marginal(self, z: Array) -> Array:
        return _of_mass_one(self.shares * library(z).xp.exp(-self.complement * z))

    @property
    def proxdiv(self) -> ProxDiv:
        return ProxDiv(self.shares, self.damping)

    def normalised(self, sums: Array, targets: Array) -> Array:
        # Where all pairs are forbidden no mass moves, and so none is misplaced.
        lib = library(sums)
        mass = lib.total(sums)
        return lib.xp.where(mass == 0, targets, sums / mass)

    def linearize(self, s: Array) -> Linearized:
        s = library(s).xp.where(s == 0, 1.0, s)
        return Linearized(_of_mass_one(self.shares * s**self.complement))

    def _gain(self, targets: Array, move: Array) -> Array:
        lib = library(move)
        # An infinite rho makes the complement 0. The formula tends to <targets, move> there.
        complement = lib.at_least(self.complement, ulp(move) ** 2)
        return -lib.xp.log1p(lib.dot(targets, lib.xp.expm1(-complement * move))) / complement


def _of_mass_one(weights: Array) -> Array:
    return weights / library(weights).total(weights)


def damping(side: Marginal, eps: Array) -> Array:
    """rho / (rho + eps), which is the ratio of the best potential to the soft minimum."""
    return 1 / (1 + eps * side.slack)


class Response(NamedTuple):
    """The best marginal of mass 1 for a side, given the potential of the other side."""

    logs: Array  # For each point, log(its mass / its share).
    # The derivative of each of those logs for the same point's argument, if the total mass were not
    # held. It becomes `Linearized.free`.
    free: Array


class Penalised(Marginal):
    """The marginal p pays a convex penalty, which is a sum over its points.

    A subclass supplies `price` and `respond`. The other side must be `Fixed` and have the same
    mass. The solver makes this side the rows, whose potential it eliminates, so it needs to know
    nothing else about the penalty. Only converged solves take such a side, and ``iters`` does not.
    """

    eps: Array | None = dataclasses.field(default=None, kw_only=True)  # Set by `softened`.

    @abstractmethod
    def price(self, p: Array) -> Array:
        """The penalty (..., 1) for a marginal p of mass 1. The plan pays it per unit of mass."""

    @abstractmethod
    def respond(self, logs: Array, eps: Array) -> Response:
        """The p of mass 1 that minimises price(p) + eps KL(p | shares x exp(logs)).

        It must be differentiable, and a constant added to ``logs`` must not change it.
        """

    def softened(self, eps: Array) -> Marginal:
        return replace(self, eps=eps)

    def target_marginal(self, potential: Array) -> Array:
        assert self.eps is not None
        return self.as_rows(potential, self.eps).target_marginal(0 * potential)

    def dual(self, potential: Array) -> Array:
        assert self.eps is not None
        p = self.target_marginal(potential)
        return library(p).dot(p, self.prox(potential, self.eps)) + self.price(p)

    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        return softmin + eps * self.as_rows(softmin, eps).response(0 * softmin).logs

    def as_rows(self, F: Array, eps: Array) -> "_PenalisedRows":
        return _PenalisedRows(self.shares, self, (library(F).dot(self.shares, F) - F) / eps, eps)

    def as_columns(self, g: Array, eps: Array) -> Update:
        raise TypeError("Only one side of a problem may be Penalised, and the other must be Fixed.")


class CoupledRows(Update):
    """The update of rows whose masses depend on all the row sums, since their total is held."""

    @abstractmethod
    def response(self, log_s: Array) -> Response:
        """The best marginal, if the kernel's rows sum to exp(log_s)."""

    def masses(self, logs: Array) -> Array:
        return self.shares * library(logs).xp.exp(logs)

    def target_marginal(self, z: Array) -> Array:
        return self.masses(self.response(-z).logs)

    def linearize(self, s: Array) -> Linearized:
        logs, free = self.response(log_of_positive(s))
        return Linearized(self.masses(logs), free)

    def sweep(self, kernel: Kernel, v: Array) -> tuple[Array, Array]:
        """The passes cannot be fused, since no factor is known before all the row sums are."""
        s = kernel.rows(v)
        logs = self.response(log_of_positive(s)).logs
        rows = library(s).xp.where(logs < -IDLE * absorption_threshold(s), 0.0, self.masses(logs))
        return s, kernel.columns(ProxDiv(rows)(s))


class _PenalisedRows(CoupledRows):
    side: Penalised
    logs: Array  # -F / eps, about its mean.
    eps: Array

    def response(self, log_s: Array) -> Response:
        return self.side.respond(self.logs + log_s, self.eps)

    def gain_of_rows(self, s: Array, df: Array) -> Array:
        lib, log_s = library(s), log_of_positive(s)

        def dual(log_s: Array) -> Array:
            logs = self.response(log_s).logs
            p = self.masses(logs)
            return lib.dot(p, logs - (self.logs + log_s)) + self.side.price(p) / self.eps

        # The solver must not reject a step for what is only the rounding of this difference.
        rounding = ulp(s) * (1 + lib.dot(self.shares, lib.xp.abs(self.logs)))
        return dual(log_s - df) - dual(log_s) + UNIT_ROUNDINGS * rounding
