"""A row with infinite values, as places that are fixed and a row of finite values between them."""

import numpy as np

from ..case import WIDE


def any_in(problem):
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
