"""Markdown for a group's rows, and the machine that they were measured on."""

import os
import platform
from importlib.metadata import distributions
from pathlib import Path

import otxp

from .targets import judge

PACKAGES = "otxp numpy scipy numba torch jax POT ott-jax geomloss pykeops torchsort"
# These are named only where they are installed.
FOR_GPUS = "triton cupy cupy-cuda12x cupy-cuda13x flash-sinkhorn"


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in distributions()
    }
    installed["otxp"] = otxp.__version__  # It may be run from src/, without being installed.
    versions = [f"{name} {installed.get(name.lower(), 'absent')}" for name in PACKAGES.split()]
    versions += [f"{name} {installed[name]}" for name in FOR_GPUS.split() if name in installed]
    return (
        f"{(models or [platform.processor()])[0]}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}; "
        + ", ".join(versions)
    )


def _seconds(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _cells(row, ours):
    status, is_ours = row["status"], row["label"].startswith("otxp")
    cells = {"case": row["case"], "solver": row["label"]}
    setting = [f"{name}={value}" for name, value in row["setting"].items()]
    if row.get("adjusted"):
        setting.append(f"stop at {row['threshold']:.2g}")
    cells["setting"] = ", ".join(setting)
    if status == "failed":
        return cells | {"error": f"failed: {row['reason'][:80]}"}
    bound = "> " * (status == "cut off")
    cells["time"] = bound + _seconds(row["seconds"])
    errors = ", ".join(f"{name} {error:.1e}" for name, error in row.get("errors", {}).items())
    cells["error"] = {"ok": errors, "inexact": f"**{errors}**, not counted"}.get(status, status)
    if (
        (is_ours or row["label"].startswith("OTT"))
        and row.get("calls", 0) > 1
        and row["first call"]
    ):
        cells["first call"] = _seconds(row["first call"])
    if not is_ours and status != "inexact":
        ratios = (f"{bound}{row['seconds'] / our['seconds']:.3g} ({our['label']})" for our in ours)
        cells["times ours"] = ", ".join(ratios).replace("otxp ", "")
    counts = {name: f"{row[name]:.0f}" for name in ("passes", "peak MB", "added MB") if name in row}
    return cells | counts


def table(lines, columns):
    columns = [name for name in columns if any(line.get(name) for line in lines)]
    body = [[line.get(name, "") for name in columns] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *body))


def _verdicts(cases, rows):
    by_key = {(row["case"], row["label"]): row for row in rows}
    return [
        {"case": case.name, "target": str(target), "measured": measured, "verdict": verdict}
        for case in cases
        for target in case.targets
        if (case.name, target.label) in by_key
        for measured, verdict in [judge(target, case.name, by_key)]
    ]


def markdown(group, cases, rows):
    names = {case.name for case in cases}
    ours = [
        row
        for row in rows
        if row["label"].startswith("otxp") and row["status"] == "ok"
        if row["case"] in names and row["setting"].get("grad", True)
    ]
    lines = [_cells(row, [our for our in ours if our["case"] == row["case"]]) for row in rows]
    columns = "case,solver,setting,time,first call,passes,peak MB,added MB,error,times ours"
    parts = [f"## {group}", table(lines, columns.split(","))]
    if verdicts := _verdicts(cases, rows):
        parts.append(table(verdicts, verdicts[0]))
    return "\n\n".join(parts) + "\n"
