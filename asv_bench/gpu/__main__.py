"""Test and time otxp on this machine's GPU, and write one report. It goes on past a failure."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import report
from ..arrays import DEVICE
from ..smoke import tiny_tasks
from ..worker import Worker
from . import checks
from .groups import GROUPS

# Seconds from the start at which the checks, and then the timings, are cut off.
CHECKS_END, TIMINGS_END = 300, 585
# Each process keeps about a gigabyte on the GPU, and they all take turns on it.
MOST_PROCESSES = 16
# The share of the cores that compile the benchmarks' programs while the checks run.
REHEARSING = 0.2


def _arguments():
    parser = argparse.ArgumentParser("python -m asv_bench.gpu", description=__doc__)
    parts = ["checks", *GROUPS]
    parser.add_argument(
        "parts", nargs="*", metavar="part", help=f"{', '.join(parts)} (default: all)"
    )
    parser.add_argument("-s", "--solver", default="", help="only solvers that start so, e.g. otxp")
    parser.add_argument("--out", type=Path, default=checks.ROOT / "build/gpu", help="the folder")
    parser.add_argument("--tiny", action="store_true", help="run a little of each part on the CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    arguments.parts = arguments.parts or parts
    return arguments


def _gpu():
    """The first GPU's name, memory and driver, or nothing."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return "" if done.returncode else done.stdout.partition("\n")[0]


def _measure(tasks, end):
    worker = Worker()
    try:
        for case, entry in tasks:
            yield worker.run(case, entry, deadline=end)
    finally:
        worker.close()


def _check_and_rehearse(arguments, tasks, end):
    """Run the checks side by side. Meanwhile, fill the caches of compiled code for the timings."""
    cores = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    plans = checks.planned(arguments.tiny) * ("checks" in arguments.parts)
    compiling = [task for task in tasks if task[1].library == "jax" or "flash" in task[1].solver]
    count = 0 if arguments.tiny else max(1, round(cores * (REHEARSING if plans else 0.8)))
    with ThreadPoolExecutor(len(plans) + count + 1) as pool:
        pending = iter(compiling)
        for _ in range(count):
            pool.submit(list, _measure(pending, end))
        limit = end - time.monotonic()
        running = [
            pool.submit(check, library, max(1, round(cores * share)), limit, arguments.tiny)
            for check, library, share in plans
        ]
        return [future.result() for future in running]


def main():
    arguments, gpu, start = _arguments(), _gpu(), time.monotonic()
    if not (gpu or arguments.tiny):
        sys.exit("No NVIDIA GPU was found: nvidia-smi is missing, or lists none.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ[DEVICE] = "cpu" if arguments.tiny else "gpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch and CuPy need memory too.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(checks.ROOT / "build/jax-cache"))
    groups = {name: cases for name, cases in GROUPS.items() if name in arguments.parts}
    tasks = {
        name: [(case, entry) for case in cases for entry in case.entries if entry.available]
        for name, cases in groups.items()
    }
    if arguments.tiny:  # `make bench ARGS=--smoke` runs the rest of these solvers.
        wanted = {name: tiny_tasks(cases) for name, cases in groups.items()}
        tasks = {name: [t for t in wanted[name] if t[1].label == "otxp torch"] for name in groups}
    tasks = {
        name: [t for t in ts if t[1].label.startswith(arguments.solver)]
        for name, ts in tasks.items()
    }

    path, failed = arguments.out / "report.md", False
    place = "a CPU, at a tiny size" if arguments.tiny else gpu
    with path.open("w") as file:

        def write(text):
            for stream in file, sys.stdout:
                print(text, file=stream, flush=True)

        write(f"# otxp on {place}\n\n{report.machine()}\n")
        everything = [task for group in tasks.values() for task in group]
        outcomes = _check_and_rehearse(arguments, everything, start + CHECKS_END)
        (arguments.out / "checks.log").write_text("\n".join(x.output for x in outcomes))
        for outcome in outcomes:
            write(outcome.markdown())
            failed |= outcome.verdict != "passed"
        rows = _measure(everything, start + TIMINGS_END)
        for name, cases in groups.items():
            # The rehearsal has taken the compiling out of a first call.
            own = [next(rows) | {"first call": None} for _ in tasks[name]]
            write(report.markdown(name, cases, own))
            failed |= any(row["status"] != "ok" and row["label"].startswith("otxp") for row in own)
        rows.close()
        if not (outcomes or everything):
            sys.exit("Nothing was run: no solver matches, or no GPU library is installed.")
        write(
            f"{'Something failed' if failed else 'All passed'} in {time.monotonic() - start:.0f} s."
        )
    print(f"The report is {path}.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
