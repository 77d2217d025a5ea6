"""Cases for `assign`."""

import math

import numpy as np

from . import ingredients
from .ingredients import pick


def assign(case, form, rng):
    n, m = (int(size) for size in form.integers(1, pick(form, {9: 4, 60: 1}), 2))
    masked = [name for name in ("rows", "columns") if form.random() < 0.6]
    for _ in range(math.prod(case.batch)):
        cost = ingredients.cost_matrix(rng, n, m, False).astype(case.dtype)
        rows, columns = (
            rng.random(size) < (rng.random() + 0.3 if name in masked else 1)
            for name, size in (("rows", n), ("columns", m))
        )
        if rng.random() < 0.3:  # One matching stays allowed.
            forbidden = rng.random((n, m)) < rng.random()
            ends, count = map(np.flatnonzero, (rows, columns)), min(rows.sum(), columns.sum())
            forbidden[tuple(rng.permutation(end)[:count] for end in ends)] = False
            cost[forbidden] = np.inf
        cost[~rows], cost[:, ~columns] = ingredients.junk(rng), ingredients.junk(rng)
        masks = {"rows": rows, "columns": columns}
        case.problems.append({"cost": cost} | {name: masks[name] for name in masked})
