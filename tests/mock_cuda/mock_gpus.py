"""Two mock GPUs in host memory, on which CuPy's real wheel runs. It needs x86-64 Linux and g++.

    PYTHONPATH=tests/mock_cuda .venv-cupy/bin/python program.py

CuPy's Python and Cython run unchanged, and so does the source of its kernels. Three things below
them are replaced: CUDA's runtime by libc, its compiler and driver by g++, and its libraries by
NumPy. docs/developers/testing.md says what that proves.
"""

import collections
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import types
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_void_p, py_object
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np

# The numbers of "launches", of copies "to device" and "to host", and of "synchronizations" so far.
# A copy within a device counts as a launch, and so does a call of cuBLAS, cuSOLVER or Thrust.
COUNTS = collections.Counter()


def install():
    """Import CuPy on the mock. Its modules bind CUDA's functions as they are loaded."""
    os.environ["CUPY_ACCELERATORS"] = ""  # Without CUB, reductions and scans use CuPy's kernels.
    import cupy_backends.cuda.libs
    from cupy_backends.cuda.api import driver, runtime

    _replace(runtime, RUNTIME)
    _replace(driver, DRIVER)
    cupy_backends.cuda.libs.cublas = sys.modules["cupy_backends.cuda.libs.cublas"] = CUBLAS

    import cuda.pathfinder
    import cupy

    cuda.pathfinder.find_nvidia_header_directory = lambda *_: str(CUPY_HEADERS)
    cupy.cuda.compiler._compile_module_with_cache = _compile_module
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = _sort, _argsort
    for name in "solve", "eigh", "eigvalsh", "svd":
        setattr(cupy.linalg, name, functools.partial(_linalg, name))


# Replacing a function of a Cython module.

C_TYPES = {
    "PyObject *": py_object,
    "int": c_int,
    "unsigned int": c_uint,
    "intptr_t": c_ssize_t,
    "size_t": c_size_t,
}
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _replace(module, functions):
    """Other Cython modules call a function through a pointer, which its module exports.

    The pointer is in a capsule whose name is the C signature, such as
    ``intptr_t (size_t, int __pyx_skip_dispatch)``. Cython's own arguments are ignored.
    """
    for name, function in functions.items():
        signature = _capsule_name(module.__pyx_capi__[name])
        parts = (part.strip() for part in re.split("[(,)]", signature.decode()))
        names = [part for part in parts if part not in ("", "void") and "__pyx" not in part]
        callback = ctypes.PYFUNCTYPE(*(C_TYPES[x] for x in names))(function)
        # CuPy still frees memory while Python shuts down, so these two must never be collected.
        ctypes.pythonapi.Py_IncRef(py_object((callback, signature)))
        module.__pyx_capi__[name] = _new_capsule(ctypes.cast(callback, c_void_p), signature, None)
        setattr(module, name, function)


def _returning(value):
    return lambda *_: value


# CUDA's runtime: devices, memory and streams. All work is done by the time its call returns.

ALIGNMENT = 512
# This many bytes of a new allocation are filled with NaN, so that reading them unwritten shows.
POISONED = 2**20
COPIES = {1: "to device", 2: "to host"}  # By cudaMemcpyKind.
ATTRIBUTES = {75: 9, 76: 0}  # By cudaDeviceAttr: the compute capability is 9.0.

_libc = ctypes.CDLL(None)
_aligned_alloc = ctypes.CFUNCTYPE(c_ssize_t, c_size_t, c_size_t)(("aligned_alloc", _libc))
_free = ctypes.CFUNCTYPE(None, c_ssize_t)(("free", _libc))
_thread = threading.local()


