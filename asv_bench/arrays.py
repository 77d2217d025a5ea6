"""Run a function of NumPy inputs on NumPy, torch or JAX, with or without its gradient."""

from functools import partial

import numpy as np


def bind(library, dtype, fn, *arrays, grad=False):
    """A call without arguments that returns the finished dict ``fn(*arrays)``.

    With ``grad`` the dict gains "gradient", that of its "value" in the first array.
    """
    arrays = [np.asarray(x, dtype) for x in arrays]
    return {"numpy": _on_numpy, "torch": _on_torch, "jax": _on_jax}[library](fn, arrays, grad)


def _on_numpy(fn, arrays, grad):
    return partial(fn, *arrays)


def _on_torch(fn, arrays, grad):
    import torch

    first, *rest = map(torch.from_numpy, arrays)

    def differentiate():
        x = first.detach().requires_grad_()
        result = fn(x, *rest)
        return result | {"gradient": torch.autograd.grad(result["value"], x)[0]}

    return differentiate if grad else partial(fn, first, *rest)


def _on_jax(fn, arrays, grad):
    import jax

    # Left on, x64 would promote the arrays that a float32 solver creates for itself.
    jax.config.update("jax_enable_x64", bool(arrays[0].dtype == np.float64))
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


def to_float64(result):
    """A solver's dict, with every value as a float64 NumPy array."""
    values = {name: x() if callable(x) else x for name, x in result.items()}
    return {
        name: np.asarray(x.detach() if hasattr(x, "detach") else x).astype(float, copy=False)
        for name, x in values.items()
    }
