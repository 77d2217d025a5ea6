"""asv's view of the cases: a class for each group, and a sweep over library, dtype, size and eps.

asv times each entry at its recorded threshold, so read `track_error` beside the time.
"""

import warnings

from asv_bench.groups import GROUPS, sweep
from asv_bench.measure import check, set_environment, warm_up


class _Benchmark:
    repeat, rounds, warmup_time = (1, 10, 3.0), 1, 0

    def select(self, *params):
        """The case and the entry that asv's parameters stand for."""
        raise NotImplementedError

    def setup(self, *params):
        self.case, entry = self.select(*params)
        if not entry.available:
            raise NotImplementedError(f"{entry.needs} is not installed.")
        warnings.simplefilter("ignore")
        set_environment(entry)
        self.problem = self.case.problem(**self.case.inputs)
        threshold = self.case.tol * entry.factor
        self.call = entry.load()(self.problem, entry.library, threshold, **entry.setting)
        warm_up(self.case, entry)
        if self.case.budget:
            self.call()  # A first call may load or compile code.

    def time_solve(self, *params):
        self.call()

    def peakmem_solve(self, *params):
        self.call()

    def track_passes(self, *params):
        return check(self.case, self.problem, self.call()).get("passes", float("nan"))

    def track_error(self, *params):
        return self.case.excess(check(self.case, self.problem, self.call())["errors"])

    track_passes.unit = "pairs of passes"
    track_error.unit = "tolerances"


class Sweep(_Benchmark):
    param_names = ("solver", "dtype", "n", "eps")
    params = (
        [entry.label for entry in sweep("float64", 100, 0.05).entries],
        ["float32", "float64"],
        [100, 500, 2000],
        [0.05, 0.01],
    )

    def select(self, label, *inputs):
        case = sweep(*inputs)
        return case, next(entry for entry in case.entries if entry.label == label)


def _for_group(name, cases):
    pairs = {f"{c.name}: {entry.label}": (c, entry) for c in cases for entry in c.entries}
    members = {
        "__module__": __name__,
        "param_names": ["case"],
        "params": [list(pairs)],
        "timeout": 60 + 4 * max(case.limit for case in cases),
        "select": lambda self, key: pairs[key],
    }
    return type(name, (_Benchmark,), members)


globals().update(
    {group.title(): _for_group(group.title(), cases) for group, cases in GROUPS.items()}
)
