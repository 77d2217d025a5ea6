"""`pad` and `pairwise_wasserstein_distance`, which take lists of clouds."""

from collections.abc import Sequence
from typing import cast

from .._arrays import Array, ArrayLike, Result, public
from .._input.clouds import admit_order
from .._input.ragged import admit_collections, admit_ragged
from .._losses.pairwise import Options, pairwise
from .._sinkhorn.progress import require_tqdm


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
    return cast(tuple[Result, Result], tuple(admit_ragged(clouds, weights)))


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
    order = admit_order(p)
    if progress:
        require_tqdm()
    sides, rounding = admit_collections(clouds, others, a, b)
    return pairwise(tuple(sides), Options(order, rounding, bool(progress)))
