"""A gradient, against central differences of the reference along one random direction."""

import numpy as np

from ..references import costs
from ..references.entropic import WIDE_ULP
from .common import MODEST, Fault, compare

SHARE = {"float32": 1e-2, "float64": 1e-4}
STEP = 1e-4


def judge(case, problem, got, evaluate, step, unit, rounding=0):
    """``evaluate`` is the reference's output as a function of the problem.

    The direction changes the costs by about ``step``, or else its input by about its own size.
    ``unit`` is the natural size of the output's change, and ``rounding`` the share of that by which
    the dtype may blur it.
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
    share = max(SHARE[case.dtype], MODEST * case.tol) + 10 * rounding
    allowed = share * (np.abs(terms).sum() + unit) + 1e-30
    slope = (at(STEP) - at(-STEP)) / (2 * STEP)
    if abs(terms.sum() - slope) > allowed:
        # The derivative is taken where the solver stopped. Near a kink, any slope that is found
        # within that distance is right.
        h, middle = max(STEP, MODEST * case.tol), at(0)
        allowed += abs(at(h) - 2 * middle + at(-h)) / h + abs((at(h) - at(-h)) / (2 * h) - slope)
        allowed += WIDE_ULP * abs(middle) / STEP  # The differences' own rounding.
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