def _allocate(size, *_):
    pointer = _aligned_alloc(ALIGNMENT, (size // ALIGNMENT + 1) * ALIGNMENT)
    ctypes.memset(pointer, 0xFF, min(size, POISONED))
    return pointer


def _copy(target, source, size, kind, *_):
    COUNTS[COPIES.get(kind, "launches")] += 1
    ctypes.memmove(target, source, size)


def _copy_between_devices(target, target_device, source, source_device, size, *_):
    _copy(target, source, size, None)


def _fill(pointer, byte, size, *_):
    COUNTS["launches"] += 1
    ctypes.memset(pointer, byte, size)


def _synchronize(*_):
    COUNTS["synchronizations"] += 1


RUNTIME = {
    "getDeviceCount": _returning(2),
    "getDevice": functools.partial(getattr, _thread, "device", 0),
    "setDevice": functools.partial(setattr, _thread, "device"),
    # Without peer access, CuPy refuses to launch a kernel on an array of another device.
    "deviceCanAccessPeer": _returning(0),
    "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 0),
    "getDeviceProperties": _returning({"name": b"mock", "warpSize": 32}),
    "memGetInfo": _returning((8 * 2**30, 16 * 2**30)),
    **dict.fromkeys(["runtimeGetVersion", "driverGetVersion"], _returning(13000)),
    **dict.fromkeys(["malloc", "hostAlloc"], _allocate),
    **dict.fromkeys(["free", "freeHost"], _free),
    **dict.fromkeys(["memcpy", "memcpyAsync"], _copy),
    **dict.fromkeys(["memcpyPeer", "memcpyPeerAsync"], _copy_between_devices),
    **dict.fromkeys(["memset", "memsetAsync"], _fill),
    **dict.fromkeys(["deviceSynchronize", "streamSynchronize", "eventSynchronize"], _synchronize),
    **dict.fromkeys(["eventCreate", "eventCreateWithFlags"], _returning(1)),
    # The handles 0, 1 and 2 stand for CUDA's default streams.
    **dict.fromkeys(["streamCreate", "streamCreateWithFlags"], _returning(3)),
    "streamCreateWithPriority": _returning(3),
    **dict.fromkeys(["eventQuery", "streamQuery", "streamIsCapturing"], _returning(0)),
    "pointerGetMemoryType": _returning(0),
    **dict.fromkeys(["eventRecord", "eventDestroy", "streamDestroy"], _returning(None)),
    "_ensure_context": _returning(None),
}


# CUDA's compiler and driver. Each kernel becomes a shared library.

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("MOCK_CUDA_CACHE", HERE.parents[1] / "build/mock-cuda")).resolve()
CUPY_HEADERS = Path(find_spec("cupy").origin).parent / "_core/include"
COMPILER = [
    *("g++", "-std=c++17", "-O1", "-mpopcnt", "-mf16c", "-fPIC", "-pipe", "-w", "-fpermissive"),
    # As on a GPU, pointers of any type may alias, and integers wrap.
    *("-fno-strict-aliasing", "-fwrapv"),
    # Kernels of the same name, and their shared memory, must stay apart once they are loaded.
    "-fno-gnu-unique",
    f"-I{CUPY_HEADERS}",
]
LINKER = ["-shared", "-nostdlib", "-Wl,-Bsymbolic"]
ENTRY_POINT = """
extern "C" void launch_{name}(unsigned blocks, unsigned threads, void** arguments) {{
  auto kernel = [] {{ mock::call({name}); }};
  mock::launch<mock::{schedule}, {flushes:d}>(kernel, blocks, threads, arguments);
}}"""
_modules, _kernels = [None], [None]  # A handle is an index, and 0 is none.
_launching = threading.Lock()


def _built(source, suffix, *flags):
    """The file that g++ makes of ``source``. Processes that run side by side share the cache."""
    key = hashlib.sha1(" ".join([*COMPILER, *flags, source]).encode()).hexdigest()
    path = CACHE / f"{key}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            Path(folder, "source").write_text(source)
            command = [*COMPILER, *flags, "source", "-o", "built"]
            done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"g++ failed:\n{done.stderr[:2000]}\n{source[-2000:]}")
            Path(folder, "built").replace(path)
    return path


