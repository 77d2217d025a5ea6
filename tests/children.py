"""Run a program in a child process, for tests that change the state of a whole process."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import numpy as np, otxp
x = np.linspace(0, 1, 1500)
large = (x[:, None] - x) ** 2
shifted = (np.arange(8.0)[:, None] - np.arange(8.0) - 3) ** 2  # Every point moves by 3.
"""


def child(program, **environment):
    unset = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OTXP_KERNELS"
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert not done.stderr
    return done.stdout.split()
