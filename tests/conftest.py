"""The `xp` fixture runs a test on every array library, device and float dtype that is present."""

import sys

import pytest
from backends import BACKENDS, Backend


def _fixture(names, dtypes=("float32", "float64")):
    params = [(name, dtype) for name in names for dtype in dtypes]

    @pytest.fixture(params=params, ids="-".join)
    def fixture(request, monkeypatch):
        with Backend(*request.param).activated(monkeypatch) as backend:
            yield backend

    return fixture


def _of(*libraries):
    return [name for name in BACKENDS if name.partition(":")[0] in libraries]


xp = _fixture(BACKENDS)
# For tests that are slow, or that ask for more digits than float32 has.
xp64 = _fixture(BACKENDS, ["float64"])
# The libraries that differentiate, together and alone.
ad = _fixture(_of("torch", "jax"))
ad64 = _fixture(_of("torch", "jax"), ["float64"])
on_jax = _fixture(_of("jax"), ["float64"])
on_torch = _fixture(_of("torch"), ["float64"])


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """JAX keeps them all, which comes to gigabytes over the suite."""
    yield
    if "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
