"""From a number to a case. Nothing else decides it, so any case can be run alone."""

import numpy as np

from . import draw_barycenter, draw_sorting, draw_transport
from .case import Case
from .ingredients import pick

# Each function's share of the cases, and what draws them.
FUNCTIONS = {
    "sinkhorn": (42, draw_transport.sinkhorn),
    "emd": (14, draw_transport.emd),
    "certify": (8, draw_transport.certify),
    "wasserstein_distance": (9, draw_transport.wasserstein_distance),
    "sliced_wasserstein_distance": (4, draw_transport.wasserstein_distance),
    "sinkhorn_divergence": (7, draw_transport.sinkhorn_divergence),
    "barycenter": (2, draw_barycenter.barycenter),
    "soft_rank": (4, draw_sorting.operator),
    "soft_sort": (4, draw_sorting.operator),
    "soft_permutation": (2, draw_sorting.operator),
    "soft_topk_mask": (2, draw_sorting.operator),
    "soft_quantile": (2, draw_sorting.operator),
}
# "jax" is eager, and "jit" is JAX under jax.jit.
LIBRARIES = {"numpy": 82, "torch": 11, "strict": 1, "jax": 2, "jit": 4}
# JAX compiles for seconds for each shape and option, so its cases are of few forms. Each entry here
# is one form, whose shapes and options follow from its place in the list.
FORMS = {
    "jax": [
        "sinkhorn",
        "emd",
        "sinkhorn",
        "soft_rank",
        "wasserstein_distance",
        "sinkhorn_divergence",
    ],
    "jit": [*FUNCTIONS, *["sinkhorn"] * 8, "emd", "sinkhorn_divergence"],
}


def heading(number):
    """A case without its problems, which is enough to select it, and its two generators."""
    rng = np.random.default_rng(number)
    library, form, index = pick(rng, LIBRARIES), rng, None
    if library in FORMS:
        index = int(rng.integers(len(FORMS[library])))
        form, function = (
            np.random.default_rng([index, 1 + (library == "jit")]),
            FORMS[library][index],
        )
    else:
        function = pick(rng, {name: share for name, (share, _) in FUNCTIONS.items()})
    kernels = pick(form, {None: 2, "none": 1, "all": 2}) if library in ("numpy", "torch") else None
    dtype = pick(form, {"float32": 1, "float64": 1})
    batch = pick(form, {(): 40, (1,): 1, (2,): 4, (3,): 2, (2, 2): 1})
    return Case(number, function, library, kernels, dtype, batch, form=index), form, rng


def draw(number):
    case, form, rng = heading(number)
    with np.errstate(all="ignore"):
        FUNCTIONS[case.function][1](case, form, rng)
    return case
