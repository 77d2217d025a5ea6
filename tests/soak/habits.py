"""What callers do, whatever the function: they reuse their buffers, and hold half precision.

Each takes some of the case numbers and no random draw, which leaves all other cases as they are.
"""

import contextlib
import functools
import inspect
from unittest import mock

import array_api_compat
import numpy as np

import otxp
from otxp._backend import tree_map

REUSE_EVERY, HALF_EVERY = 7, 11
# The arrays that decide a call's dtype.
DATA = "cost", "x", "y", "cx", "cy", "clouds"


def choose(case):
    # JAX's arrays cannot be written to, and a new dtype would be a new program. A gradient has
    # the dtype of its input, and torch refuses one if an input has changed.
    if case.form is not None or case.gradient:
        return
    case.how["reuse"] = case.number % REUSE_EVERY == 3
    plain = case.dtype == "float32" and case.library != "strict" and not case.how.get("points")
    # A stale start is computed from multiples of the costs, which might overflow.
    if plain and case.number % HALF_EVERY in (2, 3) and case.how.get("init") != "stale":
        _round_to_half(
            case, "bfloat16" if case.library == "torch" and case.number % 2 else "float16"
        )


def _round_to_half(case, half):
    """Unless a value would overflow or vanish, which could leave the problem without an answer."""
    given = [(p, name) for p in case.problems for name in DATA if name in p]
    if not given or any(p[name].dtype != np.float32 for p, name in given):
        return
    rounded = [_rounded(p[name], half) for p, name in given]
    for (p, name), new in zip(given, rounded, strict=True):
        if (np.isinf(new) != np.isinf(p[name])).any() or ((new == 0) != (p[name] == 0)).any():
            return
    for (p, name), new in zip(given, rounded, strict=True):
        p[name] = new
    case.how["half"] = half


def _rounded(x, half):
    if half == "float16":
        return x.astype(half).astype(np.float32)
    return (x.view(np.uint32) & 0xFFFF0000).view(np.float32)


def in_half(case, arrays):
    """The arrays of the case's library, with the data in half precision if the case has that."""
    if not (half := case.how.get("half")):
        return arrays
    xp = array_api_compat.array_namespace(*(arrays[name] for name in DATA if name in arrays))
    return arrays | {k: xp.astype(x, getattr(xp, half)) for k, x in arrays.items() if k in DATA}


def reusing(case):
    """A context in which each public function gets buffers that are overwritten as it returns."""
    if not case.how.get("reuse"):
        return contextlib.nullcontext()
    public = {name: getattr(otxp, name) for name in otxp.__all__}
    functions = {name: _on_buffers(fn) for name, fn in public.items() if inspect.isfunction(fn)}
    return mock.patch.multiple(otxp, **functions)


def _on_buffers(function):
    @functools.wraps(function)
    def call(*args, **options):
        buffers = []

        def buffer(x):
            if isinstance(x, list):
                return [buffer(item) for item in x]
            if isinstance(x, np.generic) or not array_api_compat.is_array_api_obj(x):
                return x
            buffers.append(array_api_compat.array_namespace(x).asarray(x, copy=True))
            return buffers[-1]

        def lent(x):
            is_result = isinstance(x, otxp.Solution | otxp.Divergence)
            return x if is_result else tree_map(buffer, x)

        result = function(*map(lent, args), **{name: lent(x) for name, x in options.items()})
        for x in buffers:
            x[...] = array_api_compat.array_namespace(x).ones_like(x)
        return result

    return call
