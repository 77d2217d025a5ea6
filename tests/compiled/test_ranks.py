"""The compiled functions of the ranks against their portable ones."""

import numpy as np
import pytest

from otxp import ConvergenceWarning
from otxp._compiled import line as compiled
from otxp._compiled.pooling import pool_adjacent_violators
from otxp._compiled.quadrature import remembered_targets
from otxp._ranking.isotonic import pool
from otxp._ranking.matching import Line, pull_back, solve_line
from otxp._ranking.quadrature import gauss_targets
from otxp._sinkhorn.problem import Options


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("ranks", [True, False])
@pytest.mark.parametrize("m", [37, 1030])
def test_pooling_parts_ties_as_the_portable_function_does(dtype, ranks, m, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    rng = np.random.default_rng(0)
    x = np.round(256 * rng.uniform(0.5, 1.5, (2, m))).astype(dtype)
    x[:, ::5], spacing = np.inf, np.array([[300 / m], [500 / m]], dtype)
    with np.errstate(all="ignore"):
        expected, found = (fn(x, spacing, ranks=ranks) for fn in (pool, pool_adjacent_violators))
    assert 1 == found.sizes.min() < found.sizes.max()
    np.testing.assert_allclose(found.values, expected.values, 50 * np.finfo(dtype).eps)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remembered_targets_are_the_computed_ones(dtype, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    count = np.array([[[5], [301]], [[1030], [1]]], dtype)
    with np.errstate(all="ignore"):
        expected, found = (
            np.array(fn(count, nodes=8)) for fn in (gauss_targets, remembered_targets)
        )
    np.testing.assert_allclose(found, expected, atol=50 * np.finfo(dtype).eps, rtol=0, strict=True)


def on_a_line(dtype):
    """Even values, two clusters, ties at a small eps, padding on both sides, and a hot problem."""
    rng = np.random.default_rng(0)
    z, a, b = rng.random((5, 45)), rng.uniform(0.1, 1, (5, 45)), rng.uniform(0.5, 1, (5, 22))
    z[1], z[2] = z[1] / 50 + (z[1] > 0.7) / 2, np.round(z[2] * 5) / 5
    a[3, :9], b[3, 15:] = 0, 0
    y, eps = np.linspace(0, 1, 22) + 0 * b, np.array([[0.01], [0.01], [1e-3], [0.01], [100]])
    return Line(*(x.astype(dtype) for x in (z, y, a, b, eps))), rng.normal(size=z.shape).astype(
        dtype
    )


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-4), ("float64", 1e-9)])
def test_the_line_is_solved_and_differentiated_as_by_the_portable_functions(
    dtype, tol, monkeypatch
):
    (line, cotangent), options = on_a_line(dtype), Options(tol, 1000)
    monkeypatch.setenv("OTXP_KERNELS", "none")
    with np.errstate(all="ignore"):
        expected, found = (fn(line, options=options) for fn in (solve_line, compiled.solve))
        live = line.a > 0
        given = line, expected.shares, expected.means, cotangent * live
        gradients = [fn(*given, options=options) for fn in (pull_back, compiled.pull)]
    np.testing.assert_allclose(found.means[live], expected.means[live], atol=3 * tol)
    np.testing.assert_allclose(found.shares.mT[live], expected.shares.mT[live], atol=30 * tol)
    apart = (found.f - expected.f) / line.eps
    assert np.abs(apart - apart[:, -1:])[live].max() < 300 * tol
    sizes = np.abs(gradients[0]).max(-1, keepdims=True)
    np.testing.assert_allclose(*(x / sizes for x in gradients), atol=30 * tol)


def test_what_the_line_kernel_cannot_settle_is_warned_of(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "all")
    with pytest.warns(ConvergenceWarning), np.errstate(all="ignore"):
        solve_line(on_a_line("float32")[0], options=Options(1e-10, 50, warn=True))
