"""The libraries and devices that the tests run on, behind one small interface."""

import contextlib
import importlib.metadata
import importlib.util
import os

import array_api_compat
import numpy as np
from devices import fetch, on_last_gpu, refusing_numpy


def _present():
    # "none" and "all" are values of OTXP_KERNELS: the portable path, and every kernel.
    names = ["numpy:none", "numpy:all"]
    if importlib.util.find_spec("array_api_strict"):
        names += ["strict", "strict:device1"]
    if importlib.util.find_spec("torch"):
        import torch

        names += ["torch:none", "torch:all"]
        if not torch.cuda.is_available():  # Triton reads this when it is first imported.
            os.environ["TRITON_INTERPRET"] = "1"
        names += ["torch:gpu:none", "torch:gpu:all"] * torch.cuda.is_available()
    if importlib.util.find_spec("jax"):
        # By default JAX takes most of a GPU's memory, which torch and CuPy need too.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # Most of the suite's time is XLA's, on polishing code that runs once on tiny arrays.
        # An unknown flag is fatal, so the others are given only to the version known to have them.
        flags = "--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0"
        if importlib.metadata.version("jaxlib").startswith("0.10."):
            flags += " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
            flags += " --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)
        import jax

        names += ["jax:cpu"] + ["jax:gpu"] * (jax.default_backend() == "gpu")
    if importlib.util.find_spec("cupy"):
        import cupy

        names += ["cupy:gpu"] * cupy.cuda.is_available()
    return names


BACKENDS = _present()


def assert_same_plan(actual, expected, tol):
    """Assert that each plan of a batch misplaces at most the share ``tol`` of its mass.

    A tolerance on single entries would prove less and less as they shrink with the plan's size.
    """
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    misplaced, mass = (x.sum(axis=(-2, -1)) for x in (np.abs(actual - expected), expected))
    assert np.all(misplaced <= tol * mass), f"{misplaced} of the mass {mass} is misplaced"


class Backend:
    """``xp(data)`` makes an array here; ``xp.numpy(array)`` checks its place and fetches it."""

    def __init__(self, name, dtype):
        self.library, _, self.place = name.partition(":")
        self.on_gpu = self.place.startswith("gpu")
        self.dtype = np.dtype(dtype)
        self.single = dtype == "float32"
        self.tol = 1e-4 if self.single else 1e-6

    @contextlib.contextmanager
    def activated(self, monkeypatch):
        if (kernels := self.place.rpartition(":")[2]) in ("none", "all"):
            monkeypatch.setenv("OTXP_KERNELS", kernels)
        settings = {"torch": refusing_numpy, "cupy": on_last_gpu, "jax": self._jax_settings}
        with settings.get(self.library, contextlib.nullcontext)():
            yield self

    @contextlib.contextmanager
    def _jax_settings(self):
        import jax

        # Callbacks run on other threads, which would not see a scoped setting.
        before = jax.config.jax_enable_x64
        jax.config.update("jax_enable_x64", not self.single)
        try:
            with jax.default_device(jax.devices(self.place)[0]):
                yield
        finally:
            jax.config.update("jax_enable_x64", before)

    def __call__(self, data, dtype=None):
        x = np.array(data, dtype or self.dtype, order="C")
        if self.library == "numpy":
            x.flags.writeable = False
            return x
        if self.library == "strict":
            import array_api_strict as strict

            return strict.asarray(x, device=strict.Device(self.place or "CPU_DEVICE"))
        if self.library == "torch":
            import torch

            return torch.from_numpy(x).to("cuda" if self.on_gpu else "cpu")
        return importlib.import_module({"jax": "jax.numpy"}.get(self.library, "cupy")).asarray(x)

    def numpy(self, x):
        here = self(0.0)
        assert array_api_compat.array_namespace(x) is array_api_compat.array_namespace(here)
        assert array_api_compat.device(x) == array_api_compat.device(here)
        x = fetch(x)
        assert x.dtype.kind != "f" or x.dtype == self.dtype
        return x

    def close(self, actual, expected, tol=None):
        """Assert equal shapes, and values within ``tol``: by default 3 x the solver's."""
        actual, tol = self.numpy(actual), 3 * self.tol if tol is None else tol
        assert actual.shape == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tol, equal_nan=False)

    def same_plan(self, actual, expected, tol=None):
        """`assert_same_plan`, by default within 3 x the solver's tolerance."""
        assert_same_plan(self.numpy(actual), expected, 3 * self.tol if tol is None else tol)

    def grad(self, fn, *args):
        """The gradients of the scalar ``fn(*args)`` for each argument, as arrays here."""
        args = [self(x) for x in args]
        if self.library == "jax":
            import jax

            return jax.grad(fn, tuple(range(len(args))))(*args)
        import torch

        return torch.autograd.grad(fn(*(x.requires_grad_() for x in args)), args)

    def value_and_grad(self, fn, x):
        """``fn(x)`` and the gradient of its sum; in JAX, from one compiled program."""
        if self.library == "torch":
            return fn(self(x)), self.grad(lambda x: fn(x).sum(), x)[0]
        import jax

        gradient, value = jax.jit(jax.grad(lambda x: ((y := fn(x)).sum(), y), has_aux=True))(
            self(x)
        )
        return value, gradient
