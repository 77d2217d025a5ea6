"""otxp's free barycenter."""

import otxp


def barycenter(p, library, threshold):
    def solve(clouds=p.clouds):
        return {"points": otxp.free_barycenter(clouds, init=clouds[0], eps=p.eps, tol=p.rest)}

    solve(p.clouds[:2])  # The one timed call must not load compiled code.
    return solve
