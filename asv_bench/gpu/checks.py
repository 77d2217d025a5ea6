"""The suite and the campaign, as child processes that are interrupted if their time runs out."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Seconds for an interrupted child to print what it has found.
GRACE = 8
# Lines of a child's output that go into the report.
SHOWN = 40
# pytest names each test as it starts and as it ends. The report shows those that fail.
ROUTINE = re.compile(r"(?!.*(FAILED|ERROR))(tests/\S+::|\[gw\d+\]|\s*$)")
# A variable that is empty here is unset.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    # A warning fails the suite, and plugins that happen to be installed warn, as pytest-benchmark
    # does beside xdist.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # The timings use JAX's cache on disk. With it, a traced solve gives NaN where it would warn.
    "JAX_COMPILATION_CACHE_DIR": "",
}
# For each library: its share of the cores, its name in the campaign, and its number of cases there.
LIBRARIES = {"torch": (0.25, "torch", 600), "cupy": (0.25, "numpy", 400), "jax": (0.35, "jit", 12)}
EVERY_FUNCTION = "tests/test_every_function.py"
# JAX compiles for seconds in each test, so it gets only these files.
JAX_TESTS = [
    "backend/test_jax",
    "sinkhorn/test_sinkhorn",
    "sinkhorn/test_derivatives",
    "costs/test_clouds",
    "costs/test_grid",
    "distances/test_divergence",
    "ranking/test_operators",
    "exact/test_certify",
]


class Check:
    """A run of ``python -m``. Another thread may read what it has found so far."""

    def __init__(self, title, *arguments, folder=ROOT):
        self.title, self.arguments, self.folder = title, arguments, folder
        self.verdict, self.seconds = "not started", 0.0
        self.lines = []

    def run(self, end):
        if (start := time.monotonic()) > end:
            return
        self.verdict = "unfinished"
        child = subprocess.Popen(
            [sys.executable, "-m", *self.arguments],
            cwd=self.folder,
            env={name: x for name, x in (os.environ | ENVIRONMENT).items() if x},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        (reader := threading.Thread(target=self._read, args=[child.stdout], daemon=True)).start()
        try:
            self.verdict = "**failed**" if child.wait(end - start) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
            self.verdict = "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            self.seconds = time.monotonic() - start
            reader.join(GRACE)

    def _read(self, pipe):
        with pipe:
            for line in pipe:
                self.lines.append(line)

    def output(self):
        return "".join(self.lines)

    def row(self):
        output = self.output()
        counts = {x.lower(): len(re.findall(rf" {x} ", output)) for x in ("PASSED", "FAILED")}
        tests = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        seconds = f"{self.seconds:.0f}" if self.seconds else ""
        return {"check": self.title, "verdict": self.verdict, "tests": tests, "seconds": seconds}

    def markdown(self):
        lines = [line for line in self.output().splitlines() if not ROUTINE.match(line)]
        shown = "\n".join(lines[-SHOWN:])
        return f"### {self.title}\n\n```text\n{shown}\n```\n" if shown else ""


def _tests(title, jobs, *chosen):
    options = ["-v", "--no-header", "--tb=short", "-p", "no:cacheprovider", "-p", "xdist"]
    return Check(title, "pytest", *options, "-n", str(jobs), "--dist", "worksteal", *chosen)


def _campaign(library, jobs, name, count, *options):
    arguments = ["--library", name, "--cases", str(count), "--jobs", str(jobs)]
    return Check(f"Campaign on {library}", "soak", *arguments, *options, folder=ROOT / "tests")


def _example(library, *chosen):
    chosen += "-k", f"readme and {library} and float32", EVERY_FUNCTION
    return _tests(f"The README's example on {library}", 0, *chosen)


def _on_gpu(library, jobs):
    """A library's checks. Those that prove the most for each kernel they compile come first."""
    yield _example(library, "-m", "gpu")
    # Only in float32 is there time for every function on JAX.
    variants = "jax and float32" if library == "jax" else library
    chosen = "-m", "gpu", "-k", f"{variants} and not readme", EVERY_FUNCTION
    yield _tests(f"Every public function on {library}", jobs, *chosen)
    yield _campaign(library, jobs, *LIBRARIES[library][1:], "--gpu")
    if library == "torch":
        yield Check("Operations and waits on torch", "asv_bench.counts")
    files = [f"tests/{name}.py" for name in JAX_TESTS] * (library == "jax")
    chosen = "-m", "gpu and not slow", "-k", library, "--ignore", EVERY_FUNCTION, *files
    yield _tests(f"The other tests on {library}", jobs, *chosen)


def planned(cores, tiny):
    """For each library that is installed, the checks to run in turn."""
    if tiny:
        return [[_example("numpy"), _campaign("numpy", 1, "numpy", 3)]]
    shares = {name: share for name, (share, *_) in LIBRARIES.items() if find_spec(name)}
    return [list(_on_gpu(name, max(1, round(cores * share)))) for name, share in shares.items()]
