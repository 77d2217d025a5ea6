"""The sorting operators, from the formulas in docs/ranking.md and all n targets."""

import numpy as np
from scipy.stats import rankdata

from ..case import WIDE
from . import entropic, exact

FEW_TARGETS = "soft_topk_mask", "soft_quantile"


class Sorting:
    """One row's plan, without its padding. ``q`` is one quantile."""

    def __init__(self, case, problem, q=None):
        self.function, options = case.function, case.options
        weights = problem.get("weights", np.ones_like(problem["x"]))
        self.present = weights > 0
        self.x, self.a = problem["x"][self.present], weights[self.present] / weights.sum()
        self.n, self.iters = len(self.x), options.get("iters")
        y, b = self._targets(options, problem, q)
        self.y, self.b, self.eps = (
            1 - y if options.get("descending") else y,
            b / b.sum(),
            problem["eps"],
        )
        self.default_targets = "targets" not in options and "targets" not in problem
        self.far, descending = np.zeros(self.n, bool), options.get("descending")
        if self.eps and options["squash"]:
            self.far = find_outliers(problem.get("unmoved", problem["x"])[self.present])
        self.core, self.plan = self.x[~self.far], None
        if self.eps == 0 or self.far.any():
            self.plan = self.exact = self._in_order(descending, weights[self.present], b)
        if self.eps == 0:
            self.iters = None
            return
        if "targets" in problem:
            self.y = y[::-1] if descending else y
        self._solve(options["squash"], descending)

    def _solve(self, squash, descending):
        """Match the core to what the outliers leave of the targets."""
        core, low = ~self.far, self.x < self.core.min()
        z, a, y, b = np.asarray(~low, WIDE), self.a * core, self.y, self.b
        z[core] = squashed(squash, self.core, a[core] / a.sum())[0]
        if self.far.any():
            taken, placed = self.exact[self.far].sum(0), self.function not in FEW_TARGETS
            b = np.where(self.exact[core].sum(0) > 1e-15 * a.sum(), self.exact[core].sum(0), 0)
            if placed and self.default_targets:  # The core's first and last places are whole.
                for side in low, self.far & ~low:
                    shared = self.exact[side][:, b > 0].sum()
                    a = a + self.a * side * (shared / self.a[side].sum() if shared > 1e-15 else 0)
                b = np.where(b > 0, b + taken, 0)
            if placed:
                y = y.min() + (y - y[b > 0].min()) * np.ptp(y) / (np.ptp(y[b > 0]) or 1)
        self.soft_z, self.soft_y, self.soft_a, self.soft_b = z[a > 0], y[b > 0], a, b
        cost = (self.soft_z[:, None] - self.soft_y) ** 2
        start = entropic.Transport(cost, a[a > 0] / a.sum(), b[b > 0] / b.sum(), self.eps)
        self.truth = (
            entropic.plain_iterations(start, 0, self.iters) if self.iters else entropic.solve(start)
        )
        self.soft = np.zeros((self.n, len(b)), WIDE)
        self.soft[np.ix_(a > 0, b > 0)] = self.truth.plan * a.sum()
        self.plan = (
            np.where(self.far[:, None], self.exact, self.soft) if self.far.any() else self.soft
        )

    def _targets(self, options, problem, q):
        n = self.n
        if self.function == "soft_topk_mask":
            return np.array([0, 1], WIDE), np.array([n - problem["k"], problem["k"]])
        if self.function == "soft_quantile":
            return np.array([0, 0.5, 1], WIDE), np.array([q * (n - 1), 1, (1 - q) * (n - 1)])
        m = options.get("targets", n)
        y = problem.get("targets", np.arange(m, dtype=WIDE) / max(m - 1, 1))
        return y, np.ones_like(y)

    def _in_order(self, descending, a, b):
        """The limit as eps falls, in which tied values share their targets."""
        values, group = np.unique(-self.x if descending else self.x, return_inverse=True)
        masses = np.array([a[group == k].sum() for k in range(len(values))])
        return exact.monotone_plan(masses, b)[group] * (a / masses[group])[:, None]

    def _averages(self):
        if not self.far.any():
            return self.x @ self.plan / (self.b if self.iters else self.plan.sum(0))
        # An outlier counts as the nearest value of the core, plus an excess that is sorted exactly.
        near, inside = np.clip(self.x, self.core.min(), self.core.max()), self.soft_b > 0
        sums = self.soft_b if self.iters else self.soft.sum(0)
        soft = np.where(inside, near @ self.soft / np.where(inside, sums, 1), 0)
        exact = np.where(self.exact > 1e-15 * self.b, self.exact, 0)[self.far]
        whole = self.function != "soft_quantile" and self.default_targets
        moved = (self.x - near)[self.far] @ exact + near[self.far] @ exact * ~(inside & whole)
        return (soft * self.soft_b + moved) / self.b

    def output(self):
        shares, size = self.plan / self.a[:, None], len(self.present)
        if self.function in ("soft_sort", "soft_quantile"):
            averages = self._averages()
            if self.function == "soft_quantile":
                return averages[1]
            return np.pad(averages, (0, (size - self.n) * self.default_targets))
        if self.function == "soft_permutation":
            inner = np.pad(shares, ((0, 0), (0, size - self.n)))
        else:
            inner = shares @ (
                self.n * np.cumsum(self.b) if self.function == "soft_rank" else self.y
            )
        result = np.zeros((size, *inner.shape[1:]), WIDE)
        result[self.present] = inner
        return result


