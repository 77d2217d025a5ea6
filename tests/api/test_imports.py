"""What `import otxp` and a first call load and change."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import otxp


def test_import_and_calls_have_no_side_effects():
    program = """
import sys, warnings, numpy
import otxp
assert "numba" not in sys.modules
before = list(warnings.filters), numpy.geterr(), numpy.random.get_state()[1].tolist()
otxp.sinkhorn([[0, 1], [1, 0]]).plan, otxp.soft_rank([1, 3, 2])
assert not {"scipy", "torch", "jax", "cupy", "triton", "matplotlib", "tqdm"} & set(sys.modules)
assert before == (warnings.filters, numpy.geterr(), numpy.random.get_state()[1].tolist())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        ("torch", {"_backend", "_compiled", "nn.py"}),
        ("jax|cupy", {"_backend"}),
        ("numba|llvmlite|triton", {"_compiled"}),
    ],
)
def test_only_the_lowest_layers_name_a_library(libraries, allowed):
    root, naming = (
        Path(otxp.__file__).parent,
        re.compile(rf"^\s*(import|from) ({libraries})\b", re.M),
    )
    files = [path for path in root.rglob("*.py") if naming.search(path.read_text())]
    assert {path.relative_to(root).parts[0] for path in files} == allowed
