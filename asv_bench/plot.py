"""The pictures of the benchmarks."""

COLORS = {"otxp": "#0b6fb8", "POT": "#d1603d", "OTT": "#3d8b5a"}
STYLES = {"numpy": "o-", "torch": "s--", "jax": "^:"}
NAMES = {"numpy": "NumPy", "torch": "torch", "jax": "JAX"}


def time_against_error(rows, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    rows = [row for row in rows if row.get("errors")]
    for label in dict.fromkeys(row["label"] for row in rows):
        own = [row for row in rows if row["label"] == label]
        errors, seconds = [row["errors"]["marginals"] for row in own], [r["seconds"] for r in own]
        package, library = label.split()[:2]
        axes.loglog(errors, seconds, STYLES[library], color=COLORS[package], label=label)
    axes.set(xlabel="L1 error of the plan's marginals", ylabel="seconds", title=title)
    axes.invert_xaxis()
    _save(figure, path)


def time_against_size(cases, rows, path):
    from matplotlib.figure import Figure

    figure, curves = Figure(figsize=(7, 4), layout="constrained"), {}
    axes, inputs = figure.subplots(), {case.name: case.inputs for case in cases}
    for row in rows:
        if row["status"] == "ok":
            given = inputs[row["case"]]
            key = row["label"].split()[0], given["workload"]
            curves.setdefault(key, []).append((given["n"], row["seconds"]))
    for (package, workload), points in curves.items():
        style, color = "o-" if workload == "colors" else "s--", COLORS.get(package, "grey")
        axes.loglog(*zip(*points, strict=True), style, color=color, label=f"{package}, {workload}")
    title = "eps = 0.01 x mean cost, error 1e-3, NumPy"
    axes.set(xlabel="points a side", ylabel="seconds", title=title)
    _save(figure, path)


def time_of_every_call(cases, rows, path):
    """A small picture for each call of the group `sizes`."""
    from matplotlib.figure import Figure

    inputs, curves = {case.name: case.inputs for case in cases}, {}
    for row in rows:
        if row["status"] == "ok":
            given = inputs[row["case"]]
            points = curves.setdefault(given["call"], {}).setdefault(row["label"], [])
            points.append((given["n"], row["seconds"]))
    figure, lines = Figure(figsize=(13, 1.7 * -(-len(curves) // 6)), layout="constrained"), {}
    labels = list(dict.fromkeys(row["label"] for row in rows))
    for place, (call, by_label) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(-(-len(curves) // 6), 6, place, title=call)
        for label, points in by_label.items():
            style = {"color": f"C{labels.index(label)}", "marker": ".", "linewidth": 1}
            (lines[label],) = axes.loglog(*zip(*points, strict=True), **style)
    figure.supxlabel("points a side")
    figure.supylabel("seconds")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=7, frameon=False)
    figure.savefig(path, dpi=80)


def speedups(jobs, path):
    """A row of dots for each job. ``jobs`` has, for each title and library, the `Ratio`s."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1 + 0.27 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for place, (library, name) in enumerate(NAMES.items()):
        dots = [
            (ratio.factor, row + 0.22 * (place - 1), ratio.is_bound)
            for row, by_library in enumerate(jobs.values())
            for ratio in by_library[library]
        ]
        for is_bound, marker, label in (False, "o", name), (True, ">", None):
            x, y = ([dot[k] for dot in dots if dot[2] == is_bound] for k in (0, 1))
            axes.scatter(x, y, 14, f"C{place}", marker=marker, label=label)
    axes.axvline(1, color="k", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(jobs), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(jobs)), jobs)
    _save(figure, path, dpi=110)


def _save(figure, path, dpi=150):
    figure.axes[0].grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=dpi)
