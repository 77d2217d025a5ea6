"""What all judges share: tolerances, how a fault is reported, and the check of a gradient."""

from typing import NamedTuple

import numpy as np

from ..references import costs
from ..references.entropic import WIDE_ULP

# A result may be off by this many times tol, relative to its natural scale. An error in the
# marginals is passed along chains of rows and columns, so a correct solver needs well over 1.
TOL_FACTOR = 30
# "A few ulps": how many roundings a number may have been through.
FEW_ULPS = 16


class Fault(NamedTuple):
    symptom: str  # Cases are grouped by this.
    detail: str = ""


def compare(name, got, expected, allowed, norm=None):
    """Fault ``got`` if it is too far off in any entry, or in the ``norm`` of the differences."""
    if np.shape(got) != np.shape(expected):
        yield Fault(f"{name} has the wrong shape", f"{np.shape(got)}, not {np.shape(expected)}")
        return
    off = np.abs(got - expected)
    off, allowed = np.broadcast_arrays(norm(off) if norm else off, allowed)
    if not np.isfinite(got).all():
        yield Fault(f"{name} is not finite", _show(got))
    elif (off > allowed).any():
        worst = np.argmax(np.where(off > allowed, off / allowed, 0))
        detail = f"by {off.flat[worst]:.3g}, where {allowed.flat[worst]:.3g} is allowed"
        yield Fault(f"{name} is off", f"{detail}: {_show(got)}, not {_show(expected)}")


def _show(x):
    return np.array2string(np.asarray(x, float), precision=9, threshold=40, max_line_width=200)


def centred(potential, weights):
    """The size of a potential about its mean, since its constant is free or has a closed form."""
    return np.abs(potential - weights @ potential / weights.sum())


# How far a correct entropic solver may be from the reference.
#
# It stops with marginals that are off by tol. It may also solve for costs that are each moved by a
# few ulps of their own size, or of their potentials' size. At a tiny eps, that moves the plan.


class Allowance:
    def __init__(self, case, truth, sizes):
        """``truth`` is the reference, and ``sizes`` are those of its costs."""
        self.truth, self.tol, self.ulp = truth, TOL_FACTOR * case.tol, case.ulp
        self.iters = case.options.get("iters")
        self.mass = (truth.a.sum() + truth.b.sum()) / 2
        self.moved = truth.plan.sum()
        self.tiny = float(np.finfo(case.dtype).tiny) / case.ulp * max(1, self.mass)
        self.shares = truth.plan / self.moved if self.moved > 0 else truth.plan
        if self.iters:  # Plain steps carry the whole potentials, and their roundings add up.
            potentials = self.iters * (np.abs(truth.f)[:, None] + np.abs(truth.g) + sizes)
        else:
            rows, columns = self.shares.sum(1) + 1e-300, self.shares.sum(0) + 1e-300
            potentials = centred(truth.f, rows)[:, None] + centred(truth.g, columns)
        self.cost_rounding = FEW_ULPS * case.ulp * (sizes + potentials)
        of_reference = FEW_ULPS * WIDE_ULP * (np.abs(truth.f)[:, None] + np.abs(truth.g))
        self.cost_rounding += of_reference

    @property
    def rounding(self):
        """The share of the plan that rounding the costs moves: at most about their rms over eps."""
        ratio = np.minimum(self.cost_rounding / self.truth.eps, 1e3)
        return np.expm1(np.sqrt((self.shares * np.minimum(ratio, 2) ** 2).sum()))

    @property
    def relative(self):
        return self.tol + self.rounding

    @property
    def plan(self):
        """In L1. With rho, the solver promises tol of what is transported, however little."""
        return self.relative * self.moved + self.tiny

    @property
    def work(self):
        """The natural scale of a value: sum P |C| + mass x eps, with eps capped by the spread.

        The largest cost plays no part, so light mass that must go far counts.
        """
        truth, allowed = self.truth, np.isfinite(self.truth.cost)
        spread = np.ptp(truth.cost[allowed]) or truth.eps
        work = truth.plan[allowed] @ np.abs(truth.cost[allowed])
        return work + max(self.mass, self.moved) * min(truth.eps, spread)

    @property
    def _cost_terms(self):
        return (self.truth.plan * np.abs(np.nan_to_num(self.truth.cost, posinf=0))).ravel()

    @property
    def own_plan(self):
        """What the reference's own error adds to a value, where long double rounds too much."""
        truth = self.truth
        sides = zip((truth.a, truth.b), (truth.f, truth.g), truth.rho, (1, 0), strict=True)
        residual = sum(
            np.abs(truth.plan.sum(axis) - w * np.exp(-x / rho)).sum() for w, x, rho, axis in sides
        )
        return (
            0 if self.iters else residual * np.abs(truth.cost[truth.plan > residual]).max(initial=0)
        )

    def value(self, more=0):
        """For a value whose other terms have the size ``more``."""
        truth = self.truth
        share = self.relative if self.iters else self.tol
        own = 100 * WIDE_ULP * (self.mass + self.mass**2) * truth.eps  # The reference's rounding.
        # A mass within a few roundings of 1 is taken for 1, and eps multiplies the difference.
        own += truth.eps * min(abs(self.mass - 1), FEW_ULPS * self.ulp) ** 2
        cost_rounding = (truth.plan * self.cost_rounding).sum()
        if self.iters:  # No step brings back the mass that rounding moves, whatever it costs.
            cost_rounding += (
                self._cost_terms @ np.expm1(np.minimum(self.cost_rounding / truth.eps, 2)).ravel()
            )
        # With rho, the rounding of a cost changes the mass that is transported.
        change = (self.shares * self.cost_rounding).sum() / (truth.eps + sum(truth.rho))
        return (share + change) * (self.work + more) + 2 * cost_rounding + own + self.tiny


