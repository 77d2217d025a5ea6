import numpy as np
import pytest

import otxp

T = np.linspace(0, 1, 60)
COST = (T[:, None] - T) ** 2


def gaussian(mean, variance):
    density = np.exp(-((T - mean) ** 2) / (2 * variance))
    return density / density.sum()


@pytest.mark.parametrize("debias", [True, False])
def test_gaussians(xp, debias):
    """Of equal variances, debiasing keeps the variance; without it, eps / 2 is added."""
    measures, eps = [gaussian(0.25, 0.002), 5 * gaussian(0.75, 0.002)], 0.002
    result = otxp.barycenter(
        otxp.Grid(T), xp(measures), weights=[[3, 1], [0, 1]], eps=eps, debias=debias
    )
    variance = 0.002 + (0 if debias else eps / 2)
    xp.close(result, [gaussian(0.375, variance), gaussian(0.75, variance)], 30 * xp.tol)


@pytest.mark.parametrize("debias", [True, False])
def test_against_pot(debias):
    ot = pytest.importorskip("ot")
    measures, weights = np.array([gaussian(0.3, 0.01), gaussian(0.6, 0.003)]), np.array([0.4, 0.6])
    # Its default method starts from an unweighted mean, and so answers another problem.
    solver = ot.bregman.barycenter_debiased if debias else ot.bregman.barycenter
    theirs = solver(
        measures.T, COST, 0.003, weights, "sinkhorn_log", stopThr=1e-12, numItermax=5000, warn=False
    )
    for options in ({}, {"iters": 400}):
        ours = otxp.barycenter(COST, measures, weights=weights, eps=0.003, debias=debias, **options)
        # The debiased problem hardly determines detail finer than the kernel.
        blur = np.exp(-COST / 0.003) if debias else np.eye(60)
        np.testing.assert_allclose(blur @ ours, blur @ theirs, atol=2e-5)


def test_an_image_keeps_its_shape():
    corners = np.zeros((2, 5, 7))
    corners[0, 0, 0] = corners[1, 4, 6] = 1
    result = otxp.barycenter(otxp.Grid(np.arange(5), np.arange(7)), corners, eps=0.1)
    assert result.shape == (5, 7)
    assert result[2, 3] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("debias", [True, False])
def test_gaussians_on_a_grid_that_starts_from_a_coarser_one(debias):
    t, eps = np.linspace(0, 1, 96), 0.002

    def blob(x, y, variance):
        density = np.exp(-((t[:, None] - x) ** 2 + (t - y) ** 2) / (2 * variance))
        return density / density.sum()

    measures = [blob(0.3, 0.4, 0.003), blob(0.7, 0.6, 0.003)]
    result = otxp.barycenter(
        otxp.Grid(t, t), measures, weights=[[3, 1], [1, 1]], eps=eps, debias=debias, tol=1e-5
    )
    variance = 0.003 + (0 if debias else eps / 2)
    expected = blob(0.4, 0.45, variance), blob(0.5, 0.5, variance)
    assert np.abs(result - expected).sum(axis=(1, 2)).max() < 1e-4


def test_failures_are_loud():
    measures = np.array([gaussian(0.3, 0.01), gaussian(0.6, 0.003)])
    with pytest.warns(otxp.ConvergenceWarning, match="max_iter"):
        otxp.barycenter(COST, measures, max_iter=2)
    with pytest.raises(ValueError, match="symmetric"):
        otxp.barycenter(COST + T, measures)
    with pytest.raises(ValueError, match="there are 2 measures"):
        otxp.barycenter(COST, measures, weights=[1, 1, 1])
    with pytest.raises(ValueError, match=r"measures\[1\] sums to 0"):
        otxp.barycenter(COST, measures * [[1], [0]])
    with pytest.raises(ValueError, match="measures has shape"):
        otxp.barycenter(COST, measures[0])
    with pytest.raises(ValueError, match=r"measures .* 59 .* 60 x 60"):
        otxp.barycenter(COST, measures[:, 1:])
    with pytest.raises(otxp.InfeasibleError):
        otxp.barycenter([[0, 1], [np.inf, np.inf]], np.eye(2), debias=False)


@pytest.mark.parametrize("cost", [COST + 10, -2 * np.outer(T, T)], ids=["offset", "inner product"])
def test_debiasing_cancels_a_diagonal(cost):
    measures = [gaussian(0.25, 0.002), gaussian(0.75, 0.002), np.nan * T]
    result = otxp.barycenter(cost, measures, weights=[1, 1, 0], eps=0.002)
    np.testing.assert_allclose(result, gaussian(0.5, 0.002), atol=1e-4)


def test_equal_diracs_with_the_default_eps():
    assert otxp.barycenter(otxp.Grid(np.arange(5) / 100), np.eye(5)[[2, 2]])[2] > 0.999
