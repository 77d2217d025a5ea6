"""The tolerances that all judges share, and how a fault is reported."""

from typing import NamedTuple

import numpy as np

# A result may be off by this many times tol, relative to its natural scale. A miss of the
# marginals is passed along chains of rows and columns, so a correct solver needs well over 1.
MODEST = 30
# "A few ulps": how many roundings a number may have been through.
FEW = 16


class Fault(NamedTuple):
    symptom: str  # Cases are grouped by this.
    detail: str = ""


def compare(name, got, expected, allowed, norm=None):
    """Fault ``got`` if it is too far off in any entry, or in the ``norm`` of the differences."""
    if np.shape(got) != np.shape(expected):
        yield Fault(f"{name} has the wrong shape", f"{np.shape(got)}, not {np.shape(expected)}")
        return
    off = np.abs(got - expected)
    off, allowed = np.broadcast_arrays(norm(off) if norm else off, allowed)
    if not np.isfinite(got).all():
        yield Fault(f"{name} is not finite", _show(got))
    elif (off > allowed).any():
        worst = np.argmax(np.where(off > allowed, off / allowed, 0))
        detail = f"by {off.flat[worst]:.3g}, where {allowed.flat[worst]:.3g} is allowed"
        yield Fault(f"{name} is off", f"{detail}: {_show(got)}, not {_show(expected)}")


def _show(x):
    return np.array2string(np.asarray(x, float), precision=9, threshold=40, max_line_width=200)


def centred(potential, weights):
    """The size of a potential about its mean, since its constant is free or has a closed form."""
    return np.abs(potential - weights @ potential / weights.sum())
