"""The picture of time against error."""

COLORS = {"otxp": "#0b6fb8", "POT": "#d1603d", "OTT": "#3d8b5a"}
STYLES = {"numpy": "o-", "torch": "s--", "jax": "^:"}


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
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
