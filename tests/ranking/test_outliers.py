"""Outliers and additive masks take their exact places, and the rest is ranked as if alone."""

import functools

import numpy as np
import pytest
from reference import slope
from scipy.special import expit
from scipy.stats import rankdata
from soak.references import entropic

import otxp
from otxp._ranking.outliers import find_outliers

EIGHT = np.arange(1.0, 9)
LOGITS = np.array([0.5, -1.25, 2.0, 0.75, -0.25])
LEAST = float(np.finfo(np.float32).min)
# Each row is a core, and outliers that follow it.
ROWS = {
    "two masks": (EIGHT, [-1e9, -2e9]),
    "a mild mask": (EIGHT, [-100]),
    "both sides": (LOGITS, [1e4, LEAST, -1e4, LEAST, -1e9, -LEAST]),
    "mostly one mask": (LOGITS[:3], [-1e9] * 9),
    "mostly masked logits": (LOGITS[:3], np.arange(9) / 4 - 1e4),
    "mostly different masks": (LOGITS[:3], -1e9 * np.arange(1, 10)),
    "two are left": (LOGITS[:2], [-1e4] * 4),
    "one is left": (LOGITS[:1], [-1e4, -1e4, -1e9]),
    "one of two is left": (LOGITS[:1], [LEAST]),
    "zeros are left": (np.zeros(3), [-1e9, -1e9]),
    "a small unit": (EIGHT * 1e-6, [-1] * 20),
    "far from 0": (EIGHT + 1e6, [-1, 0]),
    "three far from 0": (np.array([1000.0, 1010, 1020]), [-9e3]),
}


def shares(x, y, b, eps=0.01):
    """The documented plan of a row without outliers, with rows that sum to 1."""
    n, z = len(x), expit((x - x.mean()) / (x.std() or 1))
    problem = entropic.Transport((z[:, None] - y) ** 2, np.full(n, 1 / n), b / np.sum(b), eps)
    return n * entropic.solve(problem).plan.astype(float)


def permutation(core, far, eps=0.01):
    x, n = np.append(core, far), len(core)
    same = x[:, None] == np.sort(x)
    plan, start = same / same.sum(1, keepdims=True), np.sum(x < core.min())
    plan[:n, start : start + n] = shares(core, np.linspace(0, 1, n), np.ones(n), eps)
    return plan


def test_two_additive_masks_leave_the_top_two_of_the_rest(xp):
    expected = shares(EIGHT, np.array([0, 1]), np.array([6, 2]))[:, 1]
    found = otxp.soft_topk_mask(xp([1, 2, 3, 4, 5, 6, 7, 8, -1e9, -2e9]), 2)
    xp.close(found, [*expected, 0, 0])


@pytest.mark.parametrize(
    ("logits", "masked", "k"),
    [
        ([100, 120, 110], [-1e4], 1),
        ([10, 12], [-1e4], 1),
        ([10, 12], [1e3], 1),
        ([200, 300], [-1e4], 1),
        ([20, 5, 10], [-1e3], 1),
        ([20, 5, 10], [-1e3, -1e3], 1),
        ([0, 1], [-100], 1),
        ([-1, -2, -3], [-100], 1),
        ([10, 12], [-100, -1e3, -1e4], 1),
        ([0, -15], [-1e3, -1001, -1002, -1003, -1004], 1),
        ([10, 100], -(10.0 ** EIGHT[2:]), 1),
        (range(1, 21), [-100, -1e3, -1e4], 2),
        (EIGHT, [-60, -400, -3e3, -2e4, -1e5, -1e6], 2),
        (-EIGHT, [-60, -400, -3e3, -2e4, -1e5, -1e6], 2),
    ],
)
def test_everyday_masks_in_short_rows_and_in_steps(logits, masked, k):
    logits, sign = np.array(logits, float), -np.sign(masked[0])
    expected = shares(sign * logits, np.array([0, 1]), np.array([len(logits) - k, k]))[:, 1]
    x = np.append(logits, masked)
    found = otxp.soft_topk_mask(sign * x, k)
    np.testing.assert_allclose(found, np.pad(expected, (0, len(masked))), atol=1e-4)
    np.testing.assert_array_equal(otxp.soft_rank(x)[len(logits) :], rankdata(x)[len(logits) :])


