"""Make a test fail where it would on a GPU, or on a machine that has two."""

import contextlib
import functools
import inspect
import sys
from unittest import mock

import array_api_compat as compat
import numpy as np

import otxp


def fetch(x):
    """An array of any library, on any device, in NumPy."""
    if compat.is_torch_array(x):
        return x.numpy(force=True)
    if compat.is_cupy_array(x):
        return x.get()
    if type(x).__module__.startswith("array_api_strict"):
        return np.from_dlpack(x.to_device(sys.modules["array_api_strict"].Device("CPU_DEVICE")))
    return np.asarray(x)


def refusing_numpy():
    """A context in which tensors on the CPU refuse to become NumPy arrays, as CUDA's do.

    They allow ``numpy(force=True)``. otxp may also view them, since it looks at the device first.
    """
    import torch

    to_numpy = torch.Tensor.numpy

    def refuse(*_, **__):
        raise TypeError("On a GPU this tensor could not become a NumPy array. Use `xp.numpy`.")

    def numpy(tensor, *, force=False):
        by_otxp = sys._getframe(1).f_globals["__name__"].startswith("otxp.")
        return to_numpy(tensor, force=force) if force or by_otxp else refuse()

    return mock.patch.multiple(torch.Tensor, __array__=refuse, numpy=numpy)


@contextlib.contextmanager
def on_last_gpu():
    """The test works on CuPy's last device, but the first is current whenever it calls otxp.

    CuPy launches kernels on the current device, so otxp must switch to that of its input.
    """
    import cupy

    def from_first_gpu(function):
        @functools.wraps(function)
        def call(*args, **options):
            with cupy.cuda.Device(0):
                return function(*args, **options)

        return call

    public = [getattr(otxp, name) for name in otxp.__all__]
    with contextlib.ExitStack() as stack:
        stack.enter_context(cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1))
        for owner in otxp, *filter(inspect.isclass, public):
            for name, member in list(vars(owner).items()):
                if name.startswith("_") and name != "__repr__":
                    continue
                if isinstance(member, property):
                    member = property(from_first_gpu(member.fget))
                elif inspect.isfunction(member):
                    member = from_first_gpu(member)
                else:
                    continue
                stack.enter_context(mock.patch.object(owner, name, member))
        yield
