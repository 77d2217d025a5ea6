"""What the pictures hold, read back from matplotlib's artists."""

import importlib
import sys

import numpy as np
import pytest

import otxp

plt = pytest.importorskip("matplotlib.pyplot")
pytest.importorskip("otxp.plot")

PLAN = [[0.25, 0.0, 0.0], [0.125, 0.125, 0.5]]
X, Y = [[0.0, 0.0], [0.0, 1.0]], [[2.0, 0.0], [2.0, 1.0], [2.0, 2.0]]
VALUES = [6.5, 0.4, 1.5, 3.8]


@pytest.fixture(autouse=True)
def _figures():
    plt.switch_backend("agg")
    plt.close("all")
    yield
    plt.close("all")


def test_any_library_is_drawn_on_the_given_axes(xp):
    figure, axes = plt.subplots(5)
    assert otxp.plot.cost(xp(PLAN), ax=axes[0]) is axes[0]
    assert otxp.plot.plan(xp(PLAN), ax=axes[1]) is axes[1]
    assert otxp.plot.piles(xp(PLAN), xp([0, 1]), xp([2, 3, 4]), ax=axes[2]) is axes[2]
    assert otxp.plot.matching(xp(PLAN), xp(X), xp(Y), ax=axes[3]) is axes[3]
    options = {"weights": xp([1, 1, 1, 1]), "targets": xp([0, 0.3, 0.7, 1])}
    assert otxp.plot.ranks(xp(VALUES), xp([0.1, 1]), ax=axes[4], **options) is axes[4]
    assert plt.get_fignums() == [figure.number]
    np.testing.assert_array_equal(axes[1].images[0].get_array(), PLAN)


def test_tensors_with_gradients_or_half_precision():
    torch = pytest.importorskip("torch")
    plan = torch.tensor(PLAN, dtype=torch.bfloat16, requires_grad=True)
    np.testing.assert_array_equal(otxp.plot.plan(plan).images[0].get_array(), PLAN)


def test_cost_leaves_forbidden_pairs_off_the_scale():
    ax = otxp.plot.cost([[-1, np.inf], [2, 0]])
    assert ax.images[0].get_clim() == (-1, 2)
    assert [text.get_text() for text in ax.texts] == ["-1", "inf", "2", "0"]


def test_plan_has_its_marginals_as_bars():
    ax = otxp.plot.plan(otxp.emd([[0, 9, 9], [0, 0, 0]], [0.25, 0.75], [0.375, 0.125, 0.5]))
    for bars, marginal in zip(ax.patches, ([1, 3], [3, 1, 4]), strict=True):
        values, _, baseline = bars.get_data()
        lengths = baseline - values
        np.testing.assert_allclose(lengths / lengths.sum(), np.divide(marginal, sum(marginal)))


def test_earth_has_the_colour_of_its_target():
    def boxes(collection):
        extents = [path.get_extents() for path in collection.get_paths()]
        colours = map(tuple, collection.get_facecolor())
        return [
            (round(e.x0 + e.width / 2), e.height, c) for e, c in zip(extents, colours, strict=True)
        ]

    sources, targets = map(boxes, otxp.plot.piles(PLAN, [0, 1], [7, 5, 6]).collections)
    np.testing.assert_allclose([box[:2] for box in targets], [(5, 0.125), (6, 0.5), (7, 0.375)])
    place = {colour: at for at, _, colour in targets}
    moves = sorted((at, place[colour], mass) for at, mass, colour in sources)
    np.testing.assert_allclose(moves, [(0, 7, 0.25), (1, 5, 0.125), (1, 6, 0.5), (1, 7, 0.125)])


def test_matching_joins_the_pairs_with_mass():
    lines = otxp.plot.matching(PLAN, X, Y).collections[0]
    pairs = [(X[0], Y[0]), (X[1], Y[0]), (X[1], Y[1]), (X[1], Y[2])]
    np.testing.assert_array_equal(lines.get_segments(), pairs)
    darkness = lines.get_edgecolor()[:, 3]
    np.testing.assert_allclose(darkness / darkness.sum(), [0.25, 0.125, 0.125, 0.5])


@pytest.mark.parametrize(
    ("draw", "hard", "flat"),
    [(otxp.plot.ranks, [1, 4, 3, 2], 2.5), (otxp.plot.sorted_values, [6.5, 3.8, 1.5, 0.4], 3.05)],
)
def test_curves_run_from_the_exact_answer_to_the_mean(draw, hard, flat):
    curves = np.array([line.get_ydata() for line in draw(VALUES, descending=True).lines])
    np.testing.assert_allclose(curves[:, 0], hard, atol=1e-3)
    np.testing.assert_allclose(curves[:, -1], flat, atol=0.1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 3)])
def test_odd_shapes_render(shape):
    figure, axes = plt.subplots(3)
    for draw, ax in zip((otxp.plot.cost, otxp.plot.plan, otxp.plot.piles), axes, strict=True):
        draw(np.ones(shape), ax=ax)
    figure.canvas.draw()


@pytest.mark.parametrize(
    ("draw", "args", "message"),
    [
        (otxp.plot.cost, [np.ones((2, 3, 3))], r"cost has shape \(2, 3, 3\)"),
        (otxp.plot.plan, [[[1, np.nan]]], r"plan\[0, 1\] is nan"),
        (otxp.plot.plan, [[[-1, 1]]], r"plan\[0, 0\] is -1"),
        (otxp.plot.piles, [[[0, 0]]], "all zeros"),
        (otxp.plot.piles, [PLAN, X], "x has shape .* on a line"),
        (otxp.plot.matching, [PLAN, X, X], r"y has shape \(2, 2\), but must be \(3, 2\)"),
        (otxp.plot.ranks, [PLAN], "x has shape .* vector"),
        (otxp.plot.sorted_values, [VALUES, 0.1], "eps has shape .* vector"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(draw, args, message):
    with pytest.raises(ValueError, match=message):
        draw(*args)
    assert not plt.get_fignums()


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "otxp.plot")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        importlib.import_module("otxp.plot")