@functools.cache
def _header():
    """The name under which g++ finds cuda.h precompiled, which saves most of a kernel's time."""
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # The kernels are linked to no library.
    return str(_built((HERE / "cuda.h").read_text(), ".h.gch", "-xc++-header").with_suffix(""))


def _schedule(source):
    if "_sdata_raw" in source:  # The shared memory of CuPy's reductions.
        return "LAST_FIRST"
    if "__sync" in source or "__shfl" in source:
        return "FIBERS"
    return "ONE_THREAD" if "CUPY_FOR" in source else "LAST_FIRST"


def _compile_module(source, *_, **__):
    import cupy

    in_header = "atomics|bfloat16|carray|complex|float16|math_constants"
    source = re.sub(rf'#include [<"]cupy/({in_header})\.\w+[>"]', "", source)
    source = re.sub(r"extern __shared__ ([\w ]+)\[\]", r"static \1[8192]", source)
    # CuPy has subnormal float32 flushed to zero. A CPU would flush float64 with it, so kernels that
    # mix the two keep their subnormals.
    flushes = set(re.findall(r"(?:typedef |CArray<)(float|double)\b", source)) == {"float"}
    schedule = _schedule(source)
    for name in re.findall(r"__global__\s+void\s+(\w+)", source):
        source += ENTRY_POINT.format(name=name, schedule=schedule, flushes=flushes)
    path = _built(source, ".so", "-include", _header(), *LINKER, "-xc++")
    ctypes.CDLL(path)  # If it cannot be loaded, raise here. ctypes lets no error out of a callback.
    module = cupy.cuda.function.Module()
    module.load(bytes(path))
    return module


def _load_module(path):
    _modules.append(ctypes.CDLL(path.decode()))
    return len(_modules) - 1


def _find_kernel(module, name):
    prototype = ctypes.CFUNCTYPE(None, c_uint, c_uint, c_ssize_t)
    _kernels.append(prototype((f"launch_{name}", _modules[module])))
    return len(_kernels) - 1


def _launch(kernel, *configuration):
    grid, block, (_, _, arguments, _) = configuration[:3], configuration[3:6], configuration[6:]
    assert grid[1:] == block[1:] == (1, 1), "The mock launches kernels in one dimension only."
    COUNTS["launches"] += 1
    with _launching:
        _kernels[kernel](grid[0], block[0], arguments)


DRIVER = {
    "moduleLoadData": _load_module,
    "moduleUnload": _returning(None),
    "moduleGetFunction": _find_kernel,
    "launchKernel": _launch,
    "ctxGetCurrent": _returning(1),
    "funcGetAttribute": _returning(1024),  # CuPy asks for the most threads in a block.
}


# CUDA's libraries: cuBLAS, Thrust and cuSOLVER.

FLOATS = {0: np.float32, 1: np.float64}  # By cudaDataType.


