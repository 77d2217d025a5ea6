"""Cases for the sorting operators."""

import math

import numpy as np

from . import ingredients, precision
from .ingredients import decades, pick


def operator(case, form, rng):
    function, options, how = case.function, case.options, case.how
    case.kind = "values"
    n = int(
        form.integers(*pick(form, {(1, 10): 85, (10, 40): 13, (110, 160): 2 * (not case.batch)}))
    )
    options["squash"] = pick(form, {"sigmoid": 4, None: 1})
    if options["squash"] and case.form is None and case.number % 3 == 0:
        options["squash"] = "robust"
    how["eps"] = pick(form, {"zero": 1, "number": 6, "array": 2})
    if how["eps"] != "zero" and form.random() < 0.1:
        options["iters"] = pick(form, {1: 1, 5: 1})
    if function in ("soft_rank", "soft_sort", "soft_permutation"):
        options["descending"] = bool(form.random() < 0.3)
    if function in ("soft_rank", "soft_sort"):
        how["targets"] = pick(form, {None: 8, "count": 1, "array": 1})
        if how["targets"] == "count":
            options["targets"] = int(form.integers(2, 7))
    how["weights"] = pick(form, {None: 2, "mask": 1, "any": 1})
    if function in ("soft_rank", "soft_sort") and not (how["targets"] or "iters" in options):
        # Cases of one form share a compiled program, so there the number must not decide.
        how["isotonic"] = case.number % 5 < 2 if case.form is None else form.random() < 0.4
    if how.get("isotonic"):
        options["method"], how["weights"] = "isotonic", how["weights"] and "mask"
    if "iters" in options or how.get("isotonic"):
        options["check"] = case.number % 2 == 0 if case.form is None else form.random() < 0.5
    how["infinite"] = case.number % 7 < 2 and not (function == "soft_sort" and how["targets"])
    how["q"] = pick(form, {(): 1, (2,): 1}) if function == "soft_quantile" else None
    how["axis"] = pick(form, {-1: 3, 0: 1})
    how["module"] = case.library == "torch" and form.random() < 0.4
    if case.library not in ("numpy", "strict") and how["eps"] != "zero" and form.random() < 0.5:
        case.gradient = "value", pick(form, {"x": 5, "eps": 1, "weights": how["weights"] == "any"})
        how["eps"] = "array" if case.gradient[1] == "eps" else how["eps"]
    shared = ["targets", "q"] + ["eps"] * (how["eps"] != "array")
    for _ in range(math.prod(case.batch)):
        given = {k: x for first in case.problems[:1] for k, x in first.items() if k in shared}
        case.problems.append(_row(case, rng, n) | given)
    case.shared = tuple(name for name in shared if name in case.problems[0])
    if case.form is not None and how["eps"] == "number":  # So that jit sees its value.
        how["fixed eps"] = float(pick(form, {2**-7: 1, 2**-4: 1}))
        for row in case.problems:
            row["eps"] = np.asarray(how["fixed eps"], case.dtype)
    precision.halve(case, "x")


def _masked(case, rng, x, tame):
    """Add one to three mask values, to a few of the values or to most."""
    masks = [100, 1e3] if tame else [100, 1e3, 1e4, 1e9, 2e9, 1e30, np.finfo(case.dtype).max]
    if "iters" in case.options:  # An unconverged sort may exceed its values, and so overflow.
        masks = masks[:6]
    masks = rng.choice(masks, 3) * rng.choice([-1, -1, 1], 3)
    chosen = rng.random(len(x)) < pick(rng, {0.2: 2, 0.8: 1})
    # Where masked values tie, their exact ranks jump, and differences mean nothing.
    if tame and np.diff(np.sort(x)).min(initial=1) < 1e-3:
        return x
    return x + chosen * rng.choice(masks[: rng.integers(1, 4)], len(x))


def _row(case, rng, n):
    how, tame = case.how, case.gradient is not None
    x = rng.normal(size=n) ** pick(rng, {1: 4, 3: 1})
    # A quartile has a kink at a tie, and so has an isotonic sort.
    smooth = not (tame and (case.options["squash"] == "robust" or "method" in case.options))
    x = np.round(2 * x) if rng.random() < 0.2 and smooth else x
    if case.options["squash"]:
        x[-1] *= decades(rng, 1, 6) if not tame and rng.random() < 0.1 else 1
        x = x + (decades(rng, 1, 5) if rng.random() < 0.15 else 0)
        x = x * (decades(rng, -10, 10) if rng.random() < 0.3 else 1)
        x = _masked(case, rng, x, tame) if rng.random() < 0.3 else x
    else:
        x = x * decades(rng, -1, 0.5) + (decades(rng, 0, 3) if rng.random() < 0.2 else 0)
    span = (-2, 0) if tame else pick(rng, {(-3, -1): 6, (-4, -3): 1, (-1, 1): 2, (1, 8): 1})
    row = {"x": x, "eps": 0 if how["eps"] == "zero" else decades(rng, *span)}
    if how["infinite"]:
        ends = rng.random(n) < pick(rng, {0: 1, 0.3: 4, 0.8: 1})
        x[ends] = rng.choice([-np.inf, -np.inf, np.inf], ends.sum())
    count = n
    if how["weights"]:
        w = ingredients.weights(rng, n, tame) * decades(rng, -3, 3)
        if tame and case.options["squash"] == "robust":  # Equal weights put a quartile on a kink.
            w = w * rng.uniform(0.9, 1.1, n)
        row["weights"], count = w > 0 if how["weights"] == "mask" else w, np.count_nonzero(w)
        x[w == 0] = ingredients.junk(rng)
    if how.get("targets") == "array":
        row["targets"] = np.cumsum(rng.uniform(0.1, 0.5, 4))
    if case.function == "soft_topk_mask":
        row["k"] = rng.integers(count + 1) if rng.random() < 0.8 else rng.uniform(0, count)
    if how["q"] is not None:
        row["q"] = np.clip(rng.uniform(-0.1, 1.1, how["q"]), 0, 1)
    return {name: np.asarray(value, case.dtype) for name, value in row.items()}
