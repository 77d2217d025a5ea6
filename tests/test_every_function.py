"""One small call of each public function and member, on each library and device.

The results must be those of NumPy in float64, which the other tests compare with references. These
tests come first in `make gpu`, since they reach much code in little time.
"""

import functools
import inspect
import pickle
import re
import types
from pathlib import Path

import numpy as np
import pytest
from reference import histogram

import otxp

_rng = np.random.default_rng(0)
INPUTS = {
    "x": _rng.normal(size=(6, 2)),
    "y": _rng.normal(size=(6, 2)) + 1,
    "z": _rng.normal(size=(4, 2)),
    "cost": _rng.random((6, 6)),
    "a": histogram(_rng, 6),
    "b": histogram(_rng, 6),
    "v": _rng.normal(size=6),
    "images": histogram(_rng, 2, 6).reshape(2, 3, 2),
    "factors": _rng.normal(size=(3, 2, 4)),
}
# Every pair but those on the diagonal.
ROWS, COLUMNS = np.nonzero(np.eye(6) == 0)
GRID = otxp.Grid(np.arange(3.0), np.arange(2.0))


def cloud(d, **options):
    return otxp.PointCloud(d.x, d.y, **options)


def sparse(d):
    return otxp.Sparse(ROWS, COLUMNS, d.values, (6, 6))


def spaces(d):
    return [otxp.PointCloud(x).matrix() for x in (d.x, d.z)]


def bounds(solution):
    found = otxp.certify(solution)
    return found.lower, found.upper, found.gap


def gaussians(d):
    found = otxp.gaussian_transport(d.x[0, :], d.x.mT @ d.x, d.y[0, :], d.y.mT @ d.y)
    return found.distance, found.matrix, found.offset, found.transport(d.z)


def mean_gaussian(d):
    return otxp.gaussian_barycenter(d.z[:3, :], d.factors @ d.factors.mT, weights=d.a[:3])


# A name starts with the public name that the call is there for. `d` holds the inputs.
CALLS = {
    "sinkhorn": lambda d: otxp.sinkhorn(d.cost, d.a, d.b).plan,
    "sinkhorn rho": lambda d: otxp.sinkhorn(d.cost, eps=0.2, rho=0.5).value,
    "sinkhorn mass": lambda d: otxp.sinkhorn(d.cost, eps=0.2, mass=0.5).plan,
    "sinkhorn iters": lambda d: otxp.sinkhorn(d.cost, eps=0.2, iters=3, check=False).plan,
    "PointCloud": lambda d: otxp.sinkhorn(cloud(d, stream=True), eps=1).transport(d.z),
    "PointCloud matrix": lambda d: cloud(d, metric="cityblock").matrix(),
    "Grid": lambda d: otxp.sinkhorn(GRID, d.images[0, ...], d.images[1, ...], eps=1).value,
    "Sparse": lambda d: bounds(otxp.sinkhorn(sparse(d), eps=0.2)),
    "emd": lambda d: otxp.emd(d.cost, d.a, d.b).plan,
    "emd transport": lambda d: otxp.emd(cloud(d), d.a, d.b).transport(d.z),
    "assign": lambda d: otxp.assign(d.cost),
    "certify": lambda d: bounds(otxp.sinkhorn(d.cost, eps=0.2)),
    "sinkhorn_divergence": lambda d: otxp.sinkhorn_divergence(cloud(d), eps=1),
    "debiased_sinkhorn": lambda d: otxp.debiased_sinkhorn(cloud(d), eps=1).across.plan,
    "wasserstein_distance": lambda d: otxp.wasserstein_distance(d.x, d.z),
    "wasserstein_distance circle": lambda d: otxp.wasserstein_distance(d.v, d.a, period=1),
    "sliced_wasserstein_distance": lambda d: otxp.sliced_wasserstein_distance(d.x, d.z),
    "pairwise_wasserstein_distance": lambda d: otxp.pairwise_wasserstein_distance([d.x, d.y, d.z]),
    "pad": lambda d: otxp.pad([d.x, d.z], [d.a, None]),
    "gaussian_transport": gaussians,
    "barycenter": lambda d: otxp.barycenter(GRID, d.images, eps=0.5),
    "barycenter rho": lambda d: otxp.barycenter(GRID, d.images, eps=0.5, rho=1),
    "barycenter exact": lambda d: otxp.barycenter(d.cost, d.cost, weights=d.a, eps=0),
    "gaussian_barycenter": mean_gaussian,
    "free_barycenter": lambda d: otxp.free_barycenter([d.x, d.y], init=d.z, eps=1, iters=3),
    "gromov_wasserstein": lambda d: otxp.gromov_wasserstein(d.x @ d.x.mT, d.z @ d.z.mT, eps=9).plan,
    "gromov_wasserstein mass": lambda d: otxp.gromov_wasserstein(*spaces(d), eps=0, mass=0.5).plan,
    "pairwise_gromov_wasserstein": lambda d: otxp.pairwise_gromov_wasserstein(spaces(d)),
    "gromov_barycenter": lambda d: otxp.gromov_barycenter(spaces(d), size=3),
    "soft_rank": lambda d: otxp.soft_rank(d.v),
    "soft_rank isotonic": lambda d: otxp.soft_rank(d.v, method="isotonic"),
    "soft_sort": lambda d: otxp.soft_sort(d.v),
    "soft_permutation": lambda d: otxp.soft_permutation(d.v),
    "soft_topk_mask": lambda d: otxp.soft_topk_mask(d.v, 2),
    "soft_quantile": lambda d: otxp.soft_quantile(d.v, 0.3),
}
# The arguments of each method of a `Solution`. Its properties are found by `dir`.
METHODS = {
    "apply": lambda d: [d.v],
    "apply_transpose": lambda d: [d.v],
    "project": lambda d: [d.y],
    "transport": lambda d: [],
    "table": lambda d: [list("abcabc"), [2, 1, 1, 2, 2, 2]],
    "top_k": lambda d: [1],
    "rows": lambda d: [[0, 2]],
    "sample": lambda d: [5, 0],
    "sparse_plan": lambda d: [],
    "assignment": lambda d: [],
}
ONLY_EXACT = {"sparse_plan", "assignment"}
# These have no single right value, or are no arrays, or belong to Gromov-Wasserstein.
NOT_COMPARED = {"T", "error", "n_iter", "value_quadratic"}


