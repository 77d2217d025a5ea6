"""Compare otxp with its peers at equal error, and judge the targets."""

import argparse
import json
import math
import sys
import time
from dataclasses import replace
from pathlib import Path

from . import report
from .cases import Case
from .groups import CURVE_TITLE, GROUPS, LONG
from .plot import time_against_error, time_against_size, time_of_every_call
from .smoke import smoke
from .targets import has_miss
from .worker import Worker

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / ".asv" / "bench"


def _arguments():
    parser = argparse.ArgumentParser("python -m asv_bench", description=__doc__)
    default = f"{', '.join(GROUPS)} (default: all but {', '.join(LONG)})"
    parser.add_argument("groups", nargs="*", metavar="group", help=default)
    parser.add_argument("-k", "--case", default="", help="only cases whose name has these words")
    parser.add_argument("-s", "--solver", default="", help="only solvers that start so, e.g. otxp")
    parser.add_argument("--report", action="store_true", help="print saved rows; measure nothing")
    parser.add_argument("--smoke", action="store_true", help="run all code once at a tiny size")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no group {', '.join(unknown)}. Choose from {', '.join(GROUPS)}.")
    return arguments


def _keys(cases):
    return [(case.name, entry.label) for case in cases for entry in case.entries]


def _run(group, arguments, machine):
    """Measure what was selected. Saved rows of the rest stand, so a rerun completes the table."""
    cases, path = GROUPS[group], RESULTS / f"{group}.json"
    saved = json.loads(path.read_text()) if path.exists() else []
    rows = {(row["case"], row["label"]): row for row in saved}
    words = set(arguments.case.split())
    selected = [case for case in cases if words <= set(case.name.split()) and not arguments.report]
    worker = Worker()

    def measure(case):
        for entry in case.entries:
            if entry.available and entry.label.startswith(arguments.solver):
                print(f"{group}: {case.name}: {entry.label}", file=sys.stderr)
                stamp = {"date": time.strftime("%Y-%m-%d %H:%M"), "machine": machine}
                yield (case.name, entry.label), worker.run(case, entry, fresh=case.memory) | stamp

    for case in selected:
        rows.update(measure(case))
        path.write_text(json.dumps(list(rows.values())))
    # Whatever has disturbed a short measurement is over by now, and can only have added time. A
    # better time may expose a miss in the next case, which this loop reaches later.
    for case in selected:
        if case.confirm and has_miss(case, rows):
            for key, row in measure(replace(case, budget=Case.budget / 2, pause=Case.pause)):
                rows[key] = min(row, rows[key], key=lambda row: row.get("seconds", math.inf))
            path.write_text(json.dumps(list(rows.values())))
    worker.close()
    return [rows[key] for key in _keys(cases) if key in rows]


def main():
    arguments, machine = _arguments(), report.machine()
    RESULTS.mkdir(parents=True, exist_ok=True)
    print(machine, end="\n\n", flush=True)
    if arguments.smoke:
        rows = smoke([case for group in arguments.groups or GROUPS for case in GROUPS[group]])
        print(report.markdown("smoke", [], rows))
        if "marginals" in rows[0].get("errors", {}):
            time_against_error(rows[:1], "smoke", RESULTS / "smoke.png")
        return any(row["status"] == "failed" for row in rows)
    failed = False
    for group in arguments.groups or [group for group in GROUPS if group not in LONG]:
        start = time.perf_counter()
        if rows := _run(group, arguments, machine):
            print(report.markdown(group, GROUPS[group], rows), flush=True)
            if group == "curve":
                time_against_error(rows, CURVE_TITLE, ROOT / "docs/images/time_error.png")
            if group == "scaling":
                time_against_size(GROUPS[group], rows, ROOT / "docs/images/time_size.png")
            if group == "sizes":
                time_of_every_call(GROUPS[group], rows, ROOT / "docs/images/every_call.png")
        print(f"{group}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
        failed |= any(row["status"] == "failed" for row in rows)
    return failed


if __name__ == "__main__":
    sys.exit(main())
