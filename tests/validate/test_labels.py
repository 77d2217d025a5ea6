"""pandas labels that differ in order get a warning."""

import pytest
from reference import S

import otxp


def test_labels_in_another_order(xp):
    pandas = pytest.importorskip("pandas")
    a, b = pandas.Series({"p": 0.9, "q": 0.1}), pandas.Series({"q": 0.1, "p": 0.9})
    with pytest.warns(UserWarning, match="labels are ignored.* a and b differ in order") as caught:
        xp.close(otxp.emd(xp(10 * S), a, b).value, 8.0)
    assert caught[0].filename == __file__
    xp.close(otxp.emd(xp(10 * S), a, b[a.index]).value, 0.0)


def test_labels_in_every_function():
    pandas = pytest.importorskip("pandas")
    w, v = pandas.Series({"p": 0.9, "q": 0.1}), pandas.Series({"q": 0.1, "p": 0.9})
    frame = pandas.DataFrame(S + 1, index=w.index, columns=w.index)
    for call in (
        lambda: otxp.sinkhorn(frame, v, w),
        lambda: otxp.sinkhorn(frame, w, v),
        lambda: otxp.sinkhorn_divergence(otxp.PointCloud(frame, frame), v),
        lambda: otxp.emd(otxp.PointCloud(frame, frame[["q", "p"]])),
        lambda: otxp.sinkhorn(otxp.Grid([0, 1]), w, v),
        lambda: otxp.wasserstein_distance(w, w, b=v),
        lambda: otxp.sliced_wasserstein_distance(frame, frame, a=v),
        lambda: otxp.soft_rank(w, weights=v),
        lambda: otxp.soft_sort(frame, weights=v, axis=0),
        lambda: otxp.barycenter(S, frame, weights=v, iters=1),
        lambda: otxp.barycenter(frame, frame[["q", "p"]], iters=1),
    ):
        with pytest.warns(UserWarning, match="differ in order"):
            call()
    # Here each vector agrees with its own axis, so nothing is amiss.
    assert otxp.emd(frame[["q", "p"]], w, v).value == pytest.approx(1)
    assert otxp.wasserstein_distance(w, v, a=w, b=v) == 0
