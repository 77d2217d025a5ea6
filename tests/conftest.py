"""The `xp` fixture runs a test on every array library, device and float dtype that is present."""

import collections
import os
import re
import sys

import pytest
from backends import BACKENDS, Backend

# For the workers, which start after this. Threads that spin would take the cores from each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _fixture(names, dtypes=("float32", "float64")):
    def param(name, dtype):
        # JAX compiles anew for its second dtype, and the strict library's other device is stricter.
        slow = name == "strict" or (name.startswith("jax") and dtype != dtypes[0])
        marks = [pytest.mark.slow] * slow + [pytest.mark.gpu] * (":gpu" in name)
        return pytest.param((name, dtype), id=f"{name}-{dtype}", marks=marks)

    @pytest.fixture(params=[param(name, dtype) for name in names for dtype in dtypes])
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


@pytest.hookimpl(wrapper=True)
def pytest_collect_file():
    """Look for no doctests here. That search would skip a test file that fails to import."""
    return [collector for collector in (yield) if type(collector) is pytest.Module]


def _library(item):
    """The array library that a test's parameters name, if they do."""
    named = re.search(r"[\[-](numpy|strict|torch|jax|cupy)\b", item.name)
    return named and named[1]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the variants that `make test` leaves out, and see that it leaves out no whole test."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0], _library(item)].append(item)
    for (name, library), variants in tests.items():
        quick = [item for item in variants if not item.get_closest_marker("slow")]
        if (mark := variants[0].get_closest_marker("long_compile")) and library in ("jax", None):
            endings = tuple(f"{ending}]" for ending in mark.args)
            kept = [item for item in quick if item.name.endswith(endings)] or quick[:1]
            for item in set(quick) - set(kept):
                item.add_marker(pytest.mark.slow)
        if not quick and config.args_source is pytest.Config.ArgsSource.TESTPATHS:
            raise pytest.UsageError(f"Every variant of {name} on {library} is marked slow.")


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """JAX keeps them all, which comes to gigabytes over the suite."""
    yield
    if "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
