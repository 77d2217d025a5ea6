"""Cases for `assign` and `pairwise_wasserstein_distance`."""

import math

import numpy as np

from . import draw_transport, ingredients, precision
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
        if rng.random() < 0.3:  # Sentinels, mostly so many that some must be paid.
            sizes = rng.choice([1e9, 1e18, 1e30, np.finfo(case.dtype).max], pick(rng, {1: 2, 2: 1}))
            chosen = rng.random((n, m)) < 1 - rng.random() ** 3
            cost[chosen] = rng.choice(sizes, chosen.sum()) * pick(rng, {1: 5, -1: 1})
        if rng.random() < 0.3:  # One matching stays allowed.
            forbidden = rng.random((n, m)) < rng.random()
            ends, count = map(np.flatnonzero, (rows, columns)), min(rows.sum(), columns.sum())
            forbidden[tuple(rng.permutation(end)[:count] for end in ends)] = False
            cost[forbidden] = np.inf
        cost[~rows], cost[:, ~columns] = ingredients.junk(rng), ingredients.junk(rng)
        masks = {"rows": rows, "columns": columns}
        case.problems.append({"cost": cost} | {name: masks[name] for name in masked})
    precision.halve(case, "cost")


def pairwise(case, form, rng):
    draw_transport.wasserstein_distance(case, form, rng)
    precision.halve(case, "x", "y")