# A gradient, against central differences of the reference along one random direction.

GRADIENT_SHARE = {"float32": 1e-2, "float64": 1e-4}
DIFFERENCE_STEP = 1e-4


def judge_gradient(case, problem, got, evaluate, step, unit, rounding=0):
    """``evaluate`` is the reference's output as a function of the problem.

    The direction changes the costs by about ``step``, or else its input by about its own size.
    ``unit`` is the natural size of the output's change, and ``rounding`` the share of that by which
    the dtype may round it.
    """
    name, gradient = case.gradient[1], got["gradient"]
    label = f"the gradient of {case.gradient[0]} for {name}"
    present = _present(problem, name)
    if name in ("cost", "x", "y") and gradient[~present].any():
        yield Fault(f"{label} is not 0 at padding", f"{gradient}")
        return
    if not np.isfinite(gradient[present]).all():
        yield Fault(f"{label} is not finite", f"{gradient}")
        return
    direction = np.where(present, _direction(case, problem, name, present, step), 0)
    weights = got["cotangent"].ravel()

    def at(t):
        return weights @ np.ravel(evaluate(problem | {name: problem[name] + t * direction}))

    terms = np.where(present, gradient, 0) * direction
    share = max(GRADIENT_SHARE[case.dtype], TOL_FACTOR * case.tol) + 10 * rounding
    allowed = share * (np.abs(terms).sum() + unit) + 1e-30
    slope = (at(DIFFERENCE_STEP) - at(-DIFFERENCE_STEP)) / (2 * DIFFERENCE_STEP)
    if abs(terms.sum() - slope) > allowed:
        # The derivative is taken where the solver stopped. Near a kink, any slope that is found
        # within that distance is right.
        h, middle = max(DIFFERENCE_STEP, TOL_FACTOR * case.tol), at(0)
        allowed += abs(at(h) - 2 * middle + at(-h)) / h + abs((at(h) - at(-h)) / (2 * h) - slope)
        allowed += WIDE_ULP * abs(middle) / DIFFERENCE_STEP  # The differences' own rounding.
    yield from compare(label, terms.sum(), slope, allowed)


def _present(problem, name):
    """Which entries of an input take part."""
    x = problem[name]
    a, b = problem.get("a", problem.get("weights")), problem.get("b")
    present = np.isfinite(x)
    if name in ("a", "b", "weights", "measures"):
        return x > 0
    if name == "cost" and a is not None:
        return present & (a[:, None] > 0) & (b > 0)
    if (w := {"x": a, "y": b}.get(name)) is not None:
        return present & (w > 0).reshape(w.shape + (1,) * (x.ndim - w.ndim))
    return present


def _direction(case, problem, name, present, step):
    x = problem[name]
    noise = np.random.default_rng(case.number).uniform(-1, 1, x.shape)
    if name in ("a", "b") and not case.how.get("rho"):  # The masses must stay equal.
        return x * (noise - (x * noise).sum() / x.sum())
    if name not in ("cost", "x", "y"):
        return x * noise
    if name == "cost" or case.kind == "values":
        return step * noise
    # Points move so far that no cost changes by much more than the step.
    pairs = np.ix_(*(_present(problem, side).all(1) for side in "xy"))
    before, small = costs.matrix(case, problem)[pairs], 1e-9 * np.abs(x[present]).max() or 1e-9
    after = costs.matrix(case, problem | {name: x + small * noise})[pairs]
    reach = np.abs(problem["x"][pairs[0]] - problem["y"][pairs[1]]).max() or 1
    return noise * min(small * step / np.abs(after - before).max(), reach)
