import contextlib
import functools
import importlib
import itertools

import numpy as np
import pytest
from soak.references.barycenter import iterates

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


def test_light_tails_do_not_slow_a_debiased_solve():
    """Steps that are shortened to suit the tails need twice this max_iter. A miss warns."""
    t = np.linspace(0, 1, 100)
    measures = np.exp(-((t - [[0.2], [0.6], [0.8]]) ** 2) / [[0.005], [0.013], [0.002]])
    otxp.barycenter((t[:, None] - t) ** 2, measures, eps=1e-4, tol=1e-10, max_iter=250)


def test_failures_warn_or_raise():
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


AXES = np.arange(2.0), 0.9 * np.arange(3.0)
CELLS = np.stack([x.ravel() for x in np.meshgrid(*AXES, indexing="ij")], -1)
SQUARES = ((CELLS[:, None] - CELLS) ** 2).sum(-1)
# Each form of SQUARES, stretched by a factor.
FORMS = {
    "dense": lambda xp, factor: factor**2 * xp(SQUARES),
    "cloud": lambda xp, factor: otxp.PointCloud(factor * xp(CELLS), factor * xp(CELLS)),
    "streamed": lambda xp, factor: otxp.PointCloud(*[factor * xp(CELLS)] * 2, stream=True),
    "grid": lambda xp, factor: otxp.Grid(*(factor * xp(axis) for axis in AXES)),
}
MEASURES = np.array([[3, 1, 0, 2, 1, 1], [1, 1, 2, 0, 1, 4], [1, 3, 1, 2, 2, 1.0]])
WEIGHTS = np.array([[1, 2, 3], [2, 0, 1.0]])
PROBE = np.sin(np.arange(1.0, 61) ** 2)


def plainly(cost, measures, weights, eps, debias, steps=300):
    """The reference's histogram after many steps, in long double."""
    arrays = (np.asarray(x, np.longdouble) for x in (cost, measures, weights, eps))
    return next(itertools.islice(iterates(*arrays, debias), steps, None))[0]


def slopes(fn, *args, h=1e-9):
    """Forward differences for every entry, since some are 0 and cannot fall."""
    args = [np.asarray(x, np.longdouble) for x in args]
    here, found = fn(*args), [np.zeros(x.shape) for x in args]
    for k, x in enumerate(args):
        for index in np.ndindex(x.shape):
            moved = x.copy()
            moved[index] += h
            found[k][index] = (fn(*args[:k], moved, *args[k + 1 :]) - here) / h
    return found