@pytest.mark.parametrize(
    ("n", "left", "deviation", "mask"),
    [(64, 32, 4, -100), (64, 32, 5, -100), (3, 2, 10, -1e4), (4, 3, 10, -1e3), (64, 2, 30, -1e3)],
)
def test_random_logits_are_chosen_as_if_the_masked_ones_were_absent(n, left, deviation, mask):
    x = np.random.default_rng(0).normal(size=(20, n)) * deviation
    x[:, left:] += mask
    expected = [shares(row[:left], np.array([0, 1]), np.array([left - 1, 1]), 0.1) for row in x]
    expected = np.pad(np.array(expected)[..., 1], ((0, 0), (0, n - left)))
    np.testing.assert_allclose(otxp.soft_topk_mask(x, 1, eps=0.1), expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 30, 300, 3e3, 1e6])
@pytest.mark.parametrize("law", ["normal", "uniform", "exponential", "lognormal"])
def test_ordinary_rows_are_seldom_split_at_any_scale(law, scale):
    x = getattr(np.random.default_rng(0), law)(size=(500, 10)) * scale
    z = expit((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True))
    whole = otxp.soft_rank(z, method="isotonic", squash=None, eps=0.5)
    found = otxp.soft_rank(x, method="isotonic", eps=0.1)
    assert np.mean(np.abs(found - whole).max(1) > 1e-6) <= (0.02 if scale > 1 else 0.002)


@pytest.mark.parametrize(
    ("core", "outliers"),
    [
        pytest.param([-5, -20, -100], [], id="a row of one sign needs a wide gap"),
        pytest.param([-5, -400, 1e4], [], id="a mild mask is negative"),
        pytest.param([-5, -200], [], id="a mild mask needs two other values"),
        pytest.param([10], [-1e4], id="one value beside a large negative mask"),
        pytest.param([-2, 1e4], [], id="one value beside a large positive one"),
        pytest.param([0, -2, -200, -2e3, -1e4, -1e5], [], id="a zero is no second magnitude"),
        pytest.param([5, 100], [], id="a gap that is often chance"),
        pytest.param([-1, -1], [120], id="a tie in the core makes a gap rare"),
        pytest.param([-1], [900, -900], id="so does a tie in the mask"),
        pytest.param([0, -3, -5, -10, -100, -100], [], id="a narrow gap needs a far last mask"),
        pytest.param([200, 300, 30_015], [], id="a gap within the margin of its ratio"),
        pytest.param([1, 2, 3, 4, 5, 6, 40], [], id="a gap about the median needs 50"),
        pytest.param([-3, -2, -0.01, 0, 0.01, 40], [], id="half of the values are no core"),
        pytest.param([*EIGHT * 1e-170, 1], [], id="a core whose derivative would overflow"),
        pytest.param(EIGHT[:5] * 1e-6, [-2, -1, 1, 2] * 4, id="repeated outliers count once"),
    ],
)
def test_the_rules_for_a_gap(core, outliers):
    x = np.append(core, outliers).astype(float)
    with np.errstate(all="ignore"):
        assert x[find_outliers(x, x, np.ones_like(x))].tolist() == outliers


FLATTENED = [0, 0, 0, 0, 0, 0, 1e-7, 1]


def test_a_row_that_stays_flattened_warns(xp):
    with pytest.warns(UserWarning, match=r"row \[1\] look equal.*weight zero"):
        otxp.soft_rank(xp([EIGHT.tolist(), FLATTENED]), method="isotonic")


