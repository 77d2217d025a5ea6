"""Cases of partial transport. They are those of unbalanced transport, with a mass for the rho."""

import numpy as np

from . import draw_transport
from .ingredients import decades, pick
from .references import costs

MEMBERS = ["value", "value_linear", "value_entropy", "plan", "f", "g", "marginal_a", "marginal_b"]


def partial(case, form, rng):
    how = case.how
    shape = draw_transport._layout(case, form, {"matrix": 9, "cloud": 8, "grid": 2}, large=0)
    how.pop("points", None)
    how["of"], how["columns"] = pick(form, {"sinkhorn": 2, "emd": 1}), pick(form, {(): 1, (2,): 1})
    if how["of"] == "emd":
        case.options["method"] = pick(form, {"auto": 4, "lp": 1})
        draw_transport._gradient(case, form, {"value": 1})
    else:
        draw_transport._entropic_options(case, form, {None: 1})
        how["init"] = pick(form, {None: 8} | ({} if "iters" in case.options else {"noise": 1}))
        draw_transport._gradient(case, form, dict.fromkeys(MEMBERS, 1))
    how["mass"] = pick(form, {"max": 1, "number": 5})
    if case.gradient and how["mass"] != "max" and form.random() < 0.25:
        case.gradient = case.gradient[0], "mass"
    how["rho"] = "both"  # So that the totals differ.
    draw_transport._fill(case, form, rng, shape)
    for problem in case.problems:
        del problem["rho"]
        _add_mass(case, rng, problem)
    case.shared = tuple(name for name in case.shared if name != "rho")


def _add_mass(case, rng, problem):
    plain = {name: x.astype(float) for name, x in problem.items()}
    cost = costs.matrix(case, plain)
    a, b = (w.astype(float) for w in costs.weights(plain, cost.shape, balanced=False))
    most = min(a.sum(), b.sum())
    if case.gradient and case.how["mass"] == "max" and "b" in problem and "b" not in case.shared:
        problem["b"] *= 1.3  # Where the totals are equal, the smaller one has no derivative.
    if case.how["mass"] == "max":
        return
    shares = {rng.uniform(0.05, 0.95): 5}
    if not case.gradient:  # Whole points, nearly all, all, and next to nothing.
        whole = min(a[: rng.integers(len(a)) + 1].sum() / most, 1.0) or 0.5
        shares = {whole: 2, 1 - decades(rng, -9, -2): 1, 1.0: 1, decades(rng, -9, -2): 1} | shares
    problem["mass"] = np.asarray(most * pick(rng, shares), case.dtype)
