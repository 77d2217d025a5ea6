"""Time one entry on one case, and check what it returned."""

import gc
import math
import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np

from .arrays import to_float64

ROUNDS = 3  # Thresholds tried for an entry whose stopping rule is not the case's error.
WARM = {"n": 1200, "eps": 0.05}
WARM_LARGE = {"n": 20_000, "eps": 0.05}  # Larger clouds take other code.
PATIENCE = 90.0  # Seconds for one call of ours, which may have loops to compile.
CLOSE = 0.5  # Options within this factor of the error costs under a tenth more passes.


def _timed(call, limit=0.0):
    """Native code cannot be interrupted, so at ``limit`` SIGALRM ends the whole process."""
    signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        start = time.perf_counter()
        result = call()
        return time.perf_counter() - start, result
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _megabytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def _with_memory(call, limit, problem):
    """Also the peak of the process during the call, and how far above its start that is (Linux)."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of building the inputs.
    before = _megabytes("VmRSS")
    seconds, result = _timed(call, limit)
    peak = _megabytes("VmHWM")
    memory = {"peak MB": peak, "added MB": peak - before}
    if getattr(problem, "cost", None) is not None:
        matrix = problem.cost.size * np.dtype(problem.dtype).itemsize / 1e6
        memory["added matrices"] = (peak - before) / matrix
    return seconds, result, memory


def check(case, problem, result):
    """The columns that describe an answer."""
    result = to_float64(result)
    errors = {name: float(error) for name, error in problem.errors(result).items()}
    passes = {"passes": int(result["passes"].max())} if "passes" in result else {}
    return {"errors": errors, "status": "ok" if case.excess(errors) <= 1 else "inexact"} | passes


def time_limit(case, entry):
    return max(PATIENCE, case.limit) if entry.package == "otxp" else entry.limit or case.limit


def set_environment(entry):
    """Choose otxp's path for this entry, whatever the one before it chose."""
    os.environ["OTXP_KERNELS"] = entry.kernels


def warm_up(case, entry):
    """Where the case allows only one call, let any entry load its code on an easier problem.

    JAX needs none, since it compiles ahead for the very shapes that are timed.
    """
    if entry.library != "jax" and not case.budget and case.inputs.get("n", 0) > WARM["n"]:
        warm = WARM_LARGE if case.inputs["n"] > WARM_LARGE["n"] and "eps" in case.inputs else WARM
        problem = case.problem(**{name: warm.get(name, x) for name, x in case.inputs.items()})
        entry.load()(problem, entry.library, case.tol, **entry.setting)()


def measure(case, entry, problem):
    """Yield ever better rows, so that the last stands if a later call is cut off."""
    prepare, limit, pause = entry.load(), time_limit(case, entry), case.pause
    set_environment(entry)
    warm_up(case, entry)
    threshold, best, spent = case.tol * entry.factor, None, 0.0
    for _ in range(ROUNDS if entry.adjust and case.budget else 1):
        compiling, call = _timed(
            partial(prepare, problem, entry.library, threshold, **entry.setting)
        )
        time.sleep(pause)
        if case.memory:
            seconds, result, memory = _with_memory(call, limit, problem)
        else:
            seconds, result, memory = *_timed(call, limit), {}
        first = best["first call"] if best else compiling + seconds
        row = {"seconds": seconds, "first call": first, "threshold": threshold, "calls": 1}
        row["adjusted"] = entry.adjust
        row |= memory | check(case, problem, result)
        del result
        spent += seconds
        if not entry.counted:
            row |= {"status": "other operator", "errors": {}}
        if best is None or _rank(row) < _rank(best):
            best, best_call = row, call
            yield best
        excess = case.excess(row["errors"]) if row["errors"] else 1
        if CLOSE <= excess <= 1 or excess in (0, math.inf) or (spent > case.limit and excess < 1):
            break
        threshold *= min(max(0.85 / excess, 1e-3), 1e3)

    # A first call may load or compile code, so every entry is called again, however slow it is.
    if case.budget:
        time.sleep(pause)
        times = []
        while sum(times) < case.budget:
            times.append(_timed(best_call, limit)[0])
        yield best | {"seconds": min(best["seconds"], *times), "calls": 1 + len(times)}


def _rank(row):
    """The fastest accurate answer comes first, and failing that the one that tried hardest."""
    return (0, row["seconds"]) if row["status"] == "ok" else (1, row["threshold"])
