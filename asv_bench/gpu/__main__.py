"""Test and time otxp on this machine's GPU, and write one report. It goes on past a failure."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.util import find_spec
from pathlib import Path

from .. import report
from ..arrays import DEVICE
from ..smoke import tiny_tasks
from ..worker import Worker
from . import checks
from .groups import GROUPS

# The checks are cut off after this share of the time, if there are timings to follow.
CHECKING = 0.55
# Each process keeps about a gigabyte on the GPU, and they all take turns on it.
MOST_PROCESSES = 16
# The share of the cores that compile the benchmarks' programs while the checks run.
REHEARSING = 0.15
# Seconds between two writings of the report while the checks run.
SAVE_EVERY = 2


def _arguments():
    parser = argparse.ArgumentParser("python -m asv_bench.gpu", description=__doc__)
    parts = ["checks", *GROUPS]
    parser.add_argument(
        "parts", nargs="*", metavar="part", help=f"{', '.join(parts)} (default: all)"
    )
    parser.add_argument("-s", "--solver", default="", help="only solvers that start so, e.g. otxp")
    parser.add_argument("--out", type=Path, default=checks.ROOT / "build/gpu", help="the folder")
    parser.add_argument("--seconds", type=float, default=560, help="when to stop (default: 560)")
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


class Report:
    """All that is known so far. It is written again and again, so that it survives a kill."""

    def __init__(self, folder, place, all_checks):
        self.folder, self.checks = folder, all_checks
        self.heading = f"# otxp on {place}\n\n{report.machine()}\n"
        self.conclusion = "This run has not come to its end."
        self.rows = {}  # By group.

    def summary(self):
        parts = [self.heading, f"**{self.conclusion}**\n"]
        if rows := [check.row() for check in self.checks]:
            parts.append(f"## Checks\n\n{report.table(rows, rows[0])}\n")
        parts += [report.markdown(name, GROUPS[name], rows) for name, rows in self.rows.items()]
        return "\n".join(parts)

    def save(self):
        details = ["## The end of each check's output\n"] * bool(self.checks)
        details += [check.markdown() for check in self.checks]
        self._write("report.md", "\n".join([self.summary(), *details]))
        self._write("checks.log", "\n".join(f"# {x.title}\n{x.output()}" for x in self.checks))

    def _write(self, name, text):
        unfinished = self.folder / f"{name}.new"
        unfinished.write_text(text)
        unfinished.replace(self.folder / name)

    def shortcomings(self):
        titles = [
            f"{x.title} ({x.verdict.strip('*')})" for x in self.checks if x.verdict != "passed"
        ]
        return titles + [
            f"timings of {name}"
            for name, rows in self.rows.items()
            if any(row["status"] != "ok" and row["label"].startswith("otxp") for row in rows)
        ]


def _tasks(arguments):
    """The cases and entries to time, each with the name of its group."""
    for name, cases in GROUPS.items():
        tasks = [(case, entry) for case in cases for entry in case.entries if entry.available]
        if arguments.tiny:  # `make bench ARGS=--smoke` runs the rest of these solvers.
            tasks = [task for task in tiny_tasks(cases) if task[1].label == "otxp torch"]
        for case, entry in tasks:
            if name in arguments.parts and entry.label.startswith(arguments.solver):
                yield name, case, entry


def _measure(tasks, end):
    worker = Worker()
    try:
        for name, case, entry in tasks:
            yield name, worker.run(case, entry, deadline=end)
    finally:
        worker.close()


def _run_in_turn(queue, end):
    for check in queue:
        check.run(end)
        print(f"{check.title}: {check.verdict}", flush=True)


def _check_and_rehearse(queues, tasks, rehearsers, end, found):
    """Run the queues of checks side by side. Meanwhile, compile what the timings will need."""
    compiling = iter([x for x in tasks if x[2].library == "jax" or "flash" in x[2].solver])
    with ThreadPoolExecutor(len(queues) + rehearsers + 1) as pool:
        futures = [pool.submit(_run_in_turn, queue, end) for queue in queues]
        futures += [pool.submit(list, _measure(compiling, end)) for _ in range(rehearsers)]
        while wait(futures, SAVE_EVERY).not_done:
            found.save()
        for future in futures:
            future.result()


def main():
    arguments, gpu, start = _arguments(), _gpu(), time.monotonic()
    if not (gpu or arguments.tiny):
        sys.exit("No NVIDIA GPU was found: nvidia-smi is missing, or lists none.")
    if not find_spec("numba"):
        sys.exit("otxp needs numba, which is too large for `make gpu-wheels`. Install it first.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    # A shell's background job ignores this signal. So would the checks, when their time is up.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ[DEVICE] = "cpu" if arguments.tiny else "gpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch and CuPy need memory too.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(checks.ROOT / "build/jax-cache"))
    cores, tasks = min(len(os.sched_getaffinity(0)), MOST_PROCESSES), list(_tasks(arguments))
    queues = checks.planned(cores, arguments.tiny) if "checks" in arguments.parts else []
    if not (queues or tasks):
        sys.exit("There is nothing to run: no solver matches, or no GPU library is installed.")

    place = "a CPU, at a tiny size" if arguments.tiny else gpu
    found = Report(arguments.out, place, [check for queue in queues for check in queue])
    rehearsers = 0 if arguments.tiny else max(1, round(cores * (REHEARSING if queues else 0.8)))
    checks_end = start + arguments.seconds * (CHECKING if tasks else 1)
    _check_and_rehearse(queues, tasks, rehearsers, checks_end, found)
    found.save()
    for name, row in _measure(tasks, start + arguments.seconds):
        # The rehearsal has taken the compiling out of a first call.
        found.rows.setdefault(name, []).append(row | {"first call": None})
        found.save()

    missing = found.shortcomings()
    outcome = f"These did not pass: {'; '.join(missing)}" if missing else "All passed"
    found.conclusion = f"{outcome}. The run took {time.monotonic() - start:.0f} s."
    found.save()
    print(f"\n{found.summary()}\nThe report is {arguments.out / 'report.md'}.")
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main())
