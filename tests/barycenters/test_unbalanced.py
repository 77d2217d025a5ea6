"""Barycenters with rho, against POT, closed forms and plain iterations in long double."""

import functools
import itertools

import numpy as np
import pytest
from finite import differences
from soak.references.barycenter import relaxed_iterates

import otxp

T = np.linspace(0, 1, 40)
COST = (T[:, None] - T) ** 2
BUMPS = np.stack([m * np.exp(-((T - c) ** 2) / s) for m, c, s in [(1, 0.2, 0.02), (3, 0.6, 0.03)]])
SHARES = np.array([0.7, 0.3])


def plainly(cost, measures, weights, eps, debias, rho, steps=200):
    arrays = (np.asarray(x, np.longdouble) for x in (cost, measures, weights, eps))
    return next(itertools.islice(relaxed_iterates(*arrays, debias, rho), steps, None))[0]


@pytest.mark.long_compile
def test_a_padded_batch_against_pot(xp):
    ot = pytest.importorskip("ot")
    rhos, padded = [0.003, 0.1, 1], np.vstack([BUMPS, np.nan * T])
    options = {"weights": SHARES, "stopThr": 1e-12, "numItermax": 5000}
    theirs = [ot.unbalanced.barycenter_unbalanced(BUMPS.T, COST, 0.01, x, **options) for x in rhos]
    ours = otxp.barycenter(
        otxp.Grid(T), xp(padded), weights=[7, 3, 0], eps=0.01, rho=xp(rhos), debias=False
    )
    xp.close(ours, theirs, 30 * xp.tol)


def test_the_debiased_one_minimises_the_mean_divergence(on_torch):
    options = {"eps": 4e-4, "rho": 0.05, "tol": 1e-9}
    cost, measures = on_torch(COST), on_torch(BUMPS + 0.1)
    found = otxp.barycenter(cost, measures, weights=SHARES, **options)

    def slope(q):
        def mean(q):
            return otxp.sinkhorn_divergence(cost, measures, q, **options) @ on_torch(SHARES)

        return np.abs(on_torch.numpy(on_torch.grad(mean, q)[0])).max()

    assert slope(on_torch.numpy(found)) < 1e-5 * slope(SHARES @ BUMPS + 0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("debias", [True, False])
def test_a_huge_rho_gives_a_balanced_barycenter(dtype, debias):
    """Each plan's mass is then the geometric mean of its two sides' masses."""
    roots, options = SHARES * BUMPS.sum(1) ** 0.5, {"eps": 5e-4, "debias": debias}
    expected = roots.sum() ** 2 * otxp.barycenter(COST, BUMPS, weights=roots, **options)
    found = otxp.barycenter(COST.astype(dtype), BUMPS, weights=SHARES, rho=1e8, **options)
    assert np.abs(found - expected).sum() < (3e-3 if dtype == np.float32 else 1e-4) * expected.sum()


@pytest.mark.parametrize("mass", [1e-25, 1, 1e25])
def test_mass_that_cannot_move_has_the_hellinger_mean(mass):
    cost = np.where(np.eye(3), 0, np.inf).astype(np.float32)
    found = otxp.barycenter(cost, mass * np.array([[4, 0, 1], [16, 0, 0]]), eps=0.1, rho=1)
    # Without a choice of plans, the divergence compares the powers (rho + eps) / (2 rho + eps).
    power = 1.1 / 2.1
    expected = np.array([(4**power + 16**power) / 2, 0, 1 / 2]) ** (1 / power)
    np.testing.assert_allclose(found / mass, expected, atol=3e-3)


@pytest.mark.parametrize("offset", [-2.0, 2.0])
def test_a_constant_in_the_cost_scales_the_mass(offset):
    options = {"eps": 0.01, "rho": 0.1, "debias": False}
    expected = otxp.barycenter(COST, BUMPS, **options)
    found = otxp.barycenter(np.float32(COST + offset), BUMPS, **options)
    np.testing.assert_allclose(found * np.exp(offset / 0.11), expected, atol=1e-3)


@pytest.mark.parametrize("rho", [1, 1e2, 1e4])
def test_the_masses_are_found_in_few_iterations(rho):
    """Plain iterations would take several times rho / eps. A miss warns, which fails the test."""
    measures = np.vstack([BUMPS, T**8])
    otxp.barycenter(COST, measures, eps=2e-4, rho=rho, debias=False, max_iter=1000)


CELLS = np.array([0, 0.8, 2, 2.9, 4])
SQUARES = (CELLS[:, None] - CELLS) ** 2
MEASURES = np.array([[3, 1, 0.1, 2, 1], [1, 1, 2, 0.5, 9], [0.1, 0.3, 0.1, 0.2, 0.2]])
ARGUMENTS = MEASURES, np.array([1, 2, 3.0]), 0.5, 1.5, 1.0
PROBE = np.sin(np.arange(1.0, 6) ** 2)


@functools.cache
def expected_gradients(debias):
    def loss(measures, weights, eps, rho, factor):
        return plainly(factor**2 * SQUARES, measures, weights, eps, debias, rho) @ PROBE

    arguments = [np.array(x) for x in ARGUMENTS]
    return [differences(loss, arguments, i) for i in range(5)]


@pytest.mark.parametrize(("form", "iters"), [("dense", None), ("grid", None), ("dense", 80)])
@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.long_compile("True-dense-None")
def test_gradients(ad64, form, iters, debias):
    def loss(measures, weights, eps, rho, factor):
        cost = factor**2 * ad64(SQUARES) if form == "dense" else otxp.Grid(factor * ad64(CELLS))
        options = {"eps": eps, "rho": rho, "debias": debias, "iters": iters}
        return otxp.barycenter(cost, measures, weights=weights, **options) @ ad64(PROBE)

    if ad64.library == "jax":
        loss = pytest.importorskip("jax").jit(loss)
    for ours, theirs in zip(ad64.grad(loss, *ARGUMENTS), expected_gradients(debias), strict=True):
        ad64.close(ours, theirs, 3e-5)


@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.parametrize("rho", [0.05, 3])
def test_a_system_too_large_for_its_matrix(on_torch, debias, rho):
    measures, direction = np.random.default_rng(0).random((2, 60, 5)) + 0.01

    def loss(x):
        return otxp.barycenter(SQUARES, x, eps=0.5, rho=rho, debias=debias) @ on_torch(PROBE)

    def reference(t):
        return plainly(SQUARES, measures + t * direction, np.ones(60), 0.5, debias, rho) @ PROBE

    gradient = on_torch.numpy(on_torch.grad(loss, measures)[0])
    assert np.sum(gradient * direction) == pytest.approx(
        differences(reference, [np.array(0.0)], 0), rel=1e-4
    )


def test_bad_input():
    for error, match, options in [
        (TypeError, "rho is a tuple", {"rho": (1, 2)}),
        (ValueError, "rho is -1", {"rho": -1}),
        (ValueError, r"rho\[1\] is inf", {"rho": [1, np.inf]}),
        (ValueError, "rho needs a positive eps", {"rho": 1, "eps": 0}),
    ]:
        with pytest.raises(error, match=match):
            otxp.barycenter(COST, BUMPS, **options)
    assert otxp.barycenter(COST, BUMPS, rho=np.inf).sum() == pytest.approx(1)