def _view(pointer, dtype, shape, strides=None):
    """A device's memory as a NumPy array. The strides count entries."""
    dtype = np.dtype(dtype)
    interface = {
        "data": (int(pointer) or ALIGNMENT, False),  # NumPy refuses an empty array's null pointer.
        "typestr": dtype.str,
        "shape": tuple(shape),
        "strides": strides and tuple(stride * dtype.itemsize for stride in strides),
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _matrices(shape, transposed, pointer, kind, leading, stride=0):
    """A stack of matrices as cuBLAS describes it. Unless transposed, they lie column by column."""
    strides = (stride, leading, 1) if transposed else (stride, 1, leading)
    return _view(pointer, FLOATS[kind], shape, strides)


def _rounded_to_tf32(x):
    dropped = 13  # Of float32's 23 bits, TF32 keeps 10.
    return ((x.view(np.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(np.float32)


def _multiply(layout, a, b, out, count=1, compute_type=None):
    """CuPy always asks for 1 * a @ b + 0 * out, so the callers drop those two factors."""
    COUNTS["launches"] += 1
    _, transpose_a, transpose_b, m, n, k = layout
    a, b = _matrices((count, m, k), transpose_a, *a), _matrices((count, k, n), transpose_b, *b)
    if compute_type == CUBLAS.CUBLAS_COMPUTE_32F_FAST_TF32:
        a, b = _rounded_to_tf32(a), _rounded_to_tf32(b)
    with np.errstate(all="ignore"):
        _matrices((count, m, n), False, *out)[...] = a @ b


def _gemm(*args):
    """Each matrix comes as its pointer, its type and its leading dimension."""
    _multiply(args[:6], a=args[7:10], b=args[10:13], out=args[14:17], compute_type=args[17])


def _gemm_strided(*args):
    """Each stack comes as in `_gemm`, and with the stride from one matrix to the next."""
    stacks = {"a": args[7:11], "b": args[11:15], "out": args[16:20]}
    _multiply(args[:6], **stacks, count=args[20], compute_type=args[21])


def _gemm_by_pointers(kind, *args):
    """Each stack comes as an array of pointers and a leading dimension."""
    stacks, count = (args[7:9], args[9:11], args[12:14]), args[14]
    matrices = ([(x, kind, leading) for x in _view(at, "u8", [count])] for at, leading in stacks)
    for a, b, out in zip(*matrices, strict=True):
        _multiply(args[:6], a, b, out)
    COUNTS["launches"] -= count - 1


CUBLAS = types.SimpleNamespace(
    create=_returning(1),
    destroy=_returning(None),
    gemmEx=_gemm,
    gemmStridedBatchedEx=_gemm_strided,
    sgemmBatched=functools.partial(_gemm_by_pointers, 0),
    dgemmBatched=functools.partial(_gemm_by_pointers, 1),
    CUBLAS_OP_N=0,
    CUBLAS_OP_T=1,
    CUBLAS_GEMM_DEFAULT=-1,
    CUBLAS_GEMM_DEFAULT_TENSOR_OP=99,
    CUBLAS_COMPUTE_32F=68,
    CUBLAS_COMPUTE_32F_PEDANTIC=69,
    CUBLAS_COMPUTE_64F=70,
    CUBLAS_COMPUTE_64F_PEDANTIC=71,
    CUBLAS_COMPUTE_32F_FAST_TF32=77,
)


def _sort(dtype, data, scratch, shape):
    COUNTS["launches"] += 1
    _view(data, dtype, shape).sort()


def _argsort(dtype, order, data, scratch, shape):
    COUNTS["launches"] += 1
    _view(order, np.int64, shape)[...] = _view(data, dtype, shape).argsort(stable=True)


def _view_of(x):
    return _view(x.data.ptr, x.dtype, x.shape, [stride // x.itemsize for stride in x.strides])


def _linalg(name, *arrays, **options):
    """NumPy's function of this name, with the conditions that CuPy's sets."""
    import cupy

    COUNTS["launches"] += 1
    assert all(isinstance(x, cupy.ndarray) and x.device == cupy.cuda.Device() for x in arrays)
    if name == "solve" and arrays[1].ndim > 1 and arrays[0].shape[:-1] != arrays[1].shape[:-1]:
        raise ValueError("CuPy's solve does not broadcast.")
    # Where NumPy would raise LinAlgError, cuSOLVER returns NaN or junk.
    with mock.patch("numpy.linalg._linalg.errstate", return_value=np.errstate(all="ignore")):
        results = getattr(np.linalg, name)(*map(_view_of, arrays), **options)

    def on_device(result):
        array = cupy.empty(result.shape, result.dtype)
        _view_of(array)[...] = result
        return array

    return tuple(map(on_device, results)) if isinstance(results, tuple) else on_device(results)
