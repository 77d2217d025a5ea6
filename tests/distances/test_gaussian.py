"""Transport between Gaussians against the textbook formula, POT, and finite differences."""

import pickle

import numpy as np
import pytest
from finite import differences
from scipy.linalg import sqrtm

from otxp import gaussian_transport

_rng = np.random.default_rng(0)
MEAN_A, MEAN_B = _rng.normal(size=(2, 3))
L, M = _rng.normal(size=(2, 3, 5))
A, B = L @ L.T, M @ M.T
PROBE = _rng.normal(size=(4, 3))


def textbook(mean_a, cov_a, mean_b, cov_b):
    """The distance, and where the probes go."""
    cov_a, cov_b = (cov_a + cov_a.T) / 2, (cov_b + cov_b.T) / 2
    root = sqrtm(cov_a)
    middle = sqrtm(root @ cov_b @ root)
    square = np.sum((mean_a - mean_b) ** 2) + np.trace(cov_a + cov_b - 2 * middle)
    matrix = np.linalg.inv(root) @ middle @ np.linalg.inv(root)
    return np.sqrt(square), (PROBE - mean_a) @ matrix + mean_b


def by_factors(left, right):
    """The distance between centred Gaussians of any ranks, from the nuclear norm."""
    return np.sqrt(np.sum(left**2) + np.sum(right**2) - 2 * np.linalg.norm(left.T @ right, "nuc"))


def between(cov_a, cov_b):
    zero = np.zeros(cov_a.shape[-1])
    return gaussian_transport(zero, cov_a, zero, cov_b)


def test_a_batch_against_the_textbook(xp):
    covs = np.stack([A, np.eye(3), B])
    found = gaussian_transport(xp(MEAN_A), xp(covs), xp(MEAN_B), xp(B))
    distances, images = zip(*(textbook(MEAN_A, cov, MEAN_B, B) for cov in covs), strict=True)
    xp.close(found.distance, distances)
    xp.close(xp(PROBE) @ found.matrix + found.offset[:, None, :], images)
    assert xp.numpy(found.has_map).tolist() == [True] * 3


def test_against_pot():
    ot = pytest.importorskip("ot")
    found, args = gaussian_transport(MEAN_A, A, MEAN_B, B), (MEAN_A, MEAN_B, A, B)
    matrix, offset = ot.gaussian.bures_wasserstein_mapping(*args)
    assert found.distance == pytest.approx(ot.gaussian.bures_wasserstein_distance(*args))
    np.testing.assert_allclose(found.matrix, matrix, atol=1e-10)
    np.testing.assert_allclose(found.offset, offset, atol=1e-10)


def test_singular_maps_reach_the_target_at_the_least_cost(xp):
    axes, none = np.eye(3), np.zeros((3, 1))
    pairs = [(L, M[:, :1]), (L[:, :2], M[:, :2]), (L[:, :2], M[:, :1]), (L, none), (none, none)]
    pairs += [(axes[:, :1], 2 * axes[:, 1:2]), (axes[:, :2], 3 * axes[:, 1:])]
    covs = [np.stack([x @ x.T for x in side]) for side in zip(*pairs, strict=True)]
    found = gaussian_transport(xp(MEAN_A), xp(covs[0]), xp(MEAN_A), xp(covs[1]))
    expected, matrix = [by_factors(*pair) for pair in pairs], xp.numpy(found.matrix)
    xp.close(found.distance, expected)
    np.testing.assert_allclose(matrix.mT @ covs[0] @ matrix, covs[1], atol=3 * xp.tol)
    paid = [np.linalg.norm(x.T @ T - x.T) for (x, _), T in zip(pairs, matrix, strict=True)]
    np.testing.assert_allclose(paid, expected, atol=3 * xp.tol)


