"""`gaussian_transport`."""

from typing import Any, cast

from .._arrays import Array, ArrayLike, Result, Sight, enter, library, public
from .._input.gaussians import admit_gaussians
from .._losses.gaussian import Gaussian, bures, tracked_map, warn_if_no_map
from .._storage.format import State, Stored


class GaussianTransport(Stored):
    """What `gaussian_transport` returns. The optimal map is ``x @ matrix + offset``.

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

    @property
    def matrix(self) -> Result:
        """Of shape (..., d, d). It is symmetric unless ``cov_a`` is singular."""
        return cast(Result, enter(Sight.FULL, GaussianTransport._map, self)[0])

    @property
    def offset(self) -> Result:
        """Of shape (..., d). For a batch of clouds (..., n, d), add ``offset[..., None, :]``."""
        return cast(Result, enter(Sight.FULL, GaussianTransport._map, self)[1])

    def _map(self) -> tuple[Array, Array]:
        lib, source, target = library(self._matrix), self._source, self._target
        if not lib.known(self.has_map):
            lib.report(warn_if_no_map, self.has_map)
        matrix = tracked_map(lib.snapshot(self._matrix), source.cov, target.cov)
        return matrix, target.mean - lib.vecmat(source.mean, matrix)

    def _state(self) -> State:
        state = {"distance": self.distance, "has_map": self.has_map, "matrix": self._matrix}
        arrays = *self._source, *self._target
        return state | dict(zip(("mean_a", "cov_a", "mean_b", "cov_b"), arrays, strict=True))

    @classmethod
    def _fields(cls, state: State, version: int) -> dict[str, Any]:
        sides = (Gaussian(state[f"mean_{side}"], state[f"cov_{side}"]) for side in "ab")
        return vars(cls(state["distance"], state["has_map"], state["matrix"], *sides))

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
    >>> ([1, 1] @ found.matrix + found.offset).round(6)
    array([8., 1.])
    """
    source, target, shift = admit_gaussians(mean_a, cov_a, mean_b, cov_b)
    distance, has_map, matrix = bures(source.cov, target.cov, shift)
    return GaussianTransport(cast(Result, distance), cast(Result, has_map), matrix, source, target)
