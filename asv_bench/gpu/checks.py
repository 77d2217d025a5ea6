"""The suite and the campaign, as child processes that are interrupted if their time runs out."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# Seconds for an interrupted child to print what it has found.
GRACE = 8
# Lines of a child's output that go into the report.
SHOWN = 40
# Cases of the campaign for each library. NumPy's are run by CuPy.
CASES = {"numpy": 600, "torch": 900, "jit": 12}
# JAX compiles for seconds in each test, so it gets only these files.
JAX_TESTS = [
    "backend/test_jax",
    "costs/test_clouds",
    "costs/test_grid",
    "sinkhorn/test_derivatives",
    "sinkhorn/test_sinkhorn",
    "distances/test_divergence",
    "ranking/test_operators",
    "exact/test_certify",
]


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str

    def markdown(self):
        shown = "\n".join(self.output.strip().splitlines()[-SHOWN:])
        return f"## {self.title}: {self.verdict}, {self.seconds:.0f} s\n\n```text\n{shown}\n```\n"


def _child(title, arguments, folder, limit):
    start, threads = time.monotonic(), {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            [sys.executable, "-m", *arguments], cwd=folder, env=os.environ | threads, stdout=log,
            stderr=log, start_new_session=True,
        )  # fmt: skip
        try:
            verdict = "**failed**" if child.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "**out of time**"
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        return Outcome(title, verdict, time.monotonic() - start, log.read())


def suite(library, jobs, limit, tiny):
    """The tests of one library that run on a GPU. If ``tiny``, one of each library on the CPU."""
    if tiny:
        chosen = ["tests/exact/test_certify.py", "-k", "lp_lies and numpy:none-float64"]
    else:
        chosen = ["-m", "gpu and not slow", "-k", library, "-n", str(jobs), "--dist", "worksteal"]
        chosen += [f"tests/{name}.py" for name in JAX_TESTS] * (library == "jax")
    arguments = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen]
    return _child(f"Tests on {library}", arguments, ROOT, limit)


def campaign(library, jobs, limit, tiny):
    count = 3 if tiny else CASES[library]
    arguments = ["soak", "--cases", str(count), "--jobs", str(jobs), "--library", library]
    name = library if tiny else {"numpy": "cupy", "jit": "jax"}.get(library, library)
    return _child(f"Campaign on {name}", arguments + ["--gpu"] * (not tiny), ROOT / "tests", limit)


def counts(library, jobs, limit, tiny):
    return _child(f"Operations and waits on {library}", ["asv_bench.counts"], ROOT, limit)


def planned(tiny):
    """Each check that the installed libraries allow, with its share of the cores."""
    if tiny:
        return [(suite, "numpy", 0), (campaign, "numpy", 0)]
    plans = {
        "cupy": [(suite, "cupy", 0.1), (campaign, "numpy", 0.05)],
        "torch": [(suite, "torch", 0.2), (campaign, "torch", 0.05), (counts, "torch", 0)],
        "jax": [(suite, "jax", 0.4), (campaign, "jit", 0.05)],
    }
    return [check for name, checks in plans.items() if find_spec(name) for check in checks]
