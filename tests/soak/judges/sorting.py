"""The sorting operators. Their outputs are averages under a plan, and as good as that plan."""

import numpy as np

from ..references import sorting
from ..references.sorting import Isotonic, Sorting
from .common import FEW_ULPS, TOL_FACTOR, Allowance, Fault, compare, judge_gradient

# However light an item is, its output must be within this share of the outputs' range.
LIGHT = 0.02


def judge(case, problem, got):
    if sorting.has_infinite(problem):
        yield from _judge_ends(case, problem, got)
    else:
        problem = problem | {"unmoved": problem["x"]}  # Differences keep a row's outliers.
        yield from (_judge_isotonic if "method" in case.options else _judge)(case, problem, got)


def _judge_ends(case, problem, got):
    """Check the infinite values, and judge the rest as a problem in which they are padding."""
    split = sorting.Split(case, problem)
    expected, fixed = split.fixed()
    value, infinite = got["value"], np.isinf(expected)
    if value.shape != expected.shape or (value[infinite] != expected[infinite]).any():
        yield Fault("the ends are not in their places", f"{value} for {expected}")
        return
    near = fixed & ~infinite
    yield from compare("the ends", value[near], expected[near], FEW_ULPS * case.ulp * split.size)
    if "gradient" in got and case.gradient[1] != "eps" and got["gradient"][split.infinite].any():
        yield Fault("the gradient is not 0 at the ends", f"{got['gradient']}")
    if (inner := split.inner_problem()) is not None:
        rest = got | {"value": split.inner_part(value)}
        if "gradient" in got:
            cotangent = np.reshape(got["cotangent"], value.shape)
            rest["cotangent"] = split.inner_part(cotangent, offset=False)
        yield from judge(case, inner, rest)


def _judge_isotonic(case, problem, got):
    if problem["eps"] == 0:
        yield from _judge(case, problem, got)
        return
    row = Isotonic(case, problem)
    expected, ranks = row.output(), case.function == "soft_rank"
    # Squashed values are rounded, and a rank magnifies that by 1 / spacing.
    cost_rounding = FEW_ULPS * case.ulp * bool(case.options["squash"]) / row.spacing if ranks else 0
    span = row.n if ranks else np.abs(row.core).max()
    sizes = np.maximum(span, np.abs(expected))
    allowed = np.where(
        row.padding, 0, FEW_ULPS * case.ulp * sizes + min(cost_rounding, row.n) + 1e-300
    )
    yield from compare("value", got["value"], expected, allowed)
    if "gradient" in got and np.ptp(row.core) > 0:
        step = row.core.std() if case.options["squash"] else 1
        step = step * min(row.spacing, 1) if ranks else min(step, row.spacing)
        yield from judge_gradient(
            case,
            problem,
            got,
            lambda moved: Isotonic(case, moved).output(),
            step,
            span,
            cost_rounding,
        )


def _judge(case, problem, got):
    def rows(problem):
        return [Sorting(case, problem, q) for q in np.ravel(problem.get("q", [None]))]

    def output(rows):
        outputs = [row.output() for row in rows]
        return np.reshape(outputs, problem["q"].shape) if "q" in problem else outputs[0]

    found = rows(problem)
    row, expected = found[0], output(found)
    cost_rounding = max(_rounding(case, r) for r in found)
    share = cost_rounding + (TOL_FACTOR * case.tol if row.eps else FEW_ULPS * case.ulp * row.n)
    on_targets = case.function in ("soft_sort", "soft_quantile")
    span = np.ptp(row.core) if on_targets else row.n if case.function == "soft_rank" else 1
    floor = FEW_ULPS * case.ulp * np.abs(row.core).max() if on_targets else 0
    if row.iters and on_targets:  # The plan's columns are not yet averages.
        span = max(np.abs(row.core).max(), np.abs(expected).max())
    # Where an outlier shares a target, the rounding of its share is magnified by its size.
    spill = 0
    if on_targets and row.far.any():
        spill = FEW_ULPS * case.ulp * row.n * _largest_outliers(found, expected.shape)

    # An error of the plan in L1 may all fall on one entry, which then is off by it over its weight.
    weights = np.zeros(expected.shape[:1])
    if on_targets:
        weights = weights + (row.b[1] if "q" in problem else row.b[0])
    else:
        weights[row.present] = row.a
    weights = weights.reshape(weights.shape + (1,) * (expected.ndim - 1))
    if case.function == "soft_quantile":
        weights = weights.reshape(expected.shape)
    each = (
        np.minimum(share / weights, max(LIGHT, share) + row.n * cost_rounding) * span
        + floor
        + spill
    )
    padding = np.zeros(expected.shape, bool)
    if not on_targets:
        padding[~row.present] = True
    elif case.function == "soft_sort" and row.default_targets:
        padding[row.n :] = True
    yield from compare("value", got["value"], expected, np.where(padding, 0, each + 1e-300))
    if got["value"].shape == expected.shape:
        yield from compare(
            "the mean value",
            got["value"],
            expected,
            share * span + floor + np.sum(spill * weights),
            lambda x: (x * weights).sum(),
        )
    if "gradient" in got and row.eps and np.ptp(row.core) > 0:
        a = row.a[~row.far] / row.a[~row.far].sum()
        deviation = np.sqrt(a @ (row.core - a @ row.core) ** 2)
        step = min(row.eps, 1) * (deviation if case.options["squash"] else 1)
        yield from judge_gradient(
            case,
            problem,
            got,
            lambda moved: output(rows(moved)),
            step,
            span + floor,
            row.n * cost_rounding,
        )


def _largest_outliers(rows, shape):
    """For each output of a sort or a quantile, the largest outlier that has a share in it."""
    sizes = [
        np.where(row.exact > 1e-15 * row.b, np.abs(row.x * row.far)[:, None], 0).max(0)
        for row in rows
    ]
    if rows[0].function == "soft_quantile":
        return np.reshape([size[1] for size in sizes], shape)
    return np.pad(sizes[0], (0, shape[0] - len(sizes[0])))


def _rounding(case, row):
    """The share of the plan that moves if the values that the cost sees are rounded."""
    if not row.eps:
        return 0
    z, y = row.soft_z, row.soft_y
    if not row.iters and case.options["squash"] is None:  # An offset changes no converged plan.
        z = z - (z.max() + z.min()) / 2 + 0.5
    cost = (z[:, None] - y) ** 2
    truth = row.truth
    shifted = type(truth)(cost, truth.a, truth.b, truth.eps)
    if not row.iters:
        truth = shifted.with_g(truth.g + 2 * (row.soft_z[0] - z[0]) * y)
    return Allowance(
        case, truth, cost + np.sqrt(cost) * (np.abs(z)[:, None] + np.abs(y)) / 4
    ).rounding
