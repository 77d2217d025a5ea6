"""Cases for `barycenter`. Debiasing is slow at large eps, so eps stays near a squared cell."""

import math

import numpy as np

from . import ingredients
from .draw_transport import MAX_ITER
from .ingredients import decades, pick
from .references import costs


def barycenter(case, form, rng):
    options, how = case.options, case.how
    default = form.random() < 0.1
    case.kind = "grid" if default else pick(form, {"grid": 2, "cloud": 1, "matrix": 1})
    shape = pick(
        form, {(8, 8): 2, (16, 16): 1} if default else {(2,): 1, (5,): 2, (2, 3): 2, (3, 3): 1}
    )
    options |= {"debias": bool(default or form.random() < 0.5), "max_iter": MAX_ITER}
    if not default and form.random() < 0.3:
        options["iters"] = pick(form, {1: 1, 4: 1, 12: 1})
    if not default and case.library not in ("numpy", "strict") and form.random() < 0.7:
        case.gradient = "value", pick(form, {"measures": 2, "weights": 1, "eps": 1})
    if case.kind == "cloud":
        how |= {"metric": "sqeuclidean", "stream": pick(form, {None: 1, True: 1})}
    k, scale = int(form.integers(1, 4)), decades(rng, -2, 2)
    axes = [
        np.arange(size) * scale if default else ingredients.axis(rng, size, scale) for size in shape
    ]
    cells = np.stack([x.ravel() for x in np.meshgrid(*axes, indexing="ij")], -1)
    cost = costs.between(cells, cells, "sqeuclidean")
    support = {
        "grid": {f"axis{i}": x for i, x in enumerate(axes)},
        "cloud": {"x": cells},
        "matrix": {"cost": cost},
    }[case.kind]
    case.shared, how["sharpness"] = tuple(support), 0
    for _ in range(math.prod(case.batch)):
        weights = ingredients.weights(rng, k, tame=True)
        if default:
            image = (np.indices(shape) // rng.integers(1, 5)).sum(0) % 2 + pick(rng, {0: 1, 0.1: 1})
            problem = {"measures": np.stack([image] * k)}
        else:
            measures = np.stack([ingredients.weights(rng, len(cells)) for _ in range(k)])
            measures *= decades(rng, -3, 3, (k, 1))
            measures[weights == 0] = np.nan if not case.gradient else 1
            eps = scale**2 * decades(rng, -0.8, 0 if options["debias"] else 3)
            problem = {"measures": measures.reshape(k, *shape) if case.kind == "grid" else measures}
            problem["eps"], how["sharpness"] = eps, max(how["sharpness"], cost.max() / eps)
        problem |= support | {"weights": weights}
        case.problems.append({name: np.asarray(x, case.dtype) for name, x in problem.items()})
