"""The compiled functions of the ranks against their portable ones."""

import numpy as np
import pytest

from otxp import ConvergenceWarning
from otxp._compiled import pooling
from otxp._ranking import matching
from otxp._ranking.isotonic import pool
from otxp._ranking.matching import Line, mean_targets, mean_targets_vjp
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
        expected, found = (fn(x, spacing, ranks=ranks) for fn in (pool, pooling.pool))
    assert 1 == expected.sizes.min() < expected.sizes.max()
    np.testing.assert_allclose(found[0], expected.values, 50 * np.finfo(dtype).eps)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(ours, theirs)


def on_a_line(dtype):
    """Even values, two clusters, ties at a small eps, padding on both sides, and a huge eps."""
    rng = np.random.default_rng(0)
    z, a, b = rng.random((5, 45)), rng.uniform(0.1, 1, (5, 45)), rng.uniform(0.5, 1, (5, 22))
    z[1], z[2] = z[1] / 50 + (z[1] > 0.7) / 2, np.round(z[2] * 5) / 5
    a[3, :9], b[3, 15:] = 0, 0
    y, eps = np.linspace(0, 1, 22) + 0 * b, np.array([[0.01], [0.01], [1e-3], [0.01], [100]])
    cotangent = rng.normal(size=z.shape) * (a > 0)
    return Line(*(x.astype(dtype) for x in (z, y, a, b, eps))), cotangent.astype(dtype)


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-4), ("float64", 1e-9)])
def test_the_line_is_solved_and_differentiated_as_by_the_portable_functions(
    dtype, tol, monkeypatch
):
    (line, cotangent), options = on_a_line(dtype), Options(tol, 1000)
    monkeypatch.setenv("OTXP_KERNELS", "none")
    with np.errstate(all="ignore"):
        expected = mean_targets(line, options=options)
        given = line, expected.shares, expected.means, cotangent
        gradient = mean_targets_vjp(*given, options=options)
    # The compiled functions must converge on their own, so the portable ones lose their solvers.
    monkeypatch.setenv("OTXP_KERNELS", "all")
    monkeypatch.delattr(matching, "run")
    monkeypatch.delattr(matching, "FixedPoint")
    found, live = mean_targets(line, options=options), line.a > 0
    np.testing.assert_allclose(found.means[live], expected.means[live], atol=3 * tol)
    np.testing.assert_allclose(found.shares.mT[live], expected.shares.mT[live], atol=30 * tol)
    apart = (found.f - expected.f) / line.eps
    assert np.abs(apart - apart[:, -1:])[live].max() < 300 * tol
    sizes = np.abs(gradient).max(-1, keepdims=True)
    np.testing.assert_allclose(
        mean_targets_vjp(*given, options=options) / sizes, gradient / sizes, atol=30 * tol
    )


def test_a_tol_that_the_line_solver_cannot_reach_is_warned_of(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "all")
    with pytest.warns(ConvergenceWarning), np.errstate(all="ignore"):
        mean_targets(on_a_line("float32")[0], options=Options(1e-10, 50, warn=True))


def test_rows_that_the_line_solver_gives_up_on_go_to_the_loop(monkeypatch):
    line, options = on_a_line("float64")[0], Options(1e-9, 1000)
    monkeypatch.setenv("OTXP_KERNELS", "none")
    with np.errstate(all="ignore"):
        expected = mean_targets(line, options=options)
        monkeypatch.setenv("OTXP_KERNELS", "all")
        monkeypatch.setattr("otxp._compiled.line._solve_rows", lambda *_: False)
        found = mean_targets(line, options=options)
    np.testing.assert_allclose(found.means, expected.means, atol=1e-8)
