"""Coordinates in which two clouds have the same centre and the same spread along each axis.

Apart from terms in one point alone, the cost is -2 <x, y>. A shift of either cloud changes only
those terms, and so does any linear map of x together with its inverse transpose of y. In the right
such frame mass moves little, and thin clouds lie along the axes, so that boxes fit them.
"""

from typing import NamedTuple

import numpy as np

from ..._arrays import Host

# Points that are sampled for a cloud's shape. It decides only the speed.
SAMPLE = 2048
# A point this many times farther from the median than nine in ten is left out of that shape.
OUTLYING = 4.0
# No cloud counts as thinner than this share of its variance, or the map would cost digits.
THINNEST = 1e-3


class Framed(NamedTuple):
    """One of two clouds whose costs are |x - y|^2 in the frame, plus the extra of each point."""

    points: Host  # (d, n), in float64, with the widest axis first.
    extra: Host
    centre: Host  # Where its origin was.


def framed(x: Host, y: Host, a: Host, b: Host, eps: float) -> tuple[Framed, Framed]:
    """For points (n, d) and (m, d), of which only those with weight have a say."""
    (centre_x, root_x), (centre_y, root_y) = _shape(x, a, eps), _shape(y, b, eps)
    _, spread, axes = np.linalg.svd(root_x.T @ root_y)
    for_x = (axes @ root_y.T) / np.sqrt(spread)[:, None]
    apart = centre_x - centre_y

    def side(points: Host, centre: Host, matrix: Host, apart: Host) -> Framed:
        centred = np.subtract(points.T, centre[:, None], order="C")
        moved = matrix @ centred
        extra = squares(centred) - squares(moved) + (2 * apart @ centred + apart @ apart / 2)
        return Framed(moved, extra, centre)

    return side(x, centre_x, for_x, apart), side(y, centre_y, np.linalg.inv(for_x).T, -apart)


def squares(points: Host) -> Host:
    return np.einsum("dn,dn->n", points, points)  # type: ignore[no-any-return]


def _shape(points: Host, weights: Host, eps: float) -> tuple[Host, Host]:
    """A centre, and a square root of the covariance as the kernel blurs it."""
    present = np.flatnonzero(weights)
    # At random, since even steps could all fall in one column of an image.
    sample = points[np.random.default_rng(0).choice(present, SAMPLE)].astype(np.float64)
    distances = np.linalg.norm(sample - np.median(sample, axis=0), axis=1)
    sample = sample[distances <= OUTLYING * np.quantile(distances, 0.9)]
    covariance = np.atleast_2d(np.cov(sample.T))
    floor = eps + THINNEST * np.trace(covariance)
    return sample.mean(axis=0), np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))
