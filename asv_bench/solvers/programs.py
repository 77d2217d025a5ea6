"""Each package's whole programs, for the group `cold`. This module imports none of them."""

import re
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"

OTT = """
import jax
jax.config.update("jax_enable_x64", True)
from ott.geometry.geometry import Geometry
from ott.solvers.linear import solve
def value(C):
    return solve(Geometry(C, epsilon=eps), threshold=tol, lse_mode=False).primal_cost
print(jax.jit(value)(C))
"""


def _call(p, threshold, programs):
    """Marginals within a hundredth of the threshold put the value within it."""
    return lambda: p.run(programs[p.task], threshold / 100)


def otxp(p, library, threshold):
    example = re.search(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.S)[1]
    calls = {
        "sinkhorn": "otxp.sinkhorn(C, eps=eps, tol=tol).value_linear",
        "cloud": "otxp.sinkhorn(otxp.PointCloud(x, y), eps=eps, tol=tol).value_linear",
        "emd": "otxp.emd(C).value",
        "assign": "C[np.arange(len(C)), otxp.assign(C)].mean()",
    }
    programs = {task: f"import otxp; print({call})" for task, call in calls.items()}
    return _call(p, threshold, programs | {"README": example + "print(int(sol.converged))"})


def pot(p, library, threshold):
    """POT imports torch and JAX wherever they are installed, unless it is told not to."""
    alone = "; ".join(f"os.environ['POT_BACKEND_DISABLE_{x}'] = '1'" for x in ("PYTORCH", "JAX"))
    calls = {"sinkhorn": "ot.sinkhorn2(w, w, C, eps, stopThr=tol)", "emd": "ot.emd2(w, w, C)"}
    programs = {task: f"import os; {alone}; import ot; print({x})" for task, x in calls.items()}
    return _call(p, threshold, programs)


def ott(p, library, threshold):
    return _call(p, threshold, {"sinkhorn": OTT})


def scipy(p, library, threshold):
    program = "from scipy.optimize import linear_sum_assignment as f; print(C[f(C)].mean())"
    return _call(p, threshold, {"assign": program})
