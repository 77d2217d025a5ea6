"""The first picture and table of docs/benchmarks.md, from the saved rows of all groups."""

import json
import re
from typing import NamedTuple

from . import report
from .__main__ import RESULTS, ROOT
from .plot import NAMES, speedups

# For each job: its group, and a pattern that picks cases by their names.
JOBS = {
    "Sinkhorn, 2000 points, eps 0.05": ("sinkhorn", "eps=0.05"),
    "Sinkhorn, 2000 points, eps 0.01": ("sinkhorn", "eps=0.01"),
    "Sinkhorn, data that nothing was tuned on": ("held_out", ""),
    "Sinkhorn, 10 to 300 points": ("small", "^(?!.*seed)"),
    "Sinkhorn, 512 points in 3072-D": ("high_dimension", ""),
    "Sinkhorn, batches of small problems": ("batches", ""),
    "Sinkhorn, 20,000 points, streamed": ("streamed", ""),
    "Sinkhorn, 256 x 256 images": ("grid", ""),
    "Sinkhorn, unbalanced": ("unbalanced", ""),
    "Sinkhorn, partial": ("partial", "eps="),
    "Sinkhorn and its gradient": ("gradients", ""),
    "Divergence and its gradient": ("divergence", ""),
    "Layer of 3 or 10 iterations, and its gradient": ("layer", "^(?!n=1024)"),
    "Soft ranks and their gradient": ("ranks", ""),
    "Isotonic ranks and their gradient": ("isotonic", ""),
    "Exact, 5 to 50 points": ("emd_sizes", r"n=\d\d?\b"),
    "Exact, 100 to 500 points": ("emd_sizes", r"n=\d00\b"),
    "Exact, 900 to 4000 points": ("exact", "n=(4000|2000|1024) uneven"),
    "Exact, 10,000 points against 3 or 30": ("exact_thin", ""),
    "Exact, partial": ("partial", "^(?!.*eps=)"),
    "Exact, sparse, 100,000 points": ("sparse", ""),
    "Exact, a million points on a line": ("line", ""),
    "All distances between 200 small clouds": ("pairwise", ""),
    "Assignment, 100 points": ("assign_square", "n=100$"),
    "Assignment, 256 and 1000 points": ("assign_square", "n=(256|1000)$"),
    "Assignment, 16 small problems": ("assign", ""),
    "Assignment of a minibatch, from points": ("minibatch", ""),
    "Barycenter of images, blurred": ("barycenter", "^images"),
    "Barycenter of images, debiased": ("barycenter", "debias"),
    "Barycenter, exact": ("other_barycenters", r"side=\d+$"),
    "Barycenter, unbalanced": ("other_barycenters", "rho="),
    "Barycenter of Gaussians": ("other_barycenters", "^k="),
    "Barycenter of 10 clouds": ("free_barycenter", ""),
    "Barycenter of graphs or shapes": ("gromov_barycenter", ""),
    "Gromov-Wasserstein, entropic": ("gromov", r"eps=0\."),
    "Gromov-Wasserstein, exact": ("gromov", "eps=0$"),
    "Gromov-Wasserstein, partial": ("gromov_partial", ""),
    "Gromov-Wasserstein, all pairs": ("gromov_pairs", ""),
    "Cost matrix from 2000 points": ("cost_matrix", ""),
    "Sinkhorn and a transition table": ("table", ""),
}
COLUMNS = NAMES | {"portable": "Portable"}


class Ratio(NamedTuple):
    """The fastest peer's time over ours. It is a lower bound if that peer was cut off."""

    factor: float
    is_bound: bool
    peer: str


def _is_rival(row, library):
    """Any peer that reached the error or was cut off. A loop by hand must be on our library."""
    label = row["label"]
    if label.startswith("by hand") and not label.endswith(library):
        return False
    return not label.startswith("otxp") and row["status"] in ("ok", "cut off")


def _ratios(group, pattern):
    rows = json.loads((RESULTS / f"{group}.json").read_text())
    found = {column: [] for column in COLUMNS}
    for row in rows:
        ours = re.fullmatch(r"otxp (\w+) ?(portable)?", row["label"])
        if not (ours and row["status"] == "ok" and re.search(pattern, row["case"])):
            continue
        rivals = [x for x in rows if x["case"] == row["case"] and _is_rival(x, ours[1])]
        if rivals:
            best = min(rivals, key=lambda x: x["seconds"])
            peer = re.sub(r",? (numpy|torch|jax).*", "", best["label"])
            ratio = Ratio(best["seconds"] / row["seconds"], best["status"] != "ok", peer)
            found[ours[2] or ours[1]].append(ratio)
    return found


def _number(ratio):
    factor = ratio.factor
    text = f"{factor:.{0 if factor >= 9.95 else 1 if factor >= 0.995 else 2}f}"
    return "> " * ratio.is_bound + (text if factor >= 0.995 else f"**{text}**")


def _span(ratios):
    ends = (min(ratios), max(ratios)) if ratios else ()
    return " to ".join(dict.fromkeys(map(_number, ends)))


def main():
    jobs = {title: _ratios(*where) for title, where in JOBS.items()}
    lines = [
        {"Job": title}
        | {name: _span(found[column]) for column, name in COLUMNS.items()}
        | {"Fastest peer": ", ".join(sorted({x.peer for xs in found.values() for x in xs}))}
        | {"Group": f"`{JOBS[title][0]}`"}
        for title, found in jobs.items()
    ]
    print(report.table(lines, list(lines[0])))
    speedups(jobs, ROOT / "docs/images/speedups.png")


if __name__ == "__main__":
    main()