def test_a_map_that_cannot_exist_warns_when_it_is_read():
    found = between(np.diag([4.0, 0]), np.diag([1.0, 9]))
    assert found.distance == pytest.approx(np.sqrt(10))
    assert not found.has_map
    with pytest.warns(UserWarning, match="No map carries"):
        np.testing.assert_allclose(found.matrix, np.diag([0.5, 0]))
    with pytest.warns(UserWarning, match="higher rank"):
        np.testing.assert_allclose(found.offset, 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_features_in_very_different_units_keep_their_maps(dtype):
    variances = np.array([1e4, 1, 1e-4], dtype)
    found = between(np.diag(variances), np.diag(variances * np.array([4, 9, 16], dtype)))
    np.testing.assert_allclose(found.matrix, np.diag([2, 3, 4]), atol=1e-5)


def test_close_gaussians_keep_their_digits():
    assert between(A, A.copy()).distance == 0
    expected = 1e-10 * np.sqrt(np.trace(A))
    assert between(A, A * (1 + 1e-10) ** 2).distance == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize(("n", "constant"), [(100, 0.1), (20_000, 7.7)])
def test_the_rounding_of_a_constant_feature_is_no_variance(n, constant):
    x, y = np.random.default_rng(0).normal(size=(2, n, 3))
    x[:, 2] = constant
    assert np.cov(x.T)[2, 2] > 0
    found = gaussian_transport(x.mean(0), np.cov(x.T), y.mean(0), np.cov(y.T))
    assert not found.has_map
    with pytest.warns(UserWarning, match="No map"):
        np.testing.assert_allclose((x @ found.matrix + found.offset).mean(0), y.mean(0))


def test_a_narrow_gaussian_far_out_keeps_its_variance():
    assert gaussian_transport([1e15], [[1]], [1e15], [[9]]).distance == 2


def test_means_that_float32_would_merge(on_torch):
    cov = on_torch([[1.0]], "float32")
    assert gaussian_transport([1e12], cov, [1e12 + 3], cov).distance == 3


@pytest.mark.parametrize("cov_a", [A, np.eye(3)], ids=["any", "identity"])
@pytest.mark.long_compile
def test_gradients(ad, cov_a):
    def ours(*args):
        found = gaussian_transport(*args)
        return found.distance + ((ad(PROBE) @ found.matrix + found.offset) ** 2).sum() / 50

    def reference(*args):
        distance, images = textbook(*args)
        return distance + np.sum(images**2) / 50

    args = MEAN_A, cov_a, MEAN_B, B
    for which, found in enumerate(ad.grad(ours, *args)):
        ad.close(found, differences(reference, args, which))


@pytest.mark.parametrize("ranks", [(2, 2), (1, 2), (3, 1)])
def test_gradients_through_singular_covariances(ad, ranks):
    args = L[:, : ranks[0]], M[:, : ranks[1]]
    gradients = ad.grad(lambda x, y: between(x @ x.T, y @ y.T).distance, *args)
    for which, found in enumerate(gradients):
        ad.close(found, differences(by_factors, args, which))


def test_the_gradient_between_equal_gaussians_is_zero(ad):
    for found in ad.grad(lambda *args: gaussian_transport(*args).distance, MEAN_A, A, MEAN_A, A):
        ad.close(found, np.zeros(found.shape), 0)


def test_higher_derivatives_are_right_or_refused(on_torch):
    import torch

    args = [on_torch(x).requires_grad_() for x in (L, M)]
    check = torch.autograd.gradgradcheck
    assert check(lambda x, y: between(x @ x.T, y @ y.T).distance, args, fast_mode=True)
    with pytest.raises(NotImplementedError, match="the map has only a first derivative"):
        check(lambda x, y: between(x @ x.T, y @ y.T).matrix, args, fast_mode=True)
    with pytest.raises(ValueError, match="singular, so the map has no derivative"):
        on_torch.grad(lambda x: between(x @ x.T, np.diag([1.0, 0, 0])).matrix.sum(), L)


def test_a_result_leaves_jit_and_vmap_with_nan_for_bad_values(on_jax):
    import jax

    covs = on_jax([A, -A, A + np.triu(A), A * np.nan])
    found = jax.jit(jax.vmap(lambda cov: gaussian_transport(MEAN_A, cov, MEAN_B, B)))(covs)
    on_jax.close(found.distance[0], textbook(MEAN_A, A, MEAN_B, B)[0])
    assert np.isnan(found.distance[1:]).all()
    with pytest.warns(UserWarning, match="No map"):
        assert np.isnan(found.matrix[1:]).all()


def test_a_result_is_stored_as_plain_arrays_and_owns_them():
    mean = MEAN_A.copy()
    found = gaussian_transport(mean, A, MEAN_B, B)
    mean[:] = found.matrix[:] = 0
    stored = pickle.dumps(found)
    assert b"otxp._" not in stored
    again, (distance, images) = pickle.loads(stored), textbook(MEAN_A, A, MEAN_B, B)
    assert again.distance == pytest.approx(distance)
    np.testing.assert_allclose(PROBE @ again.matrix + again.offset, images)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cov_a": np.ones(3)}, "cov_a has the wrong shape.*diagonal matrix"),
        ({"mean_b": np.ones(2)}, "mean_b has the wrong shape"),
        ({"mean_a": 0.0}, "mean_a has the wrong shape"),
        ({"cov_b": np.linalg.cholesky(B)}, r"cov_b\[0, 1\] is 0.0 and its mirror image"),
        ({"cov_a": np.stack([A, np.diag([1, 1, -0.5])])}, r"cov_a\[1\] has the eigenvalue -0.5"),
        ({"cov_a": A * np.inf}, r"cov_a\[0, 0\] is inf"),
        ({"mean_b": [0, np.nan, 0]}, r"mean_b\[1\] is nan"),
        ({"mean_a": np.ones((2, 3)), "cov_b": np.stack([B] * 4)}, "do not broadcast"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        gaussian_transport(**{"mean_a": MEAN_A, "cov_a": A, "mean_b": MEAN_B, "cov_b": B} | change)


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-4), ("float64", 1e-7)])
@pytest.mark.parametrize("units", [(1e-4, 1, 1e4), (1e4, 1e-4, 1), (1e-5, 1, 1e5, 1e-6, 1e6, 9)])
def test_the_map_is_right_in_features_of_very_different_units(units, dtype, tol):
    rng, zero = np.random.default_rng(0), np.zeros(d := len(units), dtype)
    A, B = (np.cov(rng.normal(size=(d, 20)) * np.c_[list(units)]).astype(dtype) for _ in "ab")
    M = gaussian_transport(zero, A, zero, B).matrix.astype(float)
    np.testing.assert_allclose((M.T @ A @ M - B) / np.outer(units, units), 0, atol=tol)
    doubled = gaussian_transport(zero, np.diag(np.diag(A)), zero, 4 * np.diag(np.diag(A)))
    np.testing.assert_allclose(doubled.matrix, 2 * np.eye(d), atol=tol)


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_half_precision_keeps_the_eigenvalues_that_it_holds(half):
    torch = pytest.importorskip("torch")
    d, dtype = 128, getattr(torch, half)
    A, B = ((c + (1 - c) * torch.eye(d)).to(dtype) for c in (0.75, 0.5))
    found = gaussian_transport(torch.zeros(d, dtype=dtype), A, torch.zeros(d, dtype=dtype), B)
    # They have the same eigenvectors: the vector of ones, and d - 1 others.
    expected = (96.25**0.5 - 64.5**0.5) ** 2 + 127 * (0.25**0.5 - 0.5**0.5) ** 2
    assert float(found.distance) ** 2 == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(found.matrix @ A.float() @ found.matrix, B.float(), atol=1e-4)


