"""Derivatives of `gromov_wasserstein` against differences, and its life under `jit` and `vmap`."""

import numpy as np
import pytest
from backends import assert_same_plan

import otxp
from otxp import PointCloud, gromov_wasserstein

RNG = np.random.default_rng(0)
X, Y = RNG.exponential(size=(6, 2)) * (0.8, 0.4), RNG.exponential(size=(7, 3)) * 0.5
A, B = RNG.uniform(1, 2, 6), RNG.uniform(1, 2, 7)
CX, CY = (np.abs(p[:, :1] - p[:, 0]) + 0.3 * RNG.random((len(p),) * 2) for p in (X, Y))
COST = RNG.random((6, 7))


def solve(cx, cy, a, b, **options):
    return gromov_wasserstein(cx, cy, 2 * a / a.sum(), 2 * b / b.sum(), tol=1e-9, **options)


def streamed(x):
    return PointCloud(x, stream=True)


# A function, and the arrays that it is differentiated for.
VARIANTS = {
    "matrices": (
        lambda cx, cy, a, b, cost, alpha, eps: solve(cx, cy, a, b, cost=cost, alpha=alpha, eps=eps),
        (CX, CY, A, B, COST, 0.6, 0.2),
    ),
    "exact": (lambda cx, cy, a, b: solve(cx, cy, a, b, eps=0), (CX, CY, A, B)),
    "from a start": (
        lambda cx, cy: solve(cx, cy, A, B, eps=0, init=solve(cx, cy, A, B, eps=0.3)),
        (CX, CY),
    ),
    "exact clouds": (
        lambda x, y, a, b: solve(streamed(x), streamed(y), a, b, eps=0),
        (X, Y, A, B),
    ),
    "streamed": (
        lambda x, y, a, b, u: solve(
            streamed(x), streamed(y), a, b, eps=1.0, cost=PointCloud(u, Y[::-1, :2].copy())
        ),
        (X, Y, A, B, X[::-1].copy()),
    ),
    "mixed": (
        lambda x, y, a, b: solve(PointCloud(x), PointCloud(y, metric="euclidean"), a, b, eps=1.0),
        (X, Y, A, B),
    ),
    "unbalanced": (
        lambda x, y, a, b, rho: gromov_wasserstein(
            streamed(x), streamed(y), a / 6, b / 5, eps=1.0, rho=rho, tol=1e-9
        ),
        (X, Y, A, B, 3.0),
    ),
}


def check_gradients(ad, name, transform=lambda fn: fn):
    fn, arrays = VARIANTS[name]
    arrays, rng = [np.asarray(x) for x in arrays], np.random.default_rng(1)
    gradients = ad.grad(transform(lambda *given: fn(*given).value), *arrays)
    for k, gradient in enumerate(gradients):
        step = 1e-4 * rng.normal(size=arrays[k].shape)
        up, down = (fn(*arrays[:k], arrays[k] + s * step, *arrays[k + 1 :]).value for s in (1, -1))
        assert np.sum(ad.numpy(gradient) * step) == pytest.approx((up - down) / 2, 1e-4, 2e-8)


@pytest.mark.parametrize("name", VARIANTS)
def test_gradients_in_torch(on_torch, name):
    check_gradients(on_torch, name)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "exact")) for name in VARIANTS]
)
def test_every_variant_under_jit(on_jax, name):
    import jax

    check_gradients(on_jax, name, jax.jit)


def test_junk_at_a_zero_weight_gets_no_gradient(on_torch):
    a = np.append(A / A.sum(), 0)
    padded = np.pad(CX, (0, 1), constant_values=np.nan), np.vstack([X, [np.inf, 1e200]])
    for given, space in zip(padded, (lambda x: x, streamed), strict=True):

        def value(x, a, space=space):
            other = streamed(Y) if space is streamed else CY
            return gromov_wasserstein(space(x), other, a, eps=0.5).value

        whole, for_weights = map(on_torch.numpy, on_torch.grad(value, given, a))
        part = on_torch.numpy(on_torch.grad(value, given[:6, :6], a[:6])[0])
        np.testing.assert_allclose(whole[:6, :6], part, atol=1e-5)
        assert not whole[6].any()
        assert np.isfinite(for_weights).all()


@pytest.mark.parametrize(
    "read",
    [
        lambda s: s.plan[0, 0],
        lambda s: s.value_quadratic,
        lambda s: s.f[0],
        lambda s: s.project(Y)[0, 0],
        lambda s: s.top_k(1)[1][0, 0],
    ],
)
def test_other_derivatives_are_refused(on_torch, read):
    with pytest.raises(NotImplementedError, match="Only the attribute value"):
        on_torch.grad(lambda cx: read(gromov_wasserstein(cx, CY, eps=0.3)), CX)


def test_a_second_derivative_is_refused(on_torch):
    import torch

    cx = on_torch(CX).requires_grad_()
    (first,) = torch.autograd.grad(gromov_wasserstein(cx, CY).value, cx, create_graph=True)
    with pytest.raises(NotImplementedError, match="only once"):
        first.sum().backward()


def test_a_constant_plan_passes_the_derivative_of_its_operand(on_torch):
    solution = gromov_wasserstein(on_torch(CX), CY)
    (found,) = on_torch.grad(lambda v: solution.apply(v).sum(), B)
    on_torch.close(found, np.full(7, 1 / 7))


def test_the_gradient_for_clouds_keeps_no_matrix(on_torch):
    import torch

    x, sizes = on_torch(np.random.default_rng(0).exponential(size=(100, 2))).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        gromov_wasserstein(streamed(x), streamed(x.detach() * 2), tol=1e-2).value.backward()
    assert 0 < max(sizes) <= 100 * 4


@pytest.mark.parametrize("eps", [0.3, 0])
def test_vmap_in_torch(on_torch, eps):
    import torch

    def value(cx):
        return gromov_wasserstein(cx, CY, eps=eps).value

    stack = on_torch([CX, 2 * CX.T])
    gradients, values = torch.func.vmap(torch.func.grad_and_value(value))(stack)
    on_torch.close(values, [value(CX), value(2 * CX.T)])
    on_torch.close(gradients[0], on_torch.numpy(on_torch.grad(value, CX)[0]))


@pytest.mark.long_compile
@pytest.mark.parametrize("eps", [0.3, 0])
def test_vmap_and_bad_values_under_jit(on_jax, eps):
    import jax

    solver = jax.jit(
        jax.vmap(lambda cx, cy: gromov_wasserstein(cx, cy, eps=eps, warn=False), (0, None))
    )
    solution = solver(on_jax([CX, CX + np.diag([0, np.nan, 0, 0, 0, 0])]), PointCloud(on_jax(Y)))
    assert list(solution.converged) == [True, False]
    assert np.isnan(solution.value[1])
    assert_same_plan(solution.plan[0], gromov_wasserstein(CX, PointCloud(Y), eps=eps).plan, 1e-5)
    with pytest.raises(TypeError, match="not convex"):
        otxp.certify(solution)
