"""The last release of otxp, which is timed if it has been installed under another name:

git archive --prefix=otxp_released/ 43aaf28:src/otxp | tar -x -C .venv/lib/python3.*/site-packages
"""

import otxp_released as otxp

from ..arrays import bind


def streamed(p, library, threshold):
    def solve(x, y):
        solution = otxp.sinkhorn(otxp.PointCloud(x, y), eps=p.eps, tol=threshold)
        return {"f": solution.f, "g": solution.g, "passes": solution.n_iter}

    return bind(library, p.dtype, solve, p.x, p.y)
