"""The clouds of a free barycenter, where its points start, and when they have come to rest."""

from typing import NamedTuple

import numpy as np

from .._arrays import Array, Host, library
from .._core.entries import drawn
from .._errors import share_of, warn_unconverged
from .._sinkhorn.options import Options

# Where in its share of the mass each starting point is taken. No simple fraction is near it, so
# that rounding does not choose between two points of equal weight.
PLACE_IN_SHARE = 0.381966


class Stack(NamedTuple):
    """Checked clouds with equal batch axes. While tracing, a bad problem has NaN for ``a``."""

    y: Array  # (..., k, n, d)
    a: Array  # (..., k, n), each of mass 1.
    weights: Array  # (..., k), of mass 1.

    def mean(self, x: Array) -> Array:
        """The weighted mean over the clouds of ``x`` (..., k, l, d)."""
        return library(x).xp.sum(self.weights[..., None, None] * x, axis=-3)

    def centred(self) -> tuple["Stack", Array]:
        """Each cloud about its own mean, and the barycenter's mean (..., 1, d).

        A shift changes no plan of a squared distance, but would cost digits and iterations.
        """
        lib, present = library(self.y), self.a[..., None] > 0
        means = lib.constant(lib.matmul(self.a[..., None, :], self.y))
        return self._replace(y=lib.xp.where(present, self.y - means, 0.0)), self.mean(means)

    @property
    def radius(self) -> Array:
        """The root mean square of centred points, (..., 1), or 1 in place of 0."""
        lib = library(self.y)
        xp, y = lib.xp, lib.xp.where(self.weights[..., None, None] > 0, self.y, 0.0)
        unit = xp.max(xp.abs(y), axis=(-3, -2, -1))[..., None]
        y = y / unit[..., None, None]  # Its squares then neither overflow nor all underflow.
        squares = lib.dot(self.weights, lib.dot(self.a, lib.dot(y, y)[..., 0])[..., 0])
        return xp.where(unit == 0, 1.0, unit * xp.sqrt(squares))

    def sample(self, size: int) -> Array:
        """The points at even quantiles of the cloud that has the most weight."""
        lib = library(self.y)
        xp, heaviest = lib.xp, lib.xp.argmax(self.weights, axis=-1, keepdims=True)[..., None]
        a = xp.take_along_axis(self.a, heaviest, axis=-2)[..., 0, :]
        y = xp.take_along_axis(self.y, heaviest[..., None], axis=-3)[..., 0, :, :]
        levels = (lib.arange(size, a, a.dtype) + PLACE_IN_SHARE) / size
        index = drawn(a, xp.broadcast_to(levels, (*a.shape[:-1], size)))
        return xp.take_along_axis(y, xp.where(index < 0, 0, index)[..., None], axis=-2)


def length(move: Array) -> Array:
    """The root mean square of the points' moves (..., size, d), as (..., 1)."""
    lib = library(move)
    return lib.xp.sqrt(lib.total(lib.dot(move, move)[..., 0]) / move.shape[-2])


def warn_if_restless(options: Options, move: Host, misplaced: Host) -> None:
    """``move`` is the last step over the radius, and ``misplaced`` the error of its plans."""
    failed = ~((move <= options.tol) & (misplaced <= options.tol))
    if not failed.any():
        return
    if np.isnan(move + misplaced).any():
        found = "gave NaN. Look for NaN, overflow or bad weights"
    elif np.max(misplaced) > options.tol:
        found = (
            f"found plans only to the error {np.max(misplaced):.2g}. Raise eps or tol, or pass "
            "eps=0"
        )
    else:
        found = (
            f"stopped while its points still moved by {np.max(move):.2g} of the clouds' radius. "
            f"Raise tol, or max_iter (now {options.max_iter})"
        )
    warn_unconverged(f"With tol={options.tol:g}, the free barycenter{share_of(failed)} {found}.")
