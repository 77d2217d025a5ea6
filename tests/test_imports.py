"""Imports point down only, with no circle, and only the lowest layers name an array library.

The source is read, not run, so imports inside functions and under TYPE_CHECKING count too.
"""

import ast
import graphlib
from pathlib import Path

import pytest

import otxp

ROOT = Path(otxp.__file__).parent
# From the top down. The names in one set may import each other.
LAYERS = [
    {"pot"},
    {"", "nn", "plot", "precompile"},
    {"_api"},
    {"_storage"},
    {"_validate"},
    {"_ranking", "_distances", "_barycenters", "_gromov"},
    {"_exact"},
    {"_sinkhorn"},
    {"_costs"},
    {"_core"},
    {"_compiled"},
    {"_errors"},
    {"_backend"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def dotted(parts):
    return ".".join(part for part in parts if part != "__init__")


FILES = {dotted(p.relative_to(ROOT.parent).with_suffix("").parts): p for p in ROOT.rglob("*.py")}


def imports_of(path):
    """The full names of the modules that a file imports."""
    package = path.relative_to(ROOT.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            source = dotted([*start, node.module or "__init__"])
            for alias in node.names:
                yield module if (module := f"{source}.{alias.name}") in FILES else source


IMPORTS = {name: set(imports_of(path)) for name, path in FILES.items()}


def folder_of(module):
    return [*module.split("."), ""][1]


def test_imports_point_down():
    upward = [
        f"{name} imports {other}"
        for name, imported in IMPORTS.items()
        for other in imported & FILES.keys()
        if DEPTH[folder_of(other)] < DEPTH[folder_of(name)]
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: imported & FILES.keys() for name, imported in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == FILES.keys()


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        ({"torch"}, {"_backend", "_compiled", "nn"}),
        ({"jax", "cupy"}, {"_backend"}),
        ({"numba", "llvmlite", "triton"}, {"_compiled"}),
    ],
    ids=["torch", "jax-cupy", "numba-triton"],
)
def test_only_the_lowest_layers_import_a_library(libraries, allowed):
    importing = {
        folder_of(name)
        for name, imported in IMPORTS.items()
        if libraries & {other.partition(".")[0] for other in imported}
    }
    assert importing == allowed
