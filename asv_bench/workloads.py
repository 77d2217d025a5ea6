"""Seeded inputs. Nothing is downloaded: the real data ships with scikit-learn."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

WORKLOADS = ("digits", "colors", "gauss2d", "clusters10d")


def _shipped(name):
    # Importing scikit-learn would add 100 MB to every peak that is measured.
    return Path(find_spec("sklearn").origin).parent / "datasets" / name


@cache
def _photographs():
    return [Image.open(_shipped(f"images/{name}.jpg")) for name in ("china", "flower")]


def digits(n, rng):
    """Labels 0-4 against 5-9. There are only 901 and 896, whatever ``n`` asks for."""
    table = np.loadtxt(_shipped("data/digits.csv.gz"), delimiter=",")
    low = table[:, -1] < 5
    return table[low, :-1][:n], table[~low, :-1][:n]


def colors(n, rng):
    """Beyond the photographs' size, pixels are drawn again and spread over their grey level."""
    pixels = [np.reshape(photo, (-1, 3)) for photo in _photographs()]
    if n > len(pixels[0]):
        return [(rng.choice(p, n) + rng.uniform(-0.5, 0.5, (n, 3))) / 255 for p in pixels]
    return [rng.choice(p, n, replace=False) / 255 for p in pixels]


def gauss2d(n, rng):
    return rng.normal(size=(n, 2)), rng.normal(size=(n, 2)) * (1.5, 0.5) + (1, 0.5)


def clusters10d(n, rng):
    return [rng.choice(3 * rng.normal(size=(k, 10)), n) + rng.normal(size=(n, 10)) for k in (6, 5)]


def gauss30d(n, rng):
    return rng.normal(size=(n, 30)), rng.normal(size=(n, 30)) + 0.5


def gauss50d(n, rng):
    return rng.normal(size=(n, 50)), rng.normal(size=(n, 50)) * np.linspace(0.5, 1.5, 50) + 0.3


def gauss64d(n, rng):
    return rng.normal(size=(n, 64)), rng.normal(size=(n, 64)) + 0.5


def gauss3072d(n, rng):
    return rng.normal(size=(n, 3072)), rng.normal(size=(n, 3072)) + 0.5


def digits64d(n, rng):
    """Any number of 64-dimensional points: digits drawn again, with a grey level of noise."""
    return [rng.choice(p, n) + rng.normal(size=(n, 64)) for p in digits(None, rng)]


def _patches(n, rng, side):
    """Squares of colour pixels, cut from each photograph."""
    sides = []
    for photo in map(np.asarray, _photographs()):
        corners = rng.integers(np.subtract(photo.shape[:2], side), size=(n, 2))
        sides.append(
            np.stack([photo[i : i + side, j : j + side].ravel() for i, j in corners]) / 255
        )
    return sides


def patches48d(n, rng):
    return _patches(n, rng, 4)


def patches3072d(n, rng):
    return _patches(n, rng, 32)


def points(workload, n, seed=0):
    """Source and target points."""
    draws = digits, colors, gauss2d, clusters10d, gauss30d, gauss3072d, digits64d, patches3072d
    draws += gauss50d, gauss64d, patches48d
    draw = {f.__name__: f for f in draws}[workload]
    return draw(n, np.random.default_rng(seed))


def weights(*sizes, uneven=False):
    """One histogram for each size: uniform, or drawn from [0.5, 1.5] and normalised."""
    rng = np.random.default_rng(1)
    drawn = [rng.uniform(0.5, 1.5, n) if uneven else np.ones(n) for n in sizes]
    return [w / w.sum() for w in drawn]


def skewed_weights(*sizes):
    """One log-normal histogram for each size."""
    rng = np.random.default_rng(2)
    return [(w := rng.lognormal(size=n)) / w.sum() for n in sizes]


def images(side):
    """Four grey histograms: the two photographs, then each turned by a quarter."""
    grey = [np.asarray(photo.convert("L").resize((side, side))) + 1.0 for photo in _photographs()]
    return np.stack([p / p.sum() for p in (*grey, *map(np.rot90, grey))])


def blobs(side):
    """Four Gaussian histograms on the unit square, with different centres and widths."""
    centres = np.array([(0.3, 0.3), (0.3, 0.7), (0.7, 0.3), (0.65, 0.65)])[..., None]
    widths = np.array([(0.05, 0.08), (0.08, 0.05), (0.06, 0.06), (0.09, 0.07)])[..., None]
    profiles = np.exp(-(((np.linspace(0, 1, side) - centres) / widths) ** 2) / 2)
    return np.stack([np.outer(*pair / pair.sum(1, keepdims=True)) for pair in profiles])
