"""What `import otxp` and a first call load and change."""

import subprocess
import sys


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
