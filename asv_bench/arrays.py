"""Run a function of NumPy inputs on an array library, with or without its gradient."""

import os
from functools import partial

import numpy as np

# Workers are other processes, so the environment tells them whether to use the GPU.
DEVICE = "OTXP_BENCH_DEVICE"


def on_gpu():
    return os.environ.get(DEVICE) == "gpu"


def bind(library, dtype, fn, *arrays, grad=False):
    """A call without arguments that returns the finished dict ``fn(*arrays)``.

    With ``grad`` the dict gains "gradient", that of its "value" in the first array.
    """
    binders = {"numpy": _on_numpy, "cupy": _on_cupy, "torch": _on_torch, "jax": _on_jax}
    return binders[library](fn, [np.asarray(x, dtype) for x in arrays], grad)


def bind_pairing(p, match):
    """Pair torch's points for a peer: ``match`` gets their squared distances in NumPy."""
    import torch

    def solve(x, y):
        return {"columns": match((torch.cdist(x, y) ** 2).numpy(force=True))}

    return bind("torch", "float32", solve, p.x, p.y)


def _on_numpy(fn, arrays, grad):
    return partial(fn, *arrays)


def _finished(call, wait):
    def finish():
        result = call()
        wait()
        return result

    wait()
    return finish


def _on_cupy(fn, arrays, grad):
    import cupy

    return _finished(partial(fn, *map(cupy.asarray, arrays)), cupy.cuda.Device().synchronize)


def _on_torch(fn, arrays, grad):
    import torch

    first, *rest = (torch.from_numpy(x).to("cuda" if on_gpu() else "cpu") for x in arrays)

    def differentiate():
        x = first.detach().requires_grad_()
        result = fn(x, *rest)
        return result | {"gradient": torch.autograd.grad(result["value"], x)[0]}

    call = differentiate if grad else partial(fn, first, *rest)
    return _finished(call, torch.cuda.synchronize) if on_gpu() else call


def _on_jax(fn, arrays, grad):
    import jax

    # Left on, x64 would promote the arrays that a float32 solver creates for itself.
    jax.config.update("jax_enable_x64", bool(arrays[0].dtype == np.float64))
    jax.config.update("jax_default_device", jax.devices("gpu" if on_gpu() else "cpu")[0])
    arrays = jax.block_until_ready([jax.numpy.array(x) for x in arrays])

    def split(*arrays):
        result = fn(*arrays)
        return result["value"], result

    def differentiate(*arrays):
        gradient, result = jax.grad(split, has_aux=True)(*arrays)
        return result | {"gradient": gradient}

    # Compiling ahead spares a slow solver a whole call of warm-up.
    compiled = jax.jit(differentiate if grad else fn).lower(*arrays).compile()
    return lambda: jax.block_until_ready(compiled(*arrays))


def _fetched(x):
    if hasattr(x, "detach"):
        return x.numpy(force=True)
    return x.get() if hasattr(x, "get") else x


def to_float64(result):
    """A solver's dict, with every value as a float64 NumPy array."""
    values = {name: x() if callable(x) else x for name, x in result.items()}
    return {name: np.asarray(_fetched(x)).astype(float, copy=False) for name, x in values.items()}
