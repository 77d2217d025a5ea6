"""The barycenter of Gaussians, against POT, closed forms and finite differences."""

import functools
import importlib

import numpy as np
import pytest
from finite import differences
from soak.references.barycenter import gaussian

import otxp
from otxp._barycenters import gaussian as solver

_rng = np.random.default_rng(0)
MEANS, FACTORS = _rng.normal(size=(3, 3)), _rng.normal(size=(3, 3, 3))
COVARIANCES, WEIGHTS = FACTORS @ FACTORS.mT, np.array([0.2, 0.3, 0.5])
PROBE = _rng.normal(size=(3, 3))
# The second has rank 2, and the third rank 1.
SINGULAR = FACTORS * np.triu(np.ones((3, 3)))[:, None, ::-1]


def covariance_of(covariances, weights=None):
    return otxp.gaussian_barycenter(np.zeros(covariances.shape[:-1]), covariances, weights=weights)[
        1
    ]


@pytest.mark.long_compile
def test_a_padded_batch_against_pot(xp):
    ot = pytest.importorskip("ot")
    weights = np.array([WEIGHTS, [0.5, 0, 0.5]])
    theirs = [
        ot.gaussian.bures_wasserstein_barycenter(MEANS, COVARIANCES, w, eps=1e-12) for w in weights
    ]
    means = np.vstack([MEANS, [np.nan] * 3, [0] * 3])
    covariances = np.vstack([COVARIANCES, [np.inf + PROBE, -np.eye(3)]])
    ours = otxp.gaussian_barycenter(
        xp(means), xp(covariances), weights=np.pad(2 * weights, ((0, 0), (0, 2)))
    )
    for found, expected in zip(ours, zip(*theirs, strict=True), strict=True):
        xp.close(found, expected, 1e-5 if xp.single else 1e-8)


def test_some_singular_covariances():
    found = covariance_of(SINGULAR @ SINGULAR.mT, WEIGHTS)
    np.testing.assert_allclose(found, gaussian(SINGULAR, WEIGHTS), atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_gaussians_on_lines(seed):
    """If their directions have acute angles, the mean of those is the barycenter's direction."""
    lines = np.random.default_rng(seed).random((3, 5))
    found = covariance_of(lines[:, :, None] * lines[:, None], WEIGHTS)
    np.testing.assert_allclose(found, np.outer(*[WEIGHTS @ lines] * 2), atol=1e-8)


def test_three_lines_at_equal_angles_have_a_round_barycenter():
    """Any line has the lesser variance 4 / 9."""
    angles = np.arange(3) * np.pi / 3
    lines = np.stack([np.cos(angles), np.sin(angles)], -1)
    assert np.trace(covariance_of(lines[:, :, None] * lines[:, None])) == pytest.approx(1 / 2)


def test_points():
    np.testing.assert_array_equal(covariance_of(np.zeros((2, 3, 3))), np.zeros((3, 3)))


@pytest.mark.parametrize("units", [[1e-8, 1, 1e8], [1e-100] * 3, [1e100] * 3])
def test_the_mean_of_two_lies_on_their_geodesic_in_any_units(units):
    scale = np.outer(units, units)
    A, B = COVARIANCES[:2] * scale
    half = (np.eye(3) + otxp.gaussian_transport(MEANS[0], A, MEANS[0], B).matrix) / 2
    found = covariance_of(np.stack([A, B]))
    np.testing.assert_allclose(found / scale, half.T @ A @ half / scale, atol=1e-7)


@functools.cache
def expected_gradients(singular):
    def loss(factors, weights):
        return np.sum((gaussian(factors, weights) + weights @ MEANS / weights.sum()) * PROBE)

    arguments = SINGULAR if singular else FACTORS, WEIGHTS
    return [differences(loss, arguments, i, 1e-5) for i in range(2)]


@pytest.mark.parametrize("singular", [True, False])
@pytest.mark.long_compile("True")
def test_gradients(ad, singular):
    def loss(factors, weights):
        found = otxp.gaussian_barycenter(MEANS, factors @ factors.mT, weights=weights)
        return ((found[0] + found[1]) * ad(PROBE)).sum()

    if ad.library == "jax":
        loss = pytest.importorskip("jax").jit(loss)
    found = ad.grad(loss, SINGULAR if singular else FACTORS, WEIGHTS)
    for ours, theirs in zip(found, expected_gradients(singular), strict=True):
        ad.close(ours, theirs, 30 * ad.tol)


def test_gradients_at_equal_eigenvalues_and_a_weight_of_zero(on_torch):
    """On a line, the deviation is the mean of the deviations."""
    covariances = np.array([1, 9, 25, np.nan])[:, None, None] * np.eye(2)

    def trace(covariances, weights):
        return covariance_of(covariances, weights).trace()

    found = on_torch.grad(trace, covariances, [0.5, 0.5, 0, 0])
    on_torch.close(found[0], np.array([1, 1 / 3, 0, 0])[:, None, None] * np.eye(2))
    on_torch.close(found[1], [-8, 8, 24, 0])


def test_derivatives_that_are_refused(on_torch):
    singular = (SINGULAR @ SINGULAR.mT)[1:]
    with pytest.raises(ValueError, match="are singular"):
        on_torch.grad(lambda x: covariance_of(x).sum(), singular)
    (found,) = on_torch.grad(lambda x: otxp.gaussian_barycenter(x, singular)[0].sum(), MEANS[1:])
    on_torch.close(found, np.full((2, 3), 0.5))
    grad = importlib.import_module("torch.func").grad
    first = grad(lambda weights: covariance_of(COVARIANCES, weights).sum())
    with pytest.raises(NotImplementedError, match="only a first"):
        grad(lambda weights: first(weights)[0])(on_torch(WEIGHTS))


def test_too_few_steps_warn(monkeypatch):
    monkeypatch.setattr(solver, "MAX_ITER", 2)
    with pytest.warns(otxp.ConvergenceWarning, match="still moves"):
        covariance_of(COVARIANCES)


def test_bad_input():
    for match, means, covariances, weights in [
        ("means has shape", MEANS[0], COVARIANCES[0], None),
        ("means has shape", MEANS, COVARIANCES[:2], None),
        (r"means\[0, 0\] is nan", np.nan * MEANS, COVARIANCES, None),
        (r"covariances\[0, 0, 1\] .* symmetric", MEANS, FACTORS, None),
        (r"covariances\[0\] has the eigenvalue", MEANS, -COVARIANCES, None),
        ("there are 3 means", MEANS, COVARIANCES, [1, 1]),
        (r"weights\[1\] is -1", MEANS, COVARIANCES, [1, -1, 1]),
    ]:
        with pytest.raises(ValueError, match=match):
            otxp.gaussian_barycenter(means, covariances, weights=weights)


@pytest.mark.long_compile
def test_a_traced_batch_marks_its_bad_problems(on_jax):
    import jax

    solve = jax.jit(jax.vmap(lambda x: otxp.gaussian_barycenter(MEANS, x, weights=WEIGHTS)))
    means, covariances = map(on_jax.numpy, solve(on_jax([COVARIANCES, -COVARIANCES])))
    np.testing.assert_allclose(means, [WEIGHTS @ MEANS, np.nan * WEIGHTS])
    np.testing.assert_allclose(covariances, [gaussian(FACTORS, WEIGHTS), np.nan * PROBE], atol=1e-8)
