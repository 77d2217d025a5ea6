"""The clouds of a free barycenter, their shares in it, and its first points."""

import numpy as np

from .._arrays import Array, library, ulp
from .._errors import Sound, require_memory, spoilt
from .._exact.host import rounding_of
from .._free.problem import Stack
from .._free.run import Free
from .casts import as_rows
from .checks import broadcast_batches, count, positive, spread
from .labels import compare_labels
from .points import admit_points, usable
from .ragged import admit_stack
from .weights import are_weights, as_weights, require_weights

# Arrays of the size of all clouds and of the barycenter beside each, that a step keeps at once.
COPIES = 8


def admit_free(
    clouds: object, a: object, weights: object, init: object, size: object, eps: object
) -> Free:
    if eps is None:
        raise TypeError("eps is None, but must be 0 for exact plans, or positive.")
    exact = isinstance(eps, int | float | np.number) and eps == 0
    (y, masses), given = admit_stack(
        clouds, a, weights=weights, init=init, eps=None if exact else eps
    )
    if 0 in y.shape[-3:]:
        raise ValueError(f"clouds has shape {tuple(y.shape)}, so it holds no points.")
    lib, arrays, (k, n, d) = library(y), given.arrays, y.shape[-3:]
    shares = as_weights("weights", arrays.get("weights"), k, "there are {} clouds", y)
    if isinstance(clouds, list | tuple):
        for i in range(k):
            if 0 in arrays[f"clouds[{i}]"].shape and (
                weights is None or lib.known(shares[..., i] > 0)
            ):
                raise ValueError(f"clouds[{i}] has no points. Leave it out.")
        compare_labels((("init's columns", init, 1), ("clouds[0]'s", clouds[0], 1)))
    start, blur = _as_start(arrays.get("init"), size, d), arrays.get("eps")
    number = start.shape[-2] if start is not None else n if size is None else count("size", size)
    batch = broadcast_batches(
        clouds=y.shape[:-3],
        a=masses.shape[:-2],
        weights=shares.shape[:-1],
        init=() if start is None else start.shape[:-2],
        eps=() if blur is None else blur.shape,
    )
    shape = (*batch, k, n + number, d)
    require_memory(f"A barycenter of {number} points", shape, y, COPIES, "Lower size.")
    stack, sound = _checked(spread(y, batch, 3), spread(masses, batch, 2), spread(shares, batch, 1))
    if start is not None:
        each = lib.full((1,), 1.0, y)
        start, fine = usable(
            "init", spread(start, batch, 2), each, directions=False, remedy="leave init out"
        )
        sound = sound & fine
    if blur is not None:
        advice = " For exact plans, pass the plain number 0."
        blur = positive("eps", spread(blur, batch, 0)[..., None], eps, advice=advice)
    stack = stack._replace(
        a=spoilt(stack.a, sound if isinstance(sound, bool) else sound[..., None])
    )
    ulps = [coarse for name, coarse in given.ulps.items() if name.partition("[")[0] == "a"]
    return Free(stack, start, number, blur, rounding_of([ulp(y), *ulps]))


def _as_start(init: Array | None, size: object, d: int) -> Array | None:
    if init is None:
        return None
    x = as_rows(init)
    if x.ndim < 2 or x.shape[-2] == 0 or x.shape[-1] != d:
        raise ValueError(
            f"init has shape {tuple(init.shape)}, but must be (..., size, {d}): at least one "
            "point, of the clouds' dimension."
        )
    if size is not None and count("size", size) != x.shape[-2]:
        raise ValueError(f"size is {size}, but init has {x.shape[-2]} points. Leave size out.")
    return x


def _checked(y: Array, a: Array, weights: Array) -> tuple[Stack, Sound]:
    """A cloud without weight may be padding. If it is a real one, its derivative needs it."""
    lib, sound = library(y), require_weights("weights", weights)
    xp, idle = lib.xp, weights[..., None] == 0
    finite = xp.all(xp.all(xp.isfinite(y), axis=-1) | (a == 0), axis=-1, keepdims=True)
    junk = idle & ~(are_weights(lib.constant(a)) & finite)
    a, weights = xp.where(junk, 1.0, a), xp.where(junk[..., 0], 0.0, weights)
    fine = require_weights("a", a)
    y, placed = admit_points("clouds", y, xp.where(idle, 0.0, a))
    if not isinstance(each := fine & placed, bool):
        sound = sound & xp.all(each, axis=-2)
    return Stack(y, a / lib.total(a), weights / lib.total(weights)), sound