def squashed(name, x, a):
    """The values that the cost sees, and the unit in which they were measured."""
    if name is None:
        return x, 1
    x, unit = (_about_median if name == "robust" else _about_mean)(x, a)
    return 1 / (1 + np.exp(-x / (unit or 1))), unit


def _about_mean(x, a):
    x = x - x[0]
    x = x - a @ x
    return x, np.sqrt(a @ x**2)


def _about_median(x, a):
    order, n = np.argsort(x), len(x)
    x = x - x[order[np.searchsorted(np.cumsum(a[order]), 0.5)]]
    windows = (np.array([q * (n - 1), 1, (1 - q) * (n - 1)], WIDE) for q in (0.25, 0.5, 0.75))
    shares = (exact.monotone_plan(a[order], b)[:, 1] for b in windows)
    low, median, high = (x[order] @ w / w.sum() for w in shares)
    return (x - median, high - low) if high > low else _about_mean(x, a)


# Which values of a row are outliers, by the rules of docs/developers/methods.md.


def _is_gap(inner, outer, count, least):
    return inner > 0 and outer > 1.001 * max(least, 1e4 ** (1 / max(count, 1))) * inner


def _about_zero(x):
    """The values below the first mask, for several magnitudes and for a single one."""
    sizes = np.where((x == 0) & (x.max() == 0), 1, np.abs(x))
    levels, repeats = np.unique(sizes[sizes > 0], return_counts=True)
    tied = repeats > 1
    tied[1:2] |= np.sum(sizes <= levels[:1].max(initial=0)) > 1
    ends = []
    for k in range(1, len(levels)):
        inner, outer, few = levels[k - 1], levels[k], len(levels) - k <= 3
        far, nonzero, plural = x[sizes > inner], k - (x.max() == 0), np.sum(sizes <= inner) > 1
        rare = _is_gap(inner, outer, k + tied[k], 4 if levels[-1] / 50.05 > inner else 10)
        large = inner <= 150 and outer >= 850
        ratio = [np.inf, 10, 4][int(inner < 50) + int(x.max() > 0)]
        mild = plural and far.max() < 0 and outer / (1.001 * ratio) > inner
        enough = (
            nonzero > 1
            or (few and (plural or far.max() < 0))
            or (nonzero == 1 and plural and levels[-1] / 2 < outer)
        )
        if outer >= 50 and ((rare and (k > 1 or few)) or ((large or mild) and enough)):
            ends.append(k)
    several = sizes < min((levels[k] for k in ends if k > 1), default=np.inf)
    return several, sizes <= (levels[0] if 1 in ends else -1)