def test_a_flattened_core_warns_beside_a_mask():
    with pytest.warns(UserWarning, match="values of x look equal"):
        otxp.soft_rank([*FLATTENED, -1e9, -1e9])


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ([0, 0, 0, 0, 1], {}),
        ([0, 1e-9, 1], {}),
        (FLATTENED, {"weights": [1] * 7 + [0]}),
        (FLATTENED, {"eps": 0}),
        (FLATTENED, {"warn": False}),
    ],
)
def test_what_does_not_warn(x, options, recwarn):
    otxp.soft_rank(x, **options)
    assert not recwarn.list


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ROWS)
def test_every_operator(name, dtype):
    core, far = ROWS[name]
    x, plan = np.append(core, far).astype(dtype), permutation(core, far)
    n, start, span = len(x), np.sum(np.less(far, core.min())), np.ptp(core)
    ranks, values = plan @ np.arange(1, n + 1), np.sort(x).astype(float)
    values[start : start + len(core)] = (
        core.min() + (core - core.min()) @ plan[: len(core), start:][:, : len(core)]
    )
    close = functools.partial(np.testing.assert_allclose, atol=2e-3, rtol=0)
    close(otxp.soft_permutation(x), plan)
    close(otxp.soft_permutation(x, descending=True), plan[:, ::-1])
    close(np.exp(logs := otxp.soft_permutation(x, log=True)), plan)
    assert np.isfinite(logs).all()
    for options in {}, {"iters": 300}:
        close(otxp.soft_rank(x, **options), ranks)
        close(otxp.soft_rank(x, descending=True, **options), n + 1 - ranks)
    close(otxp.soft_sort(x), values, atol=1e-3 * span, rtol=1e-7)
    close(otxp.soft_sort(x, descending=True), values[::-1], atol=1e-3 * span, rtol=1e-7)

    # At a small eps all are close to the exact results, whichever group a place falls in.
    ordered, exact, k = np.sort(x).astype(float), permutation(core, far, 1e-3), np.arange(n + 1)
    masks = np.cumsum(np.pad(exact.round(3)[:, ::-1], ((0, 0), (1, 0))), axis=1).T
    rows = np.tile(x, (n + 1, 1))
    close(otxp.soft_topk_mask(rows, k, eps=1e-3), masks, atol=0.01)
    close(np.exp(logs := otxp.soft_topk_mask(rows, k, eps=1e-3, log=True)), masks, atol=0.01)
    assert np.isfinite(logs[1:]).all()
    quantiles = otxp.soft_quantile(x, np.linspace(0, 1, n), eps=1e-3)
    close(quantiles, ordered, atol=1e-3 * span, rtol=1e-7)
    close(otxp.soft_rank(x, method="isotonic", eps=1e-3), rankdata(x))
    close(otxp.soft_sort(x, method="isotonic"), ordered, atol=1e-3 * span, rtol=1e-7)
    close(otxp.soft_rank(x, squash="robust", eps=1e-3), rankdata(x), atol=0.05)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("targets", [None, 5])
def test_outliers_keep_their_weights(targets, descending):
    x = np.append(LOGITS, [-1e4, -2e4, 3e4, np.nan])
    weights = np.array([1, 2, 0.5, 1.5, 1, 0.3, 2.2, 0.7, 0])
    options = {"weights": weights, "targets": targets, "descending": descending}
    for operator in otxp.soft_rank, otxp.soft_sort:
        exact = operator(x, eps=0, **options)
        np.testing.assert_allclose(operator(x, eps=5e-4, **options), exact, atol=1e-3)
    mask = otxp.soft_topk_mask(x, 2.5, weights=weights, eps=0.1)
    assert mask @ weights / weights.sum() * 8 == pytest.approx(2.5, abs=1e-5)


def test_rows_without_outliers_are_not_split():
    rng, y, b = np.random.default_rng(0), np.array([0, 1]), np.array([5, 3])
    rows = [
        [0, 0, 0, 0, 0, 0, 0, 1],
        [0, 0, 0, 0, 0, 3e4, 4e4, 5e4],
        [0, 0, 0, 0, 0, 0, 1e-7, 1],
        [0, 1e-9, 1, 2, 3, 4, 5, 6],
        [1e-17, -2e-17, 3e-17, 0.5, 1, 2, 3, 4],
        [0, -2e7, -3e7, -4e7, -5e7, -6e7, -7e7, -8e7],
        [1, 2, 3, 4, 21, 22, 23, 24],
        3.0**EIGHT,
        *rng.normal(size=(4, 8)) * [[1], [1e-9], [1e3], [1e9]],
    ]
    found = otxp.soft_topk_mask([*rows, [*EIGHT[:7], -1e9]], 3, eps=0.1, warn=False)[:-1]
    expected = [shares(np.array(row, float), y, b, 0.1)[:, 1] for row in rows]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "x", [[0, 0, 0, 1, -1e4], [0, 1, 0, 1, -1e4], [1001, 1002, 1001, 1002, -9e3]]
)
def test_two_values_that_repeat_are_told_apart(x):
    np.testing.assert_allclose(otxp.soft_rank(x), rankdata(x), atol=1e-3)


