"""Pictures of costs, plans and soft ranks, drawn with matplotlib.

Each function takes the arrays of any library, draws one problem on ``ax`` (by default on a new
figure), and returns those axes.
"""

from typing import Any

import numpy as np

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection, PolyCollection
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("otxp.plot needs matplotlib. Install otxp with its 'plot' extra.") from error

from ._api.public import explained
from ._api.ranking import soft_rank, soft_sort
from ._api.solution import Solution
from ._backend import ArrayLike, Host, library
from ._errors import first_at
from ._validate.arrays import convert

__all__ = ["cost", "matching", "piles", "plan", "ranks", "sorted_values"]

_SOURCE, _TARGET = "tab:blue", "tab:orange"
# With more rows or columns than this, numbers no longer fit in the cells.
_MAX_LABELLED = 8
# Lines with a smaller share of the largest mass cannot be seen, and a dense plan has millions.
_LEAST_VISIBLE = 0.02
# From nearly exact to nearly constant, for the default squash.
_EPS_RANGE = np.geomspace(1e-3, 10, 41)


def __dir__() -> list[str]:
    return __all__


@explained
def cost(cost: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw a cost matrix, with a colour bar. Forbidden pairs are grey.

    Parameters
    ----------
    cost : array of shape (n, m)
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> import otxp.plot
    >>> ax = otxp.plot.cost([[0, 3, float("inf")], [2, 0, 1]])
    """
    matrix = _matrix("cost", cost)
    ax = _axes(ax)
    image = _cells(ax, matrix, "YlOrRd")
    ax.figure.colorbar(image, ax=ax, label="cost")
    return ax


@explained
def plan(plan: Solution | ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw a plan, with its row sums as bars on the left and its column sums above.

    Parameters
    ----------
    plan : Solution, or array of shape (n, m)
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> import otxp, otxp.plot
    >>> ax = otxp.plot.plan(otxp.emd([[0, 3], [2, 0]], [0.25, 0.75]))
    """
    masses = _masses(plan)
    (n, m), ax = masses.shape, _axes(ax)
    _cells(ax, masses, "Greys", vmin=0.0)
    # The bars share the cells' coordinates, so the picture fits wherever one Axes does.
    gap, longest = 0.02, 0.2  # As shares of the side of the matrix.
    a, b = (-longest * sums / sums.max() for sums in (masses.sum(1), masses.sum(0)))
    left, top = -0.5 - gap * m, -0.5 - gap * n
    rows, columns = np.arange(n + 1) - 0.5, np.arange(m + 1) - 0.5
    ax.stairs(left + m * a, rows, baseline=left, fill=True, color=_SOURCE, orientation="horizontal")
    ax.stairs(top + n * b, columns, baseline=top, fill=True, color=_TARGET)
    if max(n, m) <= _MAX_LABELLED:
        ax.hlines(rows[1:-1], left - longest * m, left, "w")
        ax.vlines(columns[1:-1], top - longest * n, top, "w")
    ax.plot(columns[[0, -1, -1, 0, 0]], rows[[0, 0, -1, -1, 0]], "k", lw=0.8, clip_on=False)
    ax.set(xlim=(left - longest * m, m - 0.5), ylim=(n - 0.5, top - longest * n), frame_on=False)
    ax.yaxis.tick_right()
    ax.yaxis.set_label_position("right")
    return ax


@explained
def piles(
    plan: Solution | ArrayLike,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw piles of earth on a line before and after the move, coloured by where the earth goes.

    Parameters
    ----------
    plan : Solution, or array of shape (n, m)
    x, y : array, shapes (n,) and (m,), optional
        Where the source and target piles stand; by default at 0, 1, 2 and so on.
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> import otxp, otxp.plot
    >>> x, y = [0, 1, 2], [4, 6]
    >>> ax = otxp.plot.piles(otxp.emd(otxp.PointCloud(x, y)), x, y)
    """
    masses = _masses(plan)
    n, m = masses.shape
    x = _points("x", np.arange(n) if x is None else x, n, 1)[:, 0]
    y = _points("y", np.arange(m) if y is None else y, m, 1)[:, 0]
    order = np.argsort(y)
    masses, y, ax = masses[:, order], y[order], _axes(ax)
    steps = np.concatenate([np.diff(np.unique(x)), np.diff(np.unique(y))])
    half = (0.4 if max(n, m) <= 30 else 0.5) * (steps.min() if steps.size else 1.0)
    colours = plt.get_cmap("turbo")(np.linspace(0.1, 0.9, m))

    def draw(at: Host, low: Host, high: Host, colours: Host) -> None:
        corners = [(at - half, low), (at + half, low), (at + half, high), (at - half, high)]
        boxes: Any = np.transpose(corners, (2, 0, 1))
        # Antialiasing would let the background shine through the seams of thin layers.
        ax.add_collection(PolyCollection(boxes, facecolors=colours, antialiased=False))

    a, b = masses.sum(1), masses.sum(0)
    ground = b.max() + 0.15 * max(a.max(), b.max())
    tops = ground + masses.cumsum(1)
    i, j = np.nonzero(masses > 1e-6 * a.max())
    draw(x[i], tops[i, j] - masses[i, j], tops[i, j], colours[j])
    draw(y, np.zeros(m), b, colours)
    for height in 0, ground:
        ax.axhline(height, color="k", lw=0.8)
    ax.autoscale_view()
    ax.set_yticks([0, ground], ["target", "source"])
    ax.set(xlabel="position", frame_on=False)
    return ax


@explained
def matching(
    plan: Solution | ArrayLike, x: ArrayLike, y: ArrayLike, *, ax: Axes | None = None
) -> Axes:
    """Draw two clouds in the plane, joined by lines that are darker the more mass they carry.

    A point's area shows its mass. Lines with under 2% of the largest mass are left out.

    Parameters
    ----------
    plan : Solution, or array of shape (n, m)
    x, y : array, shapes (n, 2) and (m, 2)
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> import otxp, otxp.plot
    >>> x, y = [[0, 0], [0, 1]], [[2, 2], [2, 0]]
    >>> ax = otxp.plot.matching(otxp.emd(otxp.PointCloud(x, y)), x, y)
    """
    masses = _masses(plan)
    n, m = masses.shape
    x, y, ax = _points("x", x, n, 2), _points("y", y, m, 2), _axes(ax)
    shares = masses / masses.max()
    i, j = np.nonzero(shares >= _LEAST_VISIBLE)
    lines: Any = np.stack([x[i], y[j]], axis=1)
    ax.add_collection(LineCollection(lines, colors="k", lw=0.8, alpha=0.6 * shares[i, j]))
    a, b = masses.sum(1), masses.sum(0)
    area = min(40, 4000 / max(n, m)) / max(a.max(), b.max())
    ax.scatter(x[:, 0], x[:, 1], area * a, _SOURCE, label="source", zorder=3)
    ax.scatter(y[:, 0], y[:, 1], area * b, _TARGET, label="target", zorder=3)
    ax.set_aspect("equal")
    return ax


@explained
def ranks(
    x: ArrayLike, eps: ArrayLike | None = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw each value's `otxp.soft_rank` against eps. The lines are labelled with the values.

    Parameters
    ----------
    x : array of shape (n,)
    eps : vector of positive numbers, optional
        By default from 0.001 to 10, which suits the default ``squash``.
    ax : matplotlib Axes, optional
    **options
        Further keyword arguments of `otxp.soft_rank`.

    Examples
    --------
    >>> import otxp.plot
    >>> legend = otxp.plot.ranks([6.5, 0.4, 1.5, 3.8]).legend()
    """
    eps, rows, options = _row_for_each_eps(x, eps, options)
    labels = [f"{value:.3g}" for value in rows[0]]
    return _curves(ax, eps, soft_rank(rows, eps=eps, **options), labels, "soft rank")


@explained
def sorted_values(
    x: ArrayLike, eps: ArrayLike | None = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw each entry of `otxp.soft_sort` against eps, with the parameters of `ranks`.

    The lines are labelled with their positions, counted from 1.

    Examples
    --------
    >>> import otxp.plot
    >>> ax = otxp.plot.sorted_values([6.5, 0.4, 1.5, 3.8], iters=3)
    """
    eps, rows, options = _row_for_each_eps(x, eps, options)
    values = soft_sort(rows, eps=eps, **options)
    labels = [str(j + 1) for j in range(values.shape[1])]
    return _curves(ax, eps, values, labels, "soft sorted value")


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _fetched(name: str, x: object) -> Host:
    array = convert({name: x}).arrays[name]
    return library(array).to_numpy(array).astype(np.float64, copy=False)


def _matrix(name: str, x: object) -> Host:
    x = _fetched(name, x)
    if x.ndim != 2 or x.size == 0:
        raise ValueError(
            f"{name} has shape {x.shape}, but a picture takes one matrix (n, m). From a batch, "
            "pass the matrix of one problem."
        )
    return x


def _masses(plan: Solution | ArrayLike) -> Host:
    masses = _matrix("plan", plan.plan if isinstance(plan, Solution) else plan)
    if (bad := ~np.isfinite(masses) | (masses < 0)).any():
        index, place = first_at(bad)
        raise ValueError(f"plan{place} is {masses[index]}, but must be finite and not negative.")
    if not masses.any():
        raise ValueError("plan is all zeros, so there is nothing to draw.")
    return masses


def _points(name: str, x: object, n: int, d: int) -> Host:
    x = _fetched(name, x)
    if x.shape != (n, d) and (d, x.shape) != (1, (n,)):
        raise ValueError(
            f"{name} has shape {x.shape}, but must be ({n}, {d}): one point for each of the plan's "
            f"{'rows' if name == 'x' else 'columns'}, {'on a line' if d == 1 else 'in the plane'}."
        )
    return x.reshape(n, d)


def _cells(ax: Axes, matrix: Host, colours: str, vmin: float | None = None) -> Any:
    cmap = plt.get_cmap(colours).with_extremes(bad="0.7")
    image: Any = ax.imshow(matrix, cmap=cmap, vmin=vmin, aspect="auto")
    if max(matrix.shape) <= _MAX_LABELLED:
        for (i, j), value in np.ndenumerate(matrix):
            colour = "w" if np.isfinite(value) and image.norm(value) > 0.6 else "k"
            ax.text(j, i, f"{value:.3g}", color=colour, ha="center", va="center", size="small")
    for axis, size in (ax.yaxis, matrix.shape[0]), (ax.xaxis, matrix.shape[1]):
        ticks = np.array(MaxNLocator(8, integer=True, steps=[1, 2, 5]).tick_values(0, size))
        axis.set_ticks(ticks[(ticks < size) & (ticks % 1 == 0)])
    ax.set(xlabel="target", ylabel="source", box_aspect=1)
    return image


def _row_for_each_eps(
    x: object, eps: object, options: dict[str, Any]
) -> tuple[Host, Host, dict[str, Any]]:
    """eps, a batch with a copy of x for each of its entries, and the options, all in NumPy."""
    x, eps = _fetched("x", x), _fetched("eps", _EPS_RANGE if eps is None else eps)
    for name, vector in ("x", x), ("eps", eps):
        if vector.ndim != 1 or vector.size == 0:
            raise ValueError(f"{name} has shape {vector.shape}, but must be a vector.")
    arrays = {
        name: _fetched(name, value)
        for name, value in options.items()
        if getattr(value, "ndim", 0) > 0
    }
    return eps, np.broadcast_to(x, (eps.size, x.size)), options | arrays


def _curves(ax: Axes | None, eps: Host, values: Host, labels: list[str], name: str) -> Axes:
    ax = _axes(ax)
    for curve, label in zip(values.T, labels, strict=True):
        ax.semilogx(eps, curve, label=label)
    ax.set(xlabel="eps", ylabel=name)
    return ax
