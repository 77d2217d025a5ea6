"""The few targets must give what all n give, on data with the worst gaps too."""

import numpy as np
import pytest
from scipy.special import expit

import otxp
from otxp._ranking import operators, sample
from otxp._ranking.quadrature import gauss_targets

N = 500
rng = np.random.default_rng(0)
DATA = {
    "normal": rng.normal(size=N),
    "two clusters": rng.normal(size=N) + 20 * (np.arange(N) % 2),
    "two values": 1.0 * (np.arange(N) % 2),
    "a rare value": 1.0 * (np.arange(N) % 15 == 0),
    "three values": 1.0 * (np.arange(N) % 3),
    "cauchy": rng.standard_cauchy(N),
    "log-normal": np.exp(3 * rng.normal(size=N)),
    "one outlier": 1.0 * (np.arange(N) == 0),
}


def full_problem(x, eps, squash=True):
    z = expit((x - x.mean()) / x.std()) if squash else x
    plan = otxp.sinkhorn((z[:, None] - np.linspace(0, 1, len(x))) ** 2, eps=eps, tol=1e-10).plan
    return len(x) * plan @ np.arange(1, len(x) + 1), len(x) * plan.T @ x


@pytest.fixture
def _unclipped(monkeypatch):
    """The operators sort and clip their results, which would hide any fault of range or order."""
    for module in operators, sample:
        monkeypatch.setattr(module, "kept_within", lambda x, low, high: x)
    monkeypatch.setattr(operators, "_monotone", lambda values, *_, descending: values)


@pytest.mark.usefixtures("_unclipped")
@pytest.mark.parametrize("eps", [0.1, 0.01, 0.002])
@pytest.mark.parametrize("name", DATA)
def test_against_all_targets(name, eps, monkeypatch):
    x = DATA[name]
    expected_ranks, expected_sort = full_problem(x, eps)
    for given, tol in ((x, 1e-6), (np.float32(x), 1e-4)):
        rounding = 4 * np.finfo(given.dtype).eps
        for kernels in "all", "none":  # The ranks have a compiled solver too.
            monkeypatch.setenv("OTXP_KERNELS", kernels)
            ranks = otxp.soft_rank(given, eps=eps)
            assert np.abs(ranks - expected_ranks).max() < 10 * tol * N
            assert 1 - tol <= ranks.min() <= ranks.max() <= N * (1 + rounding)
            assert np.diff(ranks[np.argsort(x)]).min() > -N * rounding
            assert ranks.sum(dtype=float) == pytest.approx(N * (N + 1) / 2, rel=tol)
        values, slack = otxp.soft_sort(given, eps=eps), tol * np.ptp(x)
        assert np.abs(values - expected_sort).max() < 10 * slack
        assert (np.maximum.accumulate(values) - values).max() <= slack
        assert given.min() - slack <= values.min() <= values.max() <= given.max() + slack
        assert values.mean(dtype=float) == pytest.approx(x.mean(), abs=slack)


@pytest.mark.parametrize("sizes", [[40, 40, 39], [40, 5, 1]], ids=["nearly full", "ragged"])
def test_the_nodes_have_the_moments_of_the_targets(xp, sizes):
    """Gauss's rule with 8 nodes is exact up to degree 15, cached or not."""
    y, b = map(xp.numpy, gauss_targets(xp(np.c_[sizes]), n=40, nodes=8))
    powers = np.arange(16)[:, None]
    for size, nodes, weights in zip(sizes, y, b, strict=True):
        expected = np.mean(np.linspace(0, 1, size) ** powers, axis=1)
        rounding = 100 * np.finfo(xp.dtype).eps
        np.testing.assert_allclose(nodes**powers @ weights / size, expected, atol=rounding)


def test_rounding_on_a_plateau_breaks_neither_order_nor_range():
    values = otxp.soft_sort(np.float32(DATA["two values"]), eps=0.002)
    assert (np.diff(values) >= 0).all()
    assert 0 <= values[0] <= values[-1] <= 1


@pytest.mark.long_compile
def test_ragged_rows_on_every_library(xp):
    x, sizes = DATA["two clusters"][:120], [120, 70, 9, 2]
    mask = np.arange(120) < np.array(sizes)[:, None]
    expected = [np.pad(full_problem(x[:n], 0.03), [(0, 0), (0, 120 - n)]) for n in sizes]
    ranks, values = np.moveaxis(expected, 1, 0)
    rows = xp(np.where(mask, x, np.nan))
    xp.close(otxp.soft_rank(rows, weights=mask, eps=0.03), ranks, 10 * xp.tol * 120)
    xp.close(otxp.soft_sort(rows, weights=mask, eps=0.03), values, 10 * xp.tol * np.ptp(x))


def test_descending_and_unsquashed():
    x = DATA["two clusters"] / 12
    ranks, values = full_problem(x, 0.03, squash=False)
    options = {"eps": 0.03, "squash": None, "descending": True}
    np.testing.assert_allclose(otxp.soft_rank(x, **options), N + 1 - ranks, atol=1e-5 * N)
    np.testing.assert_allclose(otxp.soft_sort(x, **options), values[::-1], atol=1e-5 * np.ptp(x))


def test_under_jit_the_size_is_safe_or_full(on_jax):
    import jax

    x = DATA["a rare value"]
    expected = full_problem(x, 0.01)[1]
    for fn, is_full in (
        (lambda x, _: otxp.soft_sort(x), False),
        (lambda x, e: otxp.soft_sort(x, eps=e), True),
    ):
        traced = jax.jit(fn).trace(on_jax(x), 0.01)
        assert (f"[{N},{N}]" in str(traced.jaxpr)) == is_full
        on_jax.close(traced.lower().compile()(on_jax(x), 0.01), expected, 1e-5)


def test_many_tied_values_converge_in_float32():
    n = 300_000
    ranks = otxp.soft_rank(np.float32(np.arange(n) % 2))
    np.testing.assert_allclose(ranks[:2] / n, [0.25, 0.75], atol=2e-3)