def test_a_row_of_nothing_but_the_largest_masks_does_not_overflow():
    x = np.float32([-1, 1, 1, 1, -1, 1, -1, 1]) * np.float32(LEAST)
    np.testing.assert_allclose(otxp.soft_sort(x, eps=1e-3), np.sort(x), rtol=1e-3)
    np.testing.assert_allclose(
        otxp.soft_quantile(x, [0.25, 0.9], eps=1e-3), [LEAST, -LEAST], rtol=1e-3
    )


def test_long_rows_of_a_causal_mask():
    n, logits = 150, np.random.default_rng(0).normal(size=150)
    lengths = np.array([[1], [2], [20], [149], [150]])
    x = (logits + np.where(np.arange(n) < lengths, 0, -1e9)).astype(np.float32)
    for row, (m,), ranks, values in zip(
        x, lengths, otxp.soft_rank(x), otxp.soft_sort(x), strict=True
    ):
        plan = permutation(row[:m].astype(float), row[m:])
        np.testing.assert_allclose(ranks, plan @ np.arange(1, n + 1), atol=0.05)
        np.testing.assert_allclose(values, row @ plan, atol=5e-3, rtol=1e-7)


def test_a_traced_batch_of_long_rows_with_a_few_outliers_each():
    jax = pytest.importorskip("jax")
    x, counts = np.random.default_rng(0).normal(size=(9, 40)), [0, 1, 2, 3, 4, 5, 6, 7, 0]
    x = np.float32(x - 1e4 * (np.arange(40)[::-1] < np.array(counts)[:, None]))
    found = jax.jit(functools.partial(otxp.soft_rank, eps=0.1))(x)
    for row, count, ranks in zip(x.astype(float), counts, found, strict=True):
        plan = permutation(row[: 40 - count], row[40 - count :], 0.1)
        np.testing.assert_allclose(ranks, plan @ np.arange(1, 41), atol=0.02)


def test_gradients_also_under_jit(ad):
    far, (probe, direction) = [LEAST, -1e4, 1e9], np.random.default_rng(0).normal(size=(2, 8))

    def reference(x):
        places = np.append(x[:5] @ permutation(x[:5], far, 0.05)[:5, 2:7], x[7])
        return places @ probe[2:]

    x = np.append(LOGITS, far)
    _, gradient = ad.value_and_grad(lambda x: otxp.soft_sort(x, eps=0.05)[2:] * ad(probe[2:]), x)
    gradient, direction[7] = ad.numpy(gradient), 0
    assert gradient[5:].tolist() == [0, 0, pytest.approx(probe[7])]
    expected = slope(lambda x: reference(np.append(x, [0, 0, 0])), LOGITS, direction[:5])
    assert gradient @ direction == pytest.approx(expected, rel=2e-3)


def test_modules_with_and_without_checks(on_torch):
    import otxp.nn

    x = on_torch(np.append(LOGITS, [LEAST, -1e4])).requires_grad_()
    for module in (
        otxp.nn.SoftRank(method="isotonic", eps=1e-3, check=False),
        otxp.nn.SoftRank(eps=1e-3),
    ):
        on_torch.close(module(x), [5, 3, 7, 6, 4, 1, 2], 1e-3)
    otxp.nn.SoftTopKMask(2, log=True)(x)[3].backward()
    assert x.grad[3] > 0
    assert x.grad[5:].tolist() == [0, 0]


def test_the_core_spreads_over_the_targets_that_are_left():
    x, ranks = np.append(LOGITS, [-1e4, -2e4, 3e4]), np.arange(1, 9)
    expected = permutation(LOGITS, x[5:], 0.1) @ ranks
    np.testing.assert_allclose(otxp.soft_rank(x, targets=8, eps=0.1), expected, atol=1e-4)


def test_a_core_that_is_lighter_than_rounding_keeps_its_place():
    x, weights = np.append(LOGITS, [-1e4, 1e4]), [1e-20] * 5 + [1, 1]
    found = otxp.soft_topk_mask(x, 4, weights=weights)
    np.testing.assert_allclose(found, [1] * 5 + [1 / 7, 1], atol=1e-6)
