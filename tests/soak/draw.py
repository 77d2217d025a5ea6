"""From a number to a case. Nothing else decides it, so any case can be run alone."""

import functools
import itertools

import numpy as np

from . import (
    draw_barycenter,
    draw_forms,
    draw_many,
    draw_partial,
    draw_sorting,
    draw_transport,
    gromov,
    habits,
)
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
    "assign": (0, draw_many.assign),
    "pairwise_wasserstein_distance": (0, draw_many.pairwise),
    "partial": (0, draw_partial.partial),
    "gromov_wasserstein": (0, gromov.draw),
} | draw_forms.FUNCTIONS
# These take over every fourth number of another function, which leaves all other cases as they are.
SIBLINGS = {"emd": "assign", "wasserstein_distance": "pairwise_wasserstein_distance"}
# Partial transport takes one number in so many, whatever its function would have been.
PARTIAL_EVERY = 16
# Likewise Gromov-Wasserstein.
GROMOV_EVERY = 32
# "jax" is eager, and "jit" is JAX under jax.jit.
LIBRARIES = {"numpy": 82, "torch": 11, "strict": 1, "jax": 2, "jit": 4}
# JAX compiles for seconds for each shape and option, so its cases are of these few forms. Each is a
# function and the traits that it must have; its other options are drawn once.
FORMS = {
    "jax": [
        "sinkhorn float32 matrix weights rho",
        "sinkhorn float64 cloud weights gradient",
        "emd float32 cloud weights",
        "wasserstein_distance float32 int32",
        "sinkhorn_divergence float32 cloud weights",
        "soft_sort float32",
    ],
    "jit": [
        "sinkhorn float32 matrix weights",
        "sinkhorn float64 matrix weights rho batch",
        "sinkhorn float32 matrix weights large",
        "sinkhorn float32 matrix weights gradient",
        "sinkhorn float32 matrix weights rho iters",
        "sinkhorn float32 cloud weights stream default",
        "sinkhorn float32 cloud weights rho stale",
        "sinkhorn float64 cloud weights stream gradient",
        "sinkhorn float64 cloud weights noise progress",
        "sinkhorn float32 grid",
        "sinkhorn float64 grid rho",
        "emd float64 matrix weights batch",
        "emd float32 cloud stream gradient",
        "certify float32 matrix weights sinkhorn",
        "certify float32 cloud weights emd",
        "wasserstein_distance float32 weights line",
        "wasserstein_distance float64 weights gradient",
        "sliced_wasserstein_distance float32 weights",
        "sinkhorn_divergence float32 cloud weights gradient",
        "sinkhorn_divergence float32 grid rho",
        "barycenter float32 grid",
        "soft_rank float32 weights gradient",
        "soft_rank float32 weights zero",
        "soft_sort float32 weights batch",
        "soft_rank float32 weights gradient isotonic",
        "soft_sort float64 batch isotonic",
        "soft_permutation float64",
        "soft_topk_mask float32 weights",
        "soft_quantile float32 weights",
        "circle float32 weights",
        "circle float64 weights gradient",
        "own_directions float32 weights",
        "gaussian_transport float32",
        "gaussian_transport float64 gradient",
        "free_barycenter float32 weights exact",
        "free_barycenter float32 weights entropic",
        "gromov_wasserstein float32 matrix",
        "gromov_wasserstein float64 cloud stream gradient",
        "gromov_wasserstein float32 matrix exact",
    ],
}


def heading(number):
    """A case's function, library and form, which are enough to select it; and its generator."""
    rng = np.random.default_rng(number)
    library, index = pick(rng, LIBRARIES), None
    if library in FORMS:
        index = int(rng.integers(len(FORMS[library])))
        function = FORMS[library][index].split()[0]
    else:
        function = pick(rng, {name: share for name, (share, _) in FUNCTIONS.items()})
        function = SIBLINGS.get(function, function) if number % 4 == 1 else function
        function = "partial" if number % PARTIAL_EVERY == 8 else function
        function = draw_forms.function_of(number) or function
        function = "gromov_wasserstein" if number % GROMOV_EVERY == 6 else function
    return Case(number, function, library, form=index), rng


def draw(number):
    case, rng = heading(number)
    if case.form is None:
        return _filled(case, rng, rng)
    return _filled(case, np.random.default_rng([_seed(case.library, case.form), case.form]), rng)


def _filled(case, form, rng):
    if case.library in ("numpy", "torch"):
        case.kernels = pick(form, {None: 2, "none": 1, "all": 2})
    case.dtype = pick(form, {"float32": 1, "float64": 1})
    case.batch = pick(form, {(): 40, (1,): 1, (2,): 4, (3,): 2, (2, 2): 1})
    with np.errstate(all="ignore"):
        FUNCTIONS[case.function][1](case, form, rng)
        habits.choose(case)
    return case


@functools.cache
def _seed(library, index):
    """The first seed that gives a form its traits, and none of the costly ones unasked."""
    function, *wanted = FORMS[library][index].split()
    unwanted = {"gradient", "large", "iters", "zero", "good", "stale", "int32", "host", "isotonic"}
    unwanted -= {*wanted}

    def fits(seed):
        case, form = Case(0, function, library, form=index), np.random.default_rng([seed, index])
        traits = _traits(_filled(case, form, np.random.default_rng(0)))
        return traits.issuperset(wanted) and not traits & unwanted

    return next(filter(fits, itertools.count()))


def _traits(case):
    sizes = [max(x.shape, default=0) for x in case.problems[0].values()]
    flags = case.options | case.how | {"gradient": case.gradient, "batch": case.batch}
    flags |= {"large": max(sizes) > 100, "line": case.how.get("d") == 1}
    flags["weights"] = {"a", "weights"} & {*case.problems[0]}
    words = {word for word in case.how.values() if isinstance(word, str)}
    return {case.dtype, case.kind} | words | {name for name, value in flags.items() if value}