def find_outliers(x):
    core, single = _about_zero(x)
    distinct, repeats = np.unique(x[core], return_counts=True)
    median = np.median(distinct)
    distances = np.sort(np.abs(distinct - median))
    for k in range(len(distinct) // 2 + 1, len(distinct)):
        count = k - 1 + (repeats[np.abs(distinct - median) <= distances[k - 1]] > 1).all()
        if count > 1 and _is_gap(distances[k - 1], distances[k], count, 50):
            core = core & (np.abs(x - median) < distances[k])
            break
    return ~(single if (single & core).any() else core)


# A row with infinite values, as places that are fixed and a row of finite values between them.


def has_infinite(problem):
    return (np.isinf(problem["x"]) & (problem.get("weights", 1) > 0)).any()


class Split:
    def __init__(self, case, problem):
        self.function, self.problem = case.function, problem
        self.weights = problem.get("weights", np.ones_like(problem["x"]))
        self.present = self.weights > 0
        self.infinite = np.isinf(problem["x"]) & self.present
        self.finite, self.size = self.present & ~self.infinite, self.present.sum()
        falls = case.options.get("descending") or self.function == "soft_topk_mask"
        sign = -1 if falls else 1
        self.keys = np.where(self.finite, 0, problem["x"])  # All finite values tie.
        self.order = sign * np.sort(sign * self.keys[self.present])
        self.before = np.sum(self.order == -sign * np.inf)

    def _shares(self):
        """The hard permutation of the infinite values."""
        same = (self.keys[:, None] == self.order) & self.infinite[:, None]
        same = np.pad(same, ((0, 0), (0, len(same) - self.size))).astype(WIDE)
        return same / np.maximum(same.sum(1, keepdims=True), 1)

    def _ends_of_quantiles(self):
        starts = np.round(np.ravel(self.problem["q"]) * (self.size - 1), 5)
        found = []
        for start in starts:
            first, last = self.order[int(np.floor(start))], self.order[int(np.ceil(start))]
            found.append((first or last) if start % 1 <= 0.5 else (last or first))
        return np.reshape(found, self.problem["q"].shape)

    def fixed(self):
        """An output that is right where the second result is true."""
        shares, places = self._shares(), np.arange(len(self.keys))
        if self.function == "soft_quantile":
            values = self._ends_of_quantiles()
            return values, values != 0
        if self.function == "soft_sort":
            values = np.pad(self.order, (0, len(places) - self.size))
            return values, (values != 0) | (places >= self.size)
        if self.function == "soft_permutation":
            inside = (places >= self.before) & (places < self.before + self.finite.sum())
            return shares, ~(self.finite[:, None] & inside)
        if self.function == "soft_rank":
            return shares @ (places + 1), ~self.finite
        return shares @ np.clip(self.problem["k"] - places, 0, 1), ~self.finite

    def inner_problem(self):
        """None if no output is left to it."""
        count, inner = self.finite.sum(), self.problem | {"weights": self.weights * self.finite}
        if self.fixed()[1].all():
            return None
        if "k" in inner:
            inner["k"] = np.clip(inner["k"] - self.before, 0, count)
        if "q" in inner:
            starts = inner["q"][~self.fixed()[1]] * (self.size - 1) - self.before
            inner["q"] = np.clip(starts / max(count - 1, 1), 0, 1)
        return inner

    def inner_part(self, output, offset=True):
        """What of an output, or without ``offset`` of a cotangent, is the inner problem's."""
        fixed = self.fixed()[1]
        if self.function == "soft_quantile":
            return output[~fixed]
        if self.function == "soft_rank":
            return np.where(fixed, 0, output - self.before * offset)
        output = np.where(fixed, 0, output)
        return output if self.function == "soft_topk_mask" else np.roll(output, -self.before, -1)


# The projections on a permutahedron, from the max-min formula of isotonic regression.


class Isotonic:
    """One row, with the spacings that docs/developers/methods.md gives."""

    def __init__(self, case, problem):
        self.ranks, eps = case.function == "soft_rank", problem["eps"]
        self.sign = -1 if case.options["descending"] else 1
        present = problem.get("weights", np.ones_like(problem["x"])) > 0
        self.x, self.n = problem["x"][present], np.count_nonzero(present)
        self.padding = ~present if self.ranks else np.arange(len(present)) >= self.n
        squash = case.options["squash"]
        unmoved = problem.get("unmoved", problem["x"])[present]
        self.far = find_outliers(unmoved) if squash else np.zeros(self.n, bool)
        self.core, n = self.x[~self.far], np.count_nonzero(~self.far)
        self.z, unit = squashed(squash, self.core, np.full(n, 1 / WIDE(n)))
        if self.ranks:
            self.spacing = 50 * eps / n if squash else eps
        else:
            self.spacing = 4 * unit / (50 * eps * n) if squash else 1 / eps

    def output(self):
        result, x = np.zeros(len(self.padding), WIDE), self.sign * self.x
        places, start = np.arange(len(self.core), dtype=WIDE), np.sum(x < x[~self.far].min())
        if self.ranks:
            order, ranks = np.argsort(self.sign * self.z), rankdata(x).astype(WIDE)
            inner = _projected(self.sign * self.z[order], self.spacing, start + places + 1)
            ranks[np.flatnonzero(~self.far)[order]] = inner
            result[~self.padding] = ranks
        else:
            ordered, inside = np.sort(x), slice(start, start + len(places))
            ordered[inside] = _projected(places * self.spacing, 1, ordered[inside])
            result[: self.n] = self.sign * ordered
        return result


def _projected(u, unit, v):
    """u / unit less the isotonic regression of u / unit - v, for increasing u and v."""
    found = []
    for i in range(len(u)):
        # Means over each [j, k] around i are summed outwards, so that far values cost no digits.
        y = (u - u[i]) / unit - v
        left, right = np.cumsum(y[i::-1]), np.cumsum(np.append(0, y[i + 1 :]))
        sizes = np.arange(1, i + 2)[:, None] + np.arange(len(right))
        found.append(-((left[:, None] + right) / sizes).min(axis=1).max())
    return np.array(found)
