"""`pad` and `pairwise_wasserstein_distance`, which take lists of clouds."""

import numpy as np
import pytest
import reference
from scipy.spatial.distance import cdist

import otxp

pairwise = otxp.pairwise_wasserstein_distance
RNG = np.random.default_rng(0)
CLOUDS = [RNG.normal(size=(n, 2)) for n in (3, 1, 5)]
WEIGHTS = [RNG.random(len(x)) + 0.1 for x in CLOUDS]


def by_lp(clouds, weights, p):
    sides = [(x, w / w.sum()) for x, w in zip(clouds, weights, strict=True)]
    values = [[reference.exact_value(cdist(x, y) ** p, a, b) for y, b in sides] for x, a in sides]
    return np.abs(values) ** (1 / p) * (1 - np.eye(len(sides)))


@pytest.mark.long_compile
def test_pad_values(xp):
    points, weights = otxp.pad([xp([1, 2]), [3], xp([])], [None, xp([4]), None])
    xp.close(points, [[[1], [2]], [[3], [0]], [[0], [0]]], 0)
    xp.close(weights, [[0.5, 0.5], [4, 0], [0, 0]], 0)


@pytest.mark.long_compile
def test_pad_gradients(ad):
    def loss(x, w):
        points, weights = otxp.pad([[5.0, 6, 7], x], [None, w])
        return (points[..., 0] * weights).sum()

    for found, expected in zip(ad.grad(loss, [1, 2], [3, 4]), ([3, 4], [1, 2]), strict=True):
        ad.close(found, expected, 0)


@pytest.mark.parametrize("p", [1, 3.5])
def test_pairwise_values(xp, p):
    clouds, weights = [xp(x) for x in CLOUDS], [xp(w) for w in WEIGHTS]
    expected = by_lp(CLOUDS, WEIGHTS, p)
    xp.close(pairwise(clouds, a=weights, p=p), expected, xp.tol / 10)
    padded = np.vstack([CLOUDS[1], [np.nan, np.inf]])[None]
    xp.close(pairwise(xp(padded), clouds, a=[[2, 0]], b=weights, p=p), expected[1:2], xp.tol / 10)
    xp.close(pairwise(clouds[:1]), [[0]], 0)


@pytest.mark.parametrize(
    ("size", "d", "scale", "p"),
    [(400, 2, 1, 2), (100, 1, 1, 2), (9, 2, 1e-170, 1), (9, 2, 1e100, 4), (9, 2, 1, 2000)],
    ids=["large", "line", "tiny", "huge", "high order"],
)
def test_a_shift_costs_its_length(size, d, scale, p):
    x, shifts = np.random.default_rng(1).normal(size=(size, d)), np.array([0, 0.01, 0.03])
    found = pairwise([scale * (x + t / d**0.5) for t in shifts], p=p)
    np.testing.assert_allclose(found, scale * np.abs(shifts[:, None] - shifts), rtol=1e-9)


def test_many_tasks_and_their_progress(capsys):
    pytest.importorskip("tqdm")
    x, shifts = np.random.default_rng(1).normal(size=(30, 2)), np.arange(30.0)
    found = pairwise([x + np.array([t, 0]) for t in shifts], p=2, progress=True)
    np.testing.assert_allclose(found, np.abs(shifts[:, None] - shifts), rtol=1e-12)
    assert "435/435" in capsys.readouterr().err


@pytest.mark.long_compile
def test_pairwise_gradients(ad):
    probe, moves, changes = np.sin(np.arange(9.0)).reshape(3, 3), CLOUDS[2][::-1], WEIGHTS[2] ** 2

    def loss(x, w):
        return (pairwise([*CLOUDS[:2], x], a=[*WEIGHTS[:2], w], p=2) * ad(probe)).sum()

    def plain(x, w):
        return np.sum(by_lp([*CLOUDS[:2], x], [*WEIGHTS[:2], w], 2) * probe)

    for_x, for_w = map(ad.numpy, ad.grad(loss, CLOUDS[2], WEIGHTS[2]))
    along_x = reference.slope(lambda x: plain(x, WEIGHTS[2]), CLOUDS[2], moves)
    along_w = reference.slope(lambda w: plain(CLOUDS[2], w), WEIGHTS[2], changes)
    assert (np.sum(for_x * moves), for_w @ changes) == pytest.approx((along_x, along_w), abs=1e-4)


@pytest.mark.long_compile
def test_pairwise_under_jit(on_jax):
    import jax

    def solve(x):
        return pairwise([*CLOUDS[:2], x], a=WEIGHTS)

    found = on_jax.numpy(jax.jit(jax.vmap(solve))(on_jax([CLOUDS[2], np.nan * CLOUDS[2]])))
    expected = np.stack([by_lp(CLOUDS, WEIGHTS, 1)] * 2)
    expected[1, 2] = expected[1, :, 2] = np.nan
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_pairwise_under_torch_vmap(on_torch):
    import torch

    def loss(x):
        return pairwise([x], [[[0, 0]], [[0, 0], [0, 0]]]).sum()

    points = CLOUDS[0][:, None]
    found = torch.vmap(torch.func.grad(loss))(on_torch(points))
    on_torch.close(found, 2 * points / np.linalg.norm(points, axis=-1, keepdims=True))


def test_timestamps_are_told_apart(on_torch):
    stamps = [on_torch(np.array(t) + 1_700_000_000, "int64") for t in ([0, 2], [5])]
    assert pairwise(stamps)[0, 1] == 4
    with pytest.raises(ValueError, match="cannot tell them apart"):
        otxp.pad(stamps)


@pytest.mark.parametrize(
    ("error", "match", "clouds", "options"),
    [
        (ValueError, "is empty", [], {}),
        (ValueError, "list of one", np.ones((4, 2)), {}),
        (ValueError, r"clouds\[1\] has no points", [[1], []], {}),
        (ValueError, r"others\[0\] has points of dimension 1", CLOUDS, {"others": [[1]]}),
        (ValueError, r"clouds\[1, 0\] is", [[1], [np.nan]], {}),
        (ValueError, "a has 2 entries", CLOUDS, {"a": WEIGHTS[:2]}),
        (ValueError, r"a\[0\] has shape", CLOUDS, {"a": WEIGHTS[::-1]}),
        (ValueError, r"a\[1\] sums to 0", [[1], [2]], {"a": [[1], [0]]}),
        (TypeError, "but others is None", CLOUDS, {"b": WEIGHTS}),
        (MemoryError, "part of the clouds", np.ones((10**6, 1, 1)), {}),
    ],
)
def test_bad_clouds(error, match, clouds, options):
    with pytest.raises(error, match=match):
        pairwise(clouds, **options)
