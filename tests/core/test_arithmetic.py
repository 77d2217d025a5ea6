"""The guarded arithmetic that all solvers share."""

from decimal import Decimal

import numpy as np
import pytest

import otxp
from otxp._core.arithmetic import soft_minimum


@pytest.mark.parametrize("temperature", [1e-6, 1.0, 1e12])
def test_a_soft_minimum_keeps_its_digits_at_any_temperature(temperature):
    values, shares = np.float32([0.3, -1.5, 2.0, -9.0]), np.float32([0.25, 0.5, 0.25, 0])
    T = Decimal(temperature)
    pairs = zip(values[:3].tolist(), shares[:3].tolist(), strict=True)
    expected = -1.5 - float(
        T * sum(Decimal(w) * (-Decimal(x + 1.5) / T).exp() for x, w in pairs).ln()
    )
    with np.errstate(all="ignore"):
        found = soft_minimum(values, shares, np.float32([temperature]))
    assert found[0] == pytest.approx(expected, abs=4 * 2.0**-23)  # Four ulps.


def test_cheap_costs_at_a_zero_weight_leave_the_gradient_for_the_weights_finite():
    """In float32, the exp of their exponent is finite, but its products would not be."""
    torch = pytest.importorskip("torch")
    cost = np.random.default_rng(0).random((4, 5)).astype(np.float32)
    cost[0] -= 8.5
    cost[:, 0] -= 8.5
    b = np.array([0, 0.25, 0.25, 0.25, 0.25])

    def gradient(cost, a, b):
        a = torch.tensor(a, requires_grad=True)
        solution = otxp.sinkhorn(torch.from_numpy(cost), a, b, eps=0.05, rho=0.05, iters=3)
        return torch.autograd.grad(1e3 * (solution.value + solution.plan.square().sum()), a)[0]

    padded = gradient(cost, [0, 0.3, 0.3, 0.4], b)
    assert padded.isfinite().all()
    np.testing.assert_allclose(padded[1:], gradient(cost[1:, 1:], [0.3, 0.3, 0.4], b[1:]), 1e-4)
