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
    """The exact p-Wasserstein distance: the least (sum_ij P_ij |x_i - y_j|**p)**(1 / p).

    On a line or a circle this takes sorts, on the device of the input. In more dimensions the plan
    comes from the network simplex on the host, as in `emd`.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Points, with the Euclidean distance. A one-dimensional array holds points on a line; a
        batch of lines is (..., n, 1).
    a, b : array, shapes (..., n) and (..., m), optional
        Weights, uniform by default. Each is normalised to mass 1.
    p : float
        The order, at least 1. A large one does not overflow.
    period : float, optional
        The points lie on a circle of this length, such as 2 pi for angles or 24 for hours, and
        mass goes the shorter way round. They have one coordinate, of any value.

    Returns
    -------
    array of shape (...)
        It has a derivative for points and weights, which is 0 where the distance is.

    Examples
    --------
    >>> import otxp
    >>> float(otxp.wasserstein_distance([3, 0], [0], a=[1, 3]))
    0.75
    >>> float(otxp.wasserstein_distance([[0, 0], [1, 0]], [[4, 4], [3, 4]], p=2))
    5.0
    >>> float(otxp.wasserstein_distance([23], [1], period=24))
    2.0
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
    """(The mean of W_p**p between the points' projections on random lines)**(1 / p).

    It needs only sorts, on the device of the input, and never exceeds `wasserstein_distance`.

    Parameters
    ----------
    x, y, a, b, p
        As in `wasserstein_distance`.
    directions : int, or array of shape (..., k, d)
        The number of lines; the sampling error falls with its square root. Or your own directions,
        one in each row. They are normalised, and the result has a derivative for them too.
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
    """Stack clouds of different sizes into one batch, filled up with points of weight zero.

    Parameters
    ----------
    clouds : list of k arrays, shapes (n_k, d)
        A one-dimensional array holds points on a line.
    weights : list of k arrays, shapes (n_k,), optional
        They are kept as they are. None, for one cloud or for all, is uniform with mass 1.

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
    """The `wasserstein_distance` from each of ``clouds`` to each of ``others``.

    The pairs are solved on the host, in compiled code and on all cores.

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
        It has derivatives for points and weights, which solve each pair again.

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
    """What `gaussian_transport` returns. The optimal map, `transport`, is ``x @ matrix + offset``.

    Attributes
    ----------
    distance : array of the batch's shape
        The 2-Wasserstein distance.
    has_map : array of bool
        False where ``cov_b`` has a higher rank than ``cov_a``, so that each point's mass must
        spread. The map then gives the mean of where it goes, and reading it warns.
    """

    distance: Result
    has_map: Result
    _matrix: Array
    _source: Gaussian
    _target: Gaussian
    _instead_of_array: ClassVar[str] = "Read its distance, or the matrix and offset of its map."

    def __init__(self) -> None:
        """Only `gaussian_transport` makes these."""
        raise TypeError("A GaussianTransport is not made directly. Call otxp.gaussian_transport.")

    @property
    def matrix(self) -> Result:
        """Of shape (..., d, d). It is symmetric unless ``cov_a`` is singular."""
        return cast(Result, enter(CheckMode.FULL, GaussianTransport._map, self)[0])

    @property
    def offset(self) -> Result:
        """Of shape (..., d). For a batch of clouds (..., n, d), add ``offset[..., None, :]``."""
        return cast(Result, enter(CheckMode.FULL, GaussianTransport._map, self)[1])

    def transport(self, x: ArrayLike) -> Result:
        """Where the points x (..., n, d) go. If d is 1, they may be a vector.

        That is ``(x - mean_a) @ matrix + mean_b``. Leading axes broadcast with the batch.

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
    """The 2-Wasserstein distance between two Gaussians, and the map that attains it.

    The squared distance is |mean_a - mean_b|^2 + tr(A + B - 2 (A^1/2 B A^1/2)^1/2), for the
    covariances A and B. It is computed as a sum of squares, so close Gaussians keep their digits.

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
    The distance has a derivative for all four, which is 0 where the distance is. At a singular
    covariance it holds for changes that keep the rank, as those of a sample's covariance do. The
    map's derivative for the covariances, and so the distance's second, need both at full rank.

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
