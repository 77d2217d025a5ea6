"""Costs that are stored as a matrix."""

import numpy as np
from reference import marginal_error

import otxp


def test_the_column_sums_of_a_tall_float32_matrix_keep_their_digits(monkeypatch):
    """Equal terms are all rounded the same way, so one long sum would drift by several tol."""
    monkeypatch.setenv("OTXP_KERNELS", "none")
    n, m = 200_000, 3
    cost = np.tile(np.random.default_rng(0).random((4, m)), (n // 4, 1)).astype(np.float32)
    solution = otxp.sinkhorn(cost, eps=0.5)
    assert marginal_error(solution.plan, np.full(n, 1 / n), np.full(m, 1 / m)) <= 1e-4
