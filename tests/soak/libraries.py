"""Run a case on its array library, and bring the outputs back to NumPy."""

import contextlib
import functools
import inspect
import os
from unittest import mock

import array_api_compat
import devices
import lattices
import numpy as np

import otxp
from otxp._backend import tree_map
from otxp._costs import coarse, sample
from otxp._sinkhorn import sampled, solve

from . import calls
from .ingredients import DATA

NUMBERS = "eps", "rho", "rho2", "mass", "k", "q"
# If this is set, torch's and JAX's cases run on the GPU, and NumPy's on CuPy. Workers inherit it.
ON_GPU = "OTXP_SOAK_GPU"
_programs = {}


class BrokenRuleError(Exception):
    """An output is of the wrong library or dtype, or an input was changed."""


def call(case, arrays):
    with reusing(case):
        return calls.call(case, in_half(case, arrays))


def probe(shape):
    """Fixed weights without a pattern, which make one number of an output to be differentiated."""
    return np.sin(1.0 + np.arange(np.prod(shape, dtype=int)) ** 2).reshape(shape)


def run(case):
    """The outputs by name, with ``gradient`` among them if the case asks for one."""
    arrays = case.arrays()
    # JAX gets arrays throughout, since a new Python number may mean a new program.
    plain = {
        name: float(x)
        for name, x in arrays.items()
        if name in NUMBERS and name in case.shared and case.form is None and not x.ndim
    }
    if case.how.get("points") == "host":
        plain |= {name: arrays[name] for name in "xy"}
    arrays = {name: x for name, x in arrays.items() if name not in plain}
    runners = {"numpy": _cupy if _on_gpu() else _numpy, "strict": _strict, "torch": _torch}
    runner = runners.get(case.library, _jax)
    forms = lattices.preferred() if case.on_lattice else contextlib.nullcontext()
    with _kernels(case.kernels), forms, _as_if_large(case):
        outputs = runner(case, arrays, plain)
    for name, x in outputs.items():
        if x.dtype.kind == "f" and x.dtype != case.dtype:
            raise BrokenRuleError(f"{name} is {x.dtype}")
    return outputs


def _on_gpu():
    return bool(os.environ.get(ON_GPU))


@contextlib.contextmanager
def _kernels(value):
    before = os.environ.pop("OTXP_KERNELS", None)
    os.environ.update({"OTXP_KERNELS": value} if value else {})
    try:
        yield
    finally:
        os.environ.pop("OTXP_KERNELS", None)
        os.environ.update({"OTXP_KERNELS": before} if before else {})


@contextlib.contextmanager
def _as_if_large(case):
    """Lower the sizes from which the solver samples or factors."""
    with contextlib.ExitStack() as stack:
        if case.sampled:  # A row keeps so few entries that most are left out.
            sizes = {"FEWEST_TO_SAMPLE": 10, "SIZE": 6, "CPU_TILES": np.inf}
            stack.enter_context(mock.patch.multiple(sample, **sizes))
            stack.enter_context(mock.patch.object(sampled, "SIZE", sizes["SIZE"]))
            stack.enter_context(mock.patch.object(coarse, "THINNING", 2))
        if case.factored:
            sizes = {"NEWTON_WORK": 0, "FEW_COLUMNS": 0, "FEWEST_STEPS": 1}
            stack.enter_context(mock.patch.multiple(solve, **sizes))
        yield


def _fetched(outputs, kind, fetch):
    for name, x in outputs.items():
        if not isinstance(x, kind):
            raise BrokenRuleError(f"{name} is a {type(x).__name__}")
    return {name: fetch(x) for name, x in outputs.items()}


def _require_unchanged(originals, copies):
    for name, x in originals.items():
        if x.tobytes() != copies[name].tobytes():
            raise BrokenRuleError(f"{name} was changed")


def _numpy(case, arrays, plain):
    copies = {name: x.copy() for name, x in arrays.items()}
    outputs = _fetched(call(case, copies | plain), np.ndarray | np.generic, np.asarray)
    _require_unchanged(arrays, copies)
    return outputs


def _cupy(case, arrays, plain):
    import cupy

    with devices.on_last_gpu():
        copies = {name: cupy.array(x) for name, x in arrays.items()}
        outputs = call(case, copies | plain)
        if any(x.device != cupy.cuda.Device() for x in outputs.values()):
            raise BrokenRuleError("an output is on another device")
        outputs = _fetched(outputs, cupy.ndarray, cupy.asnumpy)
    _require_unchanged(arrays, {name: x.get() for name, x in copies.items()})
    return outputs


def _strict(case, arrays, plain):
    import array_api_strict as xp

    outputs = call(case, {name: xp.asarray(x) for name, x in arrays.items()} | plain)
    return _fetched(outputs, type(xp.asarray(0)), np.from_dlpack)


def _torch(case, arrays, plain):
    import torch

    device = "cuda" if _on_gpu() else "cpu"
    tensors = {name: torch.from_numpy(x.copy()).to(device) for name, x in arrays.items()}
    if case.gradient:
        tensors[case.gradient[1]].requires_grad_()
    outputs = call(case, tensors | plain)
    if case.gradient:
        y = outputs[case.gradient[0]]
        cotangent = torch.from_numpy(cotangent_of(case, tuple(y.shape), arrays)).to(device)
        x = tensors[case.gradient[1]]
        if y.requires_grad:  # A marginal that is held does not depend on the cost.
            y.backward(cotangent)
        outputs["gradient"] = torch.zeros_like(x) if x.grad is None else x.grad
    _require_unchanged(arrays, {name: x.numpy(force=True) for name, x in tensors.items()})
    return _fetched(outputs, torch.Tensor, lambda x: x.numpy(force=True))


def cotangent_of(case, shape, arrays):
    """The weights of the output's entries. Those at padding, which may hold junk, get none."""
    weights = probe(shape).astype(case.dtype)
    side = {"f": "a", "project": "a", "g": "b"}.get(case.gradient[0])
    if side not in arrays:
        return weights
    present = arrays[side] > 0
    return present.reshape(present.shape + (1,) * (len(shape) - present.ndim)) * weights


def _jax(case, arrays, plain):
    import backends  # noqa: F401  # It turns off the optimiser of XLA, which only costs time here.
    import jax

    def forward(arrays):
        return call(case, arrays | plain)

    def backward(arrays):
        output, name = case.gradient

        def total(x):
            outputs = forward(arrays | {name: x})
            return outputs[output], outputs

        y, pull, outputs = jax.vjp(total, arrays[name], has_aux=True)
        return outputs | {"gradient": pull(cotangent_of(case, y.shape, arrays))[0]}

    # Callbacks run on other threads, which would not see a scoped setting.
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    try:
        device = jax.devices("gpu" if _on_gpu() else "cpu")[0]
        arrays = {name: jax.device_put(jax.numpy.asarray(x), device) for name, x in arrays.items()}
        key, program = (case.library, case.form), backward if case.gradient else forward
        if key not in _programs:
            forget_programs()
            _programs[key] = jax.jit(program) if case.library == "jit" else None
        outputs = (_programs[key] or program)(arrays)
        outputs = _fetched(outputs, jax.Array, np.asarray)
        jax.effects_barrier()
        return outputs
    finally:
        jax.config.update("jax_enable_x64", before)


def forget_programs():
    """Cases come grouped by form, and the programs of all forms would take gigabytes."""
    if _programs:
        import jax

        _programs.clear()
        jax.clear_caches()


# The habits that `ingredients.choose_habits` gives a case: half precision, and reused buffers.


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