def inputs(put):
    arrays = INPUTS | {"values": INPUTS["cost"][ROWS, COLUMNS]}
    return types.SimpleNamespace(**{name: put(x) for name, x in arrays.items()})


def members(d, exact):
    """Of a solution that has been pickled, so that it must find its device again."""
    solution = otxp.emd(cloud(d)) if exact else otxp.sinkhorn(cloud(d), d.a, d.b, eps=1)
    solution = pickle.loads(pickle.dumps(solution))
    assert repr(solution).startswith("Solution")
    names = {name for name in dir(solution) if not name.startswith("_")} - NOT_COMPARED
    names = ONLY_EXACT | {"plan", "value"} if exact else names - ONLY_EXACT
    found = {name: getattr(solution, name) for name in sorted(names)}
    return tuple(x(*METHODS[name](d)) if callable(x) else x for name, x in found.items())


CALLS["Solution"] = functools.partial(members, exact=False)
CALLS["Solution exact"] = functools.partial(members, exact=True)


def arrays_in(result):
    return (
        [x for part in result for x in arrays_in(part)] if isinstance(result, tuple) else [result]
    )


@functools.cache
def expected(name):
    return arrays_in(CALLS[name](inputs(np.array)))


@pytest.mark.long_compile
def test_the_example_of_the_readme(xp, capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    example = re.search(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)[1]
    names = {"xp": xp}
    exec(re.sub(r"rng\.normal\(size=\(.*?\)\)", r"xp(\g<0>)", example), names)
    assert xp.numpy(names["sol"].converged)
    # Transport keeps the mean of the targets.
    means = (xp.numpy(names[name]).mean(axis=0) for name in ("moved", "y"))
    np.testing.assert_allclose(*means, atol=30 * xp.tol)


@pytest.mark.long_compile
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_numpy_gives(xp, name):
    for found, wanted in zip(arrays_in(CALLS[name](inputs(xp))), expected(name), strict=True):
        assert xp.numpy(found).shape == wanted.shape
        np.testing.assert_allclose(xp.numpy(found), wanted, rtol=30 * xp.tol, atol=30 * xp.tol)


def test_every_public_function_has_a_call():
    functions = {name for name in otxp.__all__ if inspect.isfunction(getattr(otxp, name))}
    assert functions - {name.split()[0] for name in CALLS} == {"precompile"}
