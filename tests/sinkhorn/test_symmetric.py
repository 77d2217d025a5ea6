"""The transport of a measure to itself, as the divergence uses it."""

import numpy as np
import pytest

import otxp


@pytest.mark.filterwarnings("ignore:rho is so far below")
@pytest.mark.long_compile
def test_the_unbalanced_divergence_of_far_discs(xp):
    t = np.linspace(0, 1, 32)
    a, b = (np.hypot(t[:, None] - c, t - c) <= 0.1 for c in (0.15, 0.85))
    value = otxp.sinkhorn_divergence(
        otxp.Grid(t, t), xp(a / a.sum()), xp(b / b.sum()), eps=0.001, rho=0.01
    )
    xp.close(value, 0.018659, 3e-6)


def test_the_divergence_is_not_negative_before_it_is_clamped(monkeypatch):
    monkeypatch.setattr("otxp._distances.divergence.kept_within", lambda x, low, high: x)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 12, 2))
    y = x + np.logspace(-6, 0, 40)[:, None, None] * rng.normal(size=x.shape)
    for rho in None, 0.5:
        values = otxp.sinkhorn_divergence(otxp.PointCloud(x, y), eps=0.5, rho=rho, tol=1e-12)
        assert np.all(values > 0)


def test_a_divergence_of_plain_steps_keeps_its_digits_at_a_huge_eps(xp):
    """There a plan is a x b, and the divergence the squared distance between the means."""
    cloud = otxp.PointCloud(xp([0, 1]), xp([2, 5]))
    xp.close(otxp.sinkhorn_divergence(cloud, eps=1e9, rho=1, iters=1), 9.0, 1e-3)