@functools.cache
def expected_gradients(debias):
    def loss(measures, weights, eps, factor):
        histograms = [plainly(factor**2 * SQUARES, measures, w, eps, debias, 150) for w in weights]
        return np.ravel(histograms) @ PROBE[:12]

    return slopes(loss, MEASURES, WEIGHTS, 0.5, 1.0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.long_compile("True-dense")
def test_converged_gradients(ad, form, debias):
    """In a batch, with zeros in the measures and a weight of 0."""

    def loss(measures, weights, eps, factor):
        measures = measures.reshape(3, 2, 3) if form == "grid" else measures
        cost = FORMS[form](ad, factor)
        found = otxp.barycenter(cost, measures, weights=weights, eps=eps, debias=debias)
        return (found.reshape(12) * ad(PROBE[:12])).sum()

    if ad.library == "jax":
        loss = pytest.importorskip("jax").jit(loss)
    narrow = debias and ad.library == "jax" and ad.single
    with pytest.warns(otxp.ConvergenceWarning, match="x64") if narrow else contextlib.nullcontext():
        found = ad.grad(loss, MEASURES, WEIGHTS, 0.5, 1.0)
    for ours, theirs in zip(found, expected_gradients(debias), strict=True):
        ad.close(ours, theirs, 10 * ad.tol)


@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.long_compile
def test_mapped_tangents(on_jax, debias):
    import jax

    def rate(weights):
        def solve(measures):
            return otxp.barycenter(SQUARES, measures, weights=weights, eps=0.5, debias=debias)

        return jax.jvp(solve, (on_jax(MEASURES),), (on_jax(direction),))[1]

    direction = 1 + PROBE[:18].reshape(3, 6)
    found = on_jax.numpy(jax.jit(jax.vmap(rate))(on_jax(WEIGHTS)))
    expected = np.sum(expected_gradients(debias)[0] * direction)
    assert found.ravel() @ PROBE[:12] == pytest.approx(expected, abs=1e-5)


def test_mapped_gradients(on_torch):
    import torch

    def loss(weights, probe):
        return otxp.barycenter(SQUARES, MEASURES, weights=weights, eps=0.5) @ probe

    found = torch.vmap(torch.func.grad(loss))(on_torch(WEIGHTS), on_torch(PROBE[:12].reshape(2, 6)))
    on_torch.close(found, expected_gradients(True)[1], 1e-5)


@pytest.mark.parametrize("debias", [True, False])
def test_a_system_too_large_for_its_matrix(on_torch, debias):
    measures = 1 + np.random.default_rng(0).random((50, 6))
    direction = np.random.default_rng(1).normal(size=measures.shape)

    def loss(x):
        return otxp.barycenter(SQUARES, x, eps=0.5, debias=debias) @ on_torch(PROBE[:6])

    def reference(t):
        return plainly(SQUARES, measures + t * direction, np.ones(50), 0.5, debias) @ PROBE[:6]

    gradient = on_torch.numpy(on_torch.grad(loss, measures)[0])
    assert np.sum(gradient * direction) == pytest.approx(slopes(reference, 0.0)[0], rel=1e-4)


@pytest.mark.long_compile
def test_the_gradient_far_from_a_measures_mass(ad):
    """Mass added there goes to cells whose own is below what float32 can hold beside the rest."""
    t, measures = np.arange(12.0), np.zeros((2, 12))
    measures[0, :2], measures[1, 3:6] = 1, 1
    cost = (t[:, None] - t) ** 2
    options = {"eps": 0.6, "debias": False, "warn": False}
    (found,) = ad.grad(lambda x: otxp.barycenter(cost, x, **options) @ ad(PROBE[:12]), measures)
    # No real step is small beside the mass of those cells, so this takes an imaginary one.
    kernel, v = np.exp(-cost / 0.6), np.ones((24, 2, 12))
    for x in measures, measures + 1e-150j * np.eye(24).reshape(v.shape):
        for _ in range(300):
            reached = (x / x.sum(-1, keepdims=True) / (v @ kernel)) @ kernel
            histograms = np.sqrt(reached.prod(-2, keepdims=True))
            v = histograms / reached
    ad.close(found, 1e150 * (histograms.imag @ PROBE[:12]).reshape(2, 12), 10 * ad.tol)


def test_debiased_gradients_in_float32(on_torch):
    """The slope for eps is a thousandth of the terms in it."""
    t = np.linspace(0, 1, 20)
    measures, probe = 0.1 + np.random.default_rng(3).random((3, 20)), np.sin(5 * t)
    cost = (t[:, None] - t) ** 2

    def reference(eps):
        return plainly(cost, measures, np.ones(3), eps, True, 3000) @ probe

    eps = on_torch(0.004, "float32").requires_grad_()
    (otxp.barycenter(cost, measures, eps=eps).double() @ on_torch(probe)).backward()
    assert float(eps.grad) == pytest.approx(slopes(reference, 0.004)[0], rel=1e-4)


def test_padding_gets_no_gradient(on_torch):
    def loss(measures, weights):
        return otxp.barycenter(SQUARES, measures, weights=weights, eps=0.5) @ on_torch(PROBE[6:12])

    padded = np.where(WEIGHTS[1, :, None] > 0, MEASURES, np.nan)
    for_measures, for_weights = on_torch.grad(loss, padded, WEIGHTS[1])
    on_torch.close(for_measures[1], np.zeros(6), 0)
    on_torch.close(for_weights, expected_gradients(True)[1][1] * [1, 0, 1], 1e-5)


def test_the_tape_does_not_grow_with_the_iterations(on_torch):
    import torch

    def saved(tol):
        sizes, measures = [], on_torch(MEASURES).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            otxp.barycenter(SQUARES, measures, eps=0.5, tol=tol, debias=False)[0].backward()
        return sum(sizes)

    assert 0 < saved(1e-2) == saved(1e-12)


NARROW = [gaussian(0.3, 0.002), gaussian(0.4, 0.001)]


@pytest.mark.parametrize(
    ("match", "measures", "options"),
    [
        ("finer than the blur", [gaussian(0.3, 0.01), gaussian(0.6, 0.01)], {"eps": 0.01}),
        ("a measure that are 0", np.eye(60)[[10, 30]], {"eps": 1e-4}),
        ("or below tol", NARROW, {"eps": 4e-4}),
        ("or below tol", NARROW, {"eps": 4e-4, "debias": False}),
        ("split the points into groups", np.ones((2, 60)), {"eps": 5e-6, "debias": False}),
    ],
    ids=["detail", "empty", "light", "light and blurred", "blocks"],
)
def test_an_inexact_derivative_warns(on_torch, match, measures, options):
    measures = on_torch(measures).requires_grad_()
    found = otxp.barycenter(COST, measures, max_iter=1500, **options)
    with pytest.warns(otxp.ConvergenceWarning) as caught:
        found.backward(on_torch(PROBE))
    assert any(match in str(warning.message) for warning in caught)


def test_a_linear_solve_that_stops_short_warns(on_torch):
    measures = on_torch(1 + np.random.default_rng(0).random((5, 60))).requires_grad_()
    with pytest.warns(otxp.ConvergenceWarning, match="stopped at error"):
        found = otxp.barycenter(COST, measures, debias=False, max_iter=3)
    with pytest.warns(otxp.ConvergenceWarning) as caught:
        found.backward(on_torch(PROBE))
    for match in "linear solve", "nearly empty cells have not converged":
        assert any(match in str(warning.message) for warning in caught)


def test_an_unsettled_measure_without_weight_warns(on_torch):
    weights = on_torch([1, 0]).requires_grad_()
    measures = [gaussian(0.3, 0.01), gaussian(0.6, 0.003)]
    found = otxp.barycenter(COST, measures, weights=weights, eps=0.02, debias=False, max_iter=5)
    with pytest.warns(otxp.ConvergenceWarning, match="little or no weight"):
        found.backward(on_torch(PROBE))


@pytest.mark.long_compile
def test_only_iters_has_second_derivatives(ad64):
    def first(weights):
        return otxp.barycenter(SQUARES, MEASURES, weights=weights, eps=0.5)[0]

    grad = importlib.import_module({"torch": "torch.func"}.get(ad64.library, "jax")).grad
    with pytest.raises(NotImplementedError, match="iters="):
        grad(lambda weights: grad(first)(weights)[0])(ad64(WEIGHTS[0]))
