"""Half-precision input, which is computed and returned as float32."""

import numpy as np

# One in so many of the cases that can take half precision does.
EVERY = 3


def halve(case, *names):
    """Round these inputs to float16, if the library has it and no gradient would get that dtype."""
    fits = case.library in ("numpy", "torch") and case.dtype == "float32" and not case.gradient
    if (
        not fits
        or case.how.get("points")
        or np.random.default_rng([case.number, 16]).integers(EVERY)
    ):
        return
    largest = np.finfo(np.float16).max
    for problem in case.problems:
        for name in names:
            x = problem[name]
            problem[name] = np.where(np.isinf(x), x, x.clip(-largest, largest)).astype(np.float16)
