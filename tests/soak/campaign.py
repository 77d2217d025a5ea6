"""Run one case and say whether it was right, warned, refused or wrong; run many, and sum up."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import io
import itertools
import multiprocessing
import pathlib
import re
import time
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import otxp

from . import libraries
from .case import WIDE
from .draw import draw, heading
from .judges import barycenter, exact, gromov, partial, sinkhorn, sorting
from .judges.common import Fault
from .references.entropic import NoReferenceError

JUDGES = {
    "sinkhorn": sinkhorn.judge,
    "emd": exact.emd,
    "certify": exact.certify,
    "partial": partial.judge,
    "wasserstein_distance": exact.wasserstein_distance,
    "sliced_wasserstein_distance": exact.wasserstein_distance,
    "sinkhorn_divergence": sinkhorn.judge_divergence,
    "barycenter": barycenter.judge,
    "assign": exact.assign,
    "gromov_wasserstein": gromov.judge,
    "pairwise_gromov_wasserstein": gromov.pairwise,
    "gromov_barycenter": gromov.barycenter,
    "pairwise_wasserstein_distance": exact.wasserstein_distance,
    "circle": exact.circle,
    "own_directions": exact.own_directions,
    "gaussian_transport": exact.gaussian_transport,
    "gaussian_barycenter": barycenter.gaussian_barycenter,
    "free_barycenter": barycenter.free_barycenter,
}
REFUSALS = ValueError, TypeError, MemoryError, NotImplementedError
OUTCOMES = "right", "warned", "refused", "unjudged", "wrong"


class Verdict(NamedTuple):
    outcome: str  # "unjudged" means that the reference failed.
    cause: str = ""
    faults: tuple = ()


def _wrong(*faults):
    return Verdict("wrong", faults[0].symptom, faults)


def _gist(message):
    """A message without its numbers, so that like causes are counted together."""
    message = re.sub(r"\[.*?\]| in \d+ of \d+ problems", "", " ".join(str(message).split()))
    return re.sub(r"-?\b(\d[\d.]*(e[-+]?\d+)?\b|nan\b|inf\b)", "#", message)[:110]


def verdict(case):
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("always")
        try:
            outputs = libraries.run(case)
        except Exception as error:
            return _of_exception(case, error)
    told = [w for w in caught if issubclass(w.category, otxp.ConvergenceWarning)]
    for w in caught:
        if w not in told and issubclass(w.category, RuntimeWarning):
            return _wrong(Fault(f"a stray warning: {_gist(w.message)}", f"{w.filename}:{w.lineno}"))
    cause = _gist(told[0].message) if told else None
    if not np.all(outputs.get("converged", True)) and not told and "iters" not in case.options:
        if case.library != "jit":
            return _wrong(Fault("not converged, and no warning"))
        cause = "converged is False under jit"
    if case.flaw:
        if cause or not np.all(outputs["converged"]):
            return Verdict("refused", f"{case.flaw}, on purpose")
        return _wrong(Fault(f"an answer in spite of {case.flaw}"))
    if cause and case.how.get("init") and not np.isfinite(outputs["value"]).all():
        cold = dataclasses.replace(case, how=case.how | {"init": None})
        if case.form is None and verdict(cold).outcome == "right":
            return _wrong(Fault("NaN from init, where a cold start is right"))
    if cause and "converged" not in outputs:
        return Verdict("warned", cause)
    try:
        with np.errstate(all="ignore"):
            faults = list(faults_of(case, outputs, bool(cause)))
    except NoReferenceError:
        return Verdict("unjudged", "the reference did not converge")
    if faults:
        return _wrong(*faults)
    return Verdict("warned", cause) if cause else Verdict("right")


def faults_of(case, outputs, warned=False):
    """A warning excuses neither the problems of a batch that converged, nor a false `error`."""
    if case.gradient:
        outputs["cotangent"] = libraries.cotangent_of(
            case, outputs[case.gradient[0]].shape, case.arrays()
        )
    if warned:
        outputs.pop("gradient", None)
    for name, x in outputs.items():
        if x.shape[: len(case.batch)] != case.batch:
            yield Fault(f"{name} lacks the batch's axes", f"{x.shape}")
            return
    for k, index in enumerate(np.ndindex(case.batch)):
        got = {
            n: x[index].astype(WIDE) if x.dtype.kind == "f" else x[index]
            for n, x in outputs.items()
        }
        for fault in JUDGES.get(case.function, sorting.judge)(case, case.wide(k), got):
            yield fault._replace(detail=f"{list(index) or ''} {fault.detail}".strip())


def _of_exception(case, error):
    """A refusal is clear if otxp raised it on purpose, and not some library below it."""
    detail = "".join(traceback.format_exception(error, limit=-6))
    last, name = traceback.extract_tb(error.__traceback__)[-1], type(error).__name__
    ours = pathlib.Path(otxp.__file__).parent in pathlib.Path(last.filename).parents
    if not (isinstance(error, REFUSALS) and ours and last.line.startswith("raise")):
        return _wrong(Fault(f"{name}: {_gist(error)}", detail))
    if case.flaw:
        return Verdict("refused", f"{case.flaw}, on purpose")
    if isinstance(error, otxp.InfeasibleError):
        return _wrong(Fault("InfeasibleError on a feasible problem", detail))
    return Verdict("refused", f"{name}: {_gist(error)}")


# Many cases.

CHUNK = 25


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