@pytest.mark.parametrize(
    ("mean", "variances"), [(1e3, (1e-6, 4e-6)), (1e7, (1e-6, 4e-6)), (1e3, (1e-6, 1e2))]
)
def test_a_small_variance_is_kept_beside_a_large_mean(mean, variances):
    means = np.float32([0, mean])
    A, B = (np.diag(np.float32([1e4, variance])) for variance in variances)
    expected = np.diag([1, np.sqrt(variances[1] / variances[0])])
    np.testing.assert_allclose(gaussian_transport(means, A, means, B).matrix, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("narrow", "wide", "tol"),
    [("float32", "float64", 1e-6), ("float16", "float16", 1e-3), ("float16", "float64", 1e-3)],
)
def test_a_singular_covariance_that_was_rounded_keeps_its_rank(narrow, wide, tol):
    points = np.random.default_rng(0).normal(size=(2, 10, 40))
    A, B = (np.cov(x.T).astype(narrow).astype(wide) for x in points)
    assert np.linalg.eigvalsh(A.astype(float))[0] < -1e-8
    found = gaussian_transport(np.zeros(40, wide), A, np.zeros(40, wide), B)
    assert found.distance == pytest.approx(
        by_factors(*((x - x.mean(0)).T / 3 for x in points)), tol
    )
    assert found.has_map


@pytest.mark.parametrize(
    "cov", [[[2, 3], [3, 4]], [[1024, 0], [0, -1]], [[1, 1.0001], [1.0001, 1]]]
)
def test_a_negative_eigenvalue_that_no_rounding_explains_is_refused(cov):
    with pytest.raises(ValueError, match="has the eigenvalue -"):
        between(np.array(cov), np.eye(2))


def test_a_variance_that_is_only_rounding_does_not_blow_up_its_correlations():
    found = between(np.eye(2), np.array([[1, 1e-9], [1e-9, 1e-30]]))
    assert found.distance == pytest.approx(1)


def test_a_negligible_variance_in_the_target_still_allows_a_map():
    assert between(np.diag([1.0, 0]), np.diag([1, 1e-20])).has_map


def test_transport_moves_a_cloud_for_each_problem_of_a_batch(xp):
    found = gaussian_transport(xp(MEAN_A), xp([A, B]), xp(MEAN_B), xp(B)).transport(PROBE)
    xp.close(found, [textbook(MEAN_A, cov, MEAN_B, B)[1] for cov in (A, B)], 30 * xp.tol)


def test_transport_keeps_the_digits_of_points_near_a_far_mean():
    found = gaussian_transport(*(np.float32(x) for x in ([1e7], [[1]], [0], [[4]])))
    np.testing.assert_array_equal(found.transport(1e7 + np.array([0.25, -0.125])), [0.5, -0.25])


def test_the_gradients_of_transport(ad64):
    def loss(mean, cov, x):
        return (gaussian_transport(mean, cov, MEAN_B, B).transport(x) * ad64(PROBE)).sum()

    for_mean, for_cov, for_x = ad64.grad(loss, MEAN_A, A, PROBE)
    expected = differences(lambda x: np.sum(textbook(MEAN_A, x, MEAN_B, B)[1] * PROBE), [A], 0)
    ad64.close(for_cov, expected, 1e-6)
    matrix = between(A, B).matrix
    ad64.close(for_x, PROBE @ matrix)
    ad64.close(for_mean, -PROBE.sum(0) @ matrix)


def test_transport_checks_its_points():
    found = gaussian_transport(MEAN_A, [A, B], MEAN_B, B)
    for match, x in [
        ("differ in dimension", MEAN_A),
        (r"x\[0, 0\] is nan", np.nan * PROBE),
        ("do not broadcast", np.ones((3, 1, 3))),
    ]:
        with pytest.raises(ValueError, match=match):
            found.transport(x)
