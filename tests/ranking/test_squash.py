"""The robust squash, about the median and in units of the interquartile range."""

import numpy as np
import pytest
from reference import entropic, slope
from scipy.special import expit
from scipy.stats import iqr

import otxp


def robust_ranks(x, eps=0.01):
    n, z = len(x), expit((x - np.median(x)) / iqr(x))
    even = np.full(n, 1 / n)
    return (
        n
        * entropic((z[:, None] - np.linspace(0, 1, n)) ** 2, even, even, eps)[0]
        @ np.arange(1, n + 1)
    )


def test_robust_ranks_of_many_values_with_padding_and_their_gradient(on_torch):
    rng = np.random.default_rng(0)
    x, (probe, direction) = rng.standard_cauchy(90), rng.normal(size=(2, 90))

    def ranks(x):
        return otxp.soft_rank(x, weights=np.arange(90) < 82, squash="robust", tol=1e-9)

    on_torch.close(ranks(on_torch(x))[:82], robust_ranks(x[:82]), 1e-5)
    gradient = on_torch.numpy(on_torch.grad(lambda x: ranks(x) @ on_torch(probe), x)[0])
    expected = slope(lambda x: robust_ranks(x[:82]) @ probe[:82], x, direction)
    assert gradient @ direction == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("top", [60, 85, 95])
def test_a_tiny_interquartile_range_leaves_the_gradient_finite(top):
    torch = pytest.importorskip("torch")
    logits = torch.tensor([0.0, 1, 2, 3, 4, 5, top], requires_grad=True)
    (otxp.soft_rank(logits.softmax(0), squash="robust", warn=False) ** 2).sum().backward()
    assert logits.grad.isfinite().all()


def test_at_a_kink_the_gradient_for_weights_is_the_limit_from_one_side():
    """Taking weight from the last value moves all three quartiles off their kinks the same way."""
    torch = pytest.importorskip("torch")

    def gradient(last):
        weights = torch.tensor([1, 1, 1, 1, last], dtype=torch.float64, requires_grad=True)
        ranks = otxp.soft_rank([0.3, 1, -2, 0.5, 4], weights=weights, squash="robust", eps=0.1)
        return torch.autograd.grad(ranks, weights, torch.arange(5.0).double())[0]

    np.testing.assert_allclose(gradient(1), gradient(1 - 1e-7), atol=1e-4)


def test_without_an_interquartile_range_robust_still_ranks():
    ranks = otxp.soft_rank([5, 5, 5, 9, 5, 5, 1, 5, 5], squash="robust", eps=1e-3)
    np.testing.assert_allclose(ranks, [5, 5, 5, 9, 5, 5, 1, 5, 5], atol=1e-3)


def test_a_value_whose_score_overflows_leaves_the_gradient_finite():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1e-30, 2e-30, 3e-30, 4e-30, 5e-30, 6e-30, 1e10], requires_grad=True)
    (otxp.soft_rank(x, squash="robust") ** 2).sum().backward()
    assert x.grad.isfinite().all()
