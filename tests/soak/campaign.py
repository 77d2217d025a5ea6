"""Choose cases, run them on one process or several, and sum up."""

import collections
import concurrent.futures
import itertools
import multiprocessing
import time
from typing import NamedTuple

from .draw import draw, heading
from .verdict import OUTCOMES, Verdict, verdict

CHUNK = 250


class Result(NamedTuple):
    number: int
    function: str
    library: str
    verdict: Verdict
    seconds: float  # Of processor time.


def select(count, first=0, functions=None, libraries=None):
    """The headings of the first ``count`` cases from ``first`` on that are of the given kinds."""
    cases = (heading(number)[0] for number in range(first, first + 5000 * count))
    wanted = (
        case
        for case in cases
        if (not functions or case.function in functions)
        and (not libraries or case.library in libraries)
    )
    return list(itertools.islice(wanted, count))


def run(cases, jobs=1):
    """Yield each case's result. JAX's cases go by form, so that each form is compiled once."""
    groups = collections.defaultdict(list)
    for k, case in enumerate(cases):
        groups[k // CHUNK if case.form is None else (case.library, case.form)].append(case.number)
    groups = [groups[key] for key in sorted(groups, key=lambda key: isinstance(key, tuple))]
    if jobs == 1:
        yield from map(_result, itertools.chain(*groups))
        return
    context = multiprocessing.get_context("spawn")  # Threads do not survive a fork.
    with concurrent.futures.ProcessPoolExecutor(jobs, context) as pool:
        yield from itertools.chain.from_iterable(pool.map(_results, groups))


def _result(number):
    start, case = time.process_time(), draw(number)
    found = verdict(case)
    return Result(number, case.function, case.library, found, time.process_time() - start)


def _results(numbers):
    return [_result(number) for number in numbers]


def summary(results):
    lines = [f"{'':28}" + "".join(f"{name:>9}" for name in (*OUTCOMES, "ms/case"))]
    for field in "function", "library", None:
        groups = collections.defaultdict(list)
        for result in results:
            groups[getattr(result, field) if field else "all"].append(result)
        for name, group in sorted(groups.items()):
            counts = collections.Counter(r.verdict.outcome for r in group)
            cells = "".join(f"{counts[outcome]:9}" for outcome in OUTCOMES)
            lines.append(f"{name:28}{cells}{1e3 * sum(r.seconds for r in group) / len(group):9.1f}")
        lines.append("")
    for outcome in OUTCOMES[1:]:
        causes = collections.defaultdict(list)
        for r in sorted(results):
            if r.verdict.outcome == outcome:
                causes[f"{r.function}: {r.verdict.cause}"].append(r.number)
        lines += [f"{outcome.capitalize()}:"] * bool(causes)
        for cause, numbers in sorted(causes.items(), key=lambda item: -len(item[1])):
            shown = numbers[: 12 if outcome == "wrong" else 3]
            more = " ..." * (len(numbers) > len(shown))
            lines.append(f"{len(numbers):7}  {cause}  [{' '.join(map(str, shown))}{more}]")
    return "\n".join(lines)
