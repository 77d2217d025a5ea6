"""Wasserstein distances: between two clouds, within lists of clouds, and between Gaussians."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

from .._backend import Array, ArrayLike, CheckMode, Result, enter, library, vecmat
from .._distances.gaussian import Gaussian, bures, tracked_map, warn_if_no_map
from .._distances.pairwise import Options, pairwise
from .._distances.wasserstein import exact, of_small_clouds, on_a_circle, sliced
from .._sinkhorn.progress import require_tqdm
from .._storage.format import State
from .._validate.clouds import (
    check_circle,
    check_clouds,
    check_collections,
    check_order,
    check_padding,
    check_slices,
)
from .._validate.gaussians import check_gaussians, check_offsets
from .._validate.plain import plain_clouds
from .public import Public, public


@public
def wasserstein_distance(
    x: ArrayLike,
    y: ArrayLike,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    p: float = 1,
    period: float | None = None,
) -> Array:
    """Compute the exact p-Wasserstein (earth mover's) distance between two sets of points.

    It is the minimum of (sum_ij P_ij |x_i - y_j|**p)**(1 / p) over the transport plans P. On a line
    or a circle it needs only sorting, on the device of the input. In more dimensions the plan is
    found on the CPU, as in `emd`.

    Each row of ``x`` and ``y`` is one point. So ``wasserstein_distance(image, other)`` does not
    compare two images: it compares their rows of pixels, as two sets of points. To compare images,
    pass them as weights on a `Grid`, as in the last example.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Points, with the Euclidean distance. A one-dimensional array holds points on a line; a
        batch of such samples has the shape (..., n, 1).
    a, b : array, shapes (..., n) and (..., m), optional
        The weights of the points, uniform by default. Each side's are normalised to sum to 1. For
        histograms, pass the centres of the bins as points and the counts as weights.
    p : float
        The order, at least 1. A large one does not overflow.
    period : float, optional
        If given, the points lie on a circle of this length, such as 2 pi for angles or 24 for
        hours, and mass goes the shorter way round. Each point is one number, of any size.

    Returns
    -------
    array of shape (...)
        It is differentiable with respect to the points and the weights. Where the distance is 0, so
        is the derivative.

    See Also
    --------
    emd : The plan, or transport with any other cost.
    sinkhorn_divergence : A smooth loss, which also suits large samples and GPUs.
    sliced_wasserstein_distance : A quick estimate for huge samples.
    pairwise_wasserstein_distance : The distances between all pairs of many samples.

    Examples
    --------
    >>> import otxp
    >>> float(otxp.wasserstein_distance([3, 0], [0], a=[1, 3]))
    0.75
    >>> float(otxp.wasserstein_distance([[0, 0], [1, 0]], [[4, 4], [3, 4]], p=2))
    5.0
    >>> float(otxp.wasserstein_distance([23], [1], period=24))
    2.0

    Two images with equal totals are compared on a `Grid`. Its cost is the squared distance, so the
    square root of the value is the 2-Wasserstein distance, here in pixels:

    >>> import numpy as np
    >>> image, other = np.zeros((2, 8, 8))
    >>> image[0, 0] = other[3, 4] = 1
    >>> grid = otxp.Grid(np.arange(8.0), np.arange(8.0))
    >>> float(otxp.emd(grid, image, other).value ** 0.5)
    5.0
    """
    order = check_order(p)
    if period is None:
        plain = plain_clouds(x, y, a, b)
        if plain and (distance := of_small_clouds(*plain, order)) is not None:
            return distance
        clouds, rounding = check_clouds(x, y, a, b)
        return exact(clouds, p=order, rounding=rounding)
    clouds, length, rounding = check_circle(x, y, a, b, period)
    return library(clouds.x).compiled(
        on_a_circle, clouds, period=length, p=order, rounding=rounding
    )


@public
def sliced_wasserstein_distance(
    x: ArrayLike,
    y: ArrayLike,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    p: float = 2,
    directions: int | ArrayLike = 128,
    seed: int = 0,
) -> Array:
    """Compute the sliced Wasserstein distance, a quick comparison of two large sets of points.

    It projects the points onto random lines, and returns the p-th root of the mean of W_p**p, where
    W_p is the Wasserstein distance along one line. It needs only sorting, on the device of the
    input, and never exceeds `wasserstein_distance`.

    Parameters
    ----------
    x, y, a, b, p
        As in `wasserstein_distance`, except that ``p`` is 2 by default. Each row is a point.
    directions : int, or array of shape (..., k, d)
        The number of random lines. The sampling error falls with its square root. You can also pass
        your own directions, one in each row. They are normalised, and the result is differentiable
        with respect to them too.
    seed : int
        Random directions are the normalised rows of
        ``numpy.random.default_rng(seed).standard_normal((directions, d))``, for every problem of
        a batch and on every library. In training, pass a new seed at each step.

    Returns
    -------
    array of shape (...)

    Examples
    --------
    A shift by v in d dimensions gives about |v| / sqrt(d):

    >>> import otxp
    >>> round(float(otxp.sliced_wasserstein_distance([[0, 0]], [[1, 1]], directions=4096)), 1)
    1.0
    """
    order = check_order(p)
    clouds, lines, rounding = check_slices(x, y, a, b, directions, seed)
    return library(lines).compiled(sliced, clouds, lines, p=order, rounding=rounding)


@public
def pad(
    clouds: Sequence[ArrayLike], weights: Sequence[ArrayLike | None] | None = None
) -> tuple[Result, Result]:
    """Stack clouds of different sizes into one batch, padded with points of weight zero.

    Parameters
    ----------
    clouds : list of k arrays, shapes (n_k, d)
        A one-dimensional array holds points on a line.
    weights : list of k arrays, shapes (n_k,), optional
        They are not normalised. None, for one cloud or for all, means uniform weights that sum to
        1.

    Returns
    -------
    points : array of shape (k, n, d)
    weights : array of shape (k, n)
        n is the largest n_k, and both are 0 after a cloud's own entries. Gradients flow through
        both.

    Examples
    --------
    >>> import otxp
    >>> points, weights = otxp.pad([[[1, 2]], [[3, 4], [5, 6]]])
    >>> points.shape, weights.tolist()
    ((2, 2, 2), [[1.0, 0.0], [0.5, 0.5]])
    """
    (points, masses), _ = check_padding(clouds, "weights", weights, False)
    return cast(Result, points), cast(Result, masses)


@public
def pairwise_wasserstein_distance(
    clouds: Sequence[ArrayLike] | ArrayLike,
    others: Sequence[ArrayLike] | ArrayLike | None = None,
    *,
    a: Sequence[ArrayLike | None] | ArrayLike | None = None,
    b: Sequence[ArrayLike | None] | ArrayLike | None = None,
    p: float = 1,
    progress: bool = False,
) -> Array:
    """Compute the matrix of Wasserstein distances between many sets of points.

    Entry (i, j) is the `wasserstein_distance` from ``clouds[i]`` to ``others[j]``. The pairs are
    solved on the CPU, on all cores.

    Parameters
    ----------
    clouds, others : list of arrays of shapes (n_k, d), or one array (k, n, d)
        If they come from `pad`, pass its weights as ``a`` too, or the padding counts as points.
        Without ``others``, the distances are among ``clouds``, and each pair is solved once.
    a, b : list of arrays of shapes (n_k,), or one array (k, n), optional
        The weights of ``clouds`` and of ``others``, uniform by default. Each cloud's are
        normalised to mass 1.
    p : float
        The order, at least 1.
    progress : bool
        Show a bar that counts the pairs. It needs tqdm.

    Returns
    -------
    array of shape (len(clouds), len(others))
        It is differentiable with respect to the points and the weights. Computing the derivative
        solves each pair again.

    Examples
    --------
    >>> import otxp
    >>> otxp.pairwise_wasserstein_distance([[0], [1, 3], [4, 4, 4]])
    array([[0., 2., 4.],
           [2., 0., 2.],
           [4., 2., 0.]])
    """
    order = check_order(p)
    if progress:
        require_tqdm()
    sides, rounding = check_collections(clouds, others, a, b)
    return pairwise(tuple(sides), Options(order, rounding, bool(progress)))


class GaussianTransport(Public):
    """The result of `gaussian_transport`: the distance, and the optimal map
    ``x @ matrix + offset``.

    Attributes
    ----------
    distance : array of the batch's shape
        The 2-Wasserstein distance.
    has_map : boolean array of the batch's shape
        False where ``cov_b`` has a higher rank than ``cov_a``, so that no map can turn the first
        Gaussian into the second. `transport` then gives the mean of where each point's mass goes,
        and using it, `matrix` or `offset` warns.
    """

    distance: Result
    has_map: Result
    _matrix: Array
    _source: Gaussian
    _target: Gaussian
    _instead_of_array: ClassVar[str] = (
        "Read its attribute distance, or the attributes matrix and offset for the map."
    )

    def __init__(self) -> None:
        """Only `gaussian_transport` makes these."""
        raise TypeError("A GaussianTransport is not made directly. Call otxp.gaussian_transport.")

    @property
    def matrix(self) -> Result:
        """The map's matrix, of shape (..., d, d). It is symmetric unless ``cov_a`` is singular."""
        return cast(Result, enter(CheckMode.FULL, GaussianTransport._map, self)[0])

    @property
    def offset(self) -> Result:
        """The map's offset, of shape (..., d).

        For a batch of clouds of shape (..., n, d), add ``offset[..., None, :]``.
        """
        return cast(Result, enter(CheckMode.FULL, GaussianTransport._map, self)[1])

    def transport(self, x: ArrayLike) -> Result:
        """Apply the optimal map to the points ``x``, of shape (..., n, d).

        If d is 1, ``x`` may be a vector. The result is ``(x - mean_a) @ matrix + mean_b``. Leading
        axes broadcast with the batch.

        Examples
        --------
        >>> import otxp
        >>> otxp.gaussian_transport([0], [[1]], [10], [[4]]).transport([-1, 0.5])
        array([ 8., 11.])
        """
        return cast(Result, enter(CheckMode.FULL, GaussianTransport._moved, self, x))

    def _moved(self, x: ArrayLike) -> Array:
        offsets, is_vector = check_offsets(x, self._source.mean)
        moved = library(offsets).matmul(offsets, self._map()[0]) + self._target.mean[..., None, :]
        return moved[..., 0] if is_vector else moved

    def _map(self) -> tuple[Array, Array]:
        lib, source, target = library(self._matrix), self._source, self._target
        if not lib.known(self.has_map):
            lib.report(warn_if_no_map, self.has_map)
        matrix = tracked_map(lib.snapshot(self._matrix), source.cov, target.cov)
        return matrix, target.mean - vecmat(source.mean, matrix)

    def _state(self) -> State:
        state = {"distance": self.distance, "has_map": self.has_map, "matrix": self._matrix}
        arrays = *self._source, *self._target
        return state | dict(zip(("mean_a", "cov_a", "mean_b", "cov_b"), arrays, strict=True))

    @classmethod
    def _fields(cls, state: State, version: int) -> dict[str, Any]:
        source, target = (Gaussian(state[f"mean_{side}"], state[f"cov_{side}"]) for side in "ab")
        fields = {"distance": state["distance"], "has_map": state["has_map"]}
        return fields | {"_matrix": state["matrix"], "_source": source, "_target": target}

    def __repr__(self) -> str:
        return f"GaussianTransport(distance={self.distance}, has_map={self.has_map})"


@public
def gaussian_transport(
    mean_a: ArrayLike, cov_a: ArrayLike, mean_b: ArrayLike, cov_b: ArrayLike
) -> GaussianTransport:
    """Compute the 2-Wasserstein (Bures-Wasserstein) distance and the map between two Gaussians.

    The squared distance is |mean_a - mean_b|^2 + tr(A + B - 2 (A^1/2 B A^1/2)^1/2), for the
    covariances A and B. That is the Frechet distance of the FID score. It is computed as a sum of
    squares, so it stays accurate for Gaussians that are close together.

    Parameters
    ----------
    mean_a, mean_b : array, shape (..., d)
    cov_a, cov_b : array, shape (..., d, d)
        Symmetric and positive semidefinite, to rounding. They may be singular.

    Returns
    -------
    GaussianTransport

    Notes
    -----
    The distance is differentiable with respect to all four arguments. Where the distance is 0, so
    is the derivative. At a singular covariance, the derivative is valid for changes that keep the
    rank, as changes of the samples behind a sample covariance do.

    With respect to the covariances, the derivative of the map and the second derivative of the
    distance need both covariances to have full rank.

    Examples
    --------
    >>> import otxp
    >>> found = otxp.gaussian_transport([0, 0], [[1, 0], [0, 1]], [4, 0], [[16, 0], [0, 1]])
    >>> round(float(found.distance), 6)
    5.0
    >>> found.transport([[1, 1]]).round(6)
    array([[8., 1.]])
    """
    source, target, shift = check_gaussians(mean_a, cov_a, mean_b, cov_b)
    distance, has_map, matrix = bures(source.cov, target.cov, shift)
    private = {"_matrix": matrix, "_source": source, "_target": target}
    return GaussianTransport.assemble({"distance": distance, "has_map": has_map, **private})
