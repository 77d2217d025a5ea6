"""The Sinkhorn divergence, whose natural scale does not grow with eps."""

import numpy as np

from ..references import costs
from ..references.entropic import NoReferenceError
from . import gradients
from .allowance import Allowance
from .common import compare
from .sinkhorn import Reference, default_eps, honest_error


def _three(case, problem, eps, hints=(None,) * 3):
    """The problems across, within a and within b."""
    across = Reference(case, problem, eps, hints[0])
    references = [across]
    for points, w, hint in ("x", across.a, hints[1]), ("y", across.b, hints[2]):
        own = {"x": problem[points], "y": problem[points]} if case.kind == "cloud" else {}
        hint = np.zeros_like(w) if hint is None else hint
        references.append(Reference(case, problem | own | {"a": w, "b": w}, eps, hint))
    return references


def _divergence(references):
    # The constants of the three values cancel against the term of the masses.
    across, *within = (r.member("value") - r.truth.eps * r.a.sum() * r.b.sum() for r in references)
    return across - sum(within) / 2


def judge(case, problem, got):
    eps = problem.get("eps")
    if eps is None:
        cost = costs.matrix(case, problem)
        eps = default_eps(case, problem, cost, *costs.weights(problem, cost.shape))[0]
    if eps is None:
        yield from compare("value", got["value"], got["value"], 0)
        return
    references = _three(case, problem, eps)
    expected = _divergence(references)
    if not all(r.plan.sum() < np.finfo(case.dtype).max for r in references):
        raise NoReferenceError  # With negative costs and a tiny rho, the mass itself overflows.
    sizes = [costs.sizes(case, r.problem, r.cost)[r.pairs] for r in references]
    allowances = [Allowance(case, r.truth, s) for r, s in zip(references, sizes, strict=True)]
    allowed = sum(allowance.value(abs(expected) / 3) for allowance in allowances)
    yield from compare("value", got["value"], expected, allowed)
    if "plan" in got:  # That of `debiased_sinkhorn` within a.
        own, flat = references[1], {name: got[name].ravel() for name in "fg"}
        yield from compare("plan", got["plan"], own.plan, allowances[1].plan, np.sum)
        yield from honest_error(case, problem, got | flat, own.a, own.a)
    if "gradient" in got:
        truth, hints = references[0].truth, [r.member("g") for r in references]
        step = min(eps, *truth.rho, np.ptp(truth.cost) or np.inf)
        unit = abs(expected) + sum(allowance.work for allowance in allowances)
        if case.gradient[1] in "xy":
            unit = step * max(allowance.moved for allowance in allowances)

        def evaluate(moved):
            return _divergence(_three(case, moved, moved["eps"], hints))

        blur = sum(allowance.rounding for allowance in allowances)
        yield from gradients.judge(case, problem, got, evaluate, step, unit, blur)
