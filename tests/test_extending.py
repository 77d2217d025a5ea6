"""A new cost is one class and its form, and a new kernel is one function and its decorator."""

import numpy as np
import pytest
import reference

import otxp
from otxp._backend import Array, namespace, replace
from otxp._costs.computed import Computed
from otxp._validate.arrays import with_batch
from otxp._validate.costs import Form, Sizes


class Chord(Computed):
    """1 - cos(x - y), between angles (..., n, 1) and (..., m, 1)."""

    x: Array
    y: Array

    @property
    def shape(self):
        return self.x.shape[-2], self.y.shape[-2]

    @property
    def transposed(self):
        return replace(self, x=self.y, y=self.x)

    def submatrix(self, rows, columns):
        xp = namespace(rows)
        x = xp.take_along_axis(self.x, rows[..., None], axis=-2)
        return 1 - xp.cos(x - xp.take_along_axis(self.y, columns[..., None], axis=-2).mT)


class Circle(Form):
    """What users pass. Exporting it is the one line that would register it."""

    x: object
    y: object

    def _parts(self):
        return {"x": self.x, "y": self.y}

    def _sizes(self, given):
        x, y = given.arrays["x"].shape, given.arrays["y"].shape
        return Sizes(x[-1], y[-1], {"x": x[:-1], "y": y[:-1]})

    def _cost(self, given, a, b):
        return Chord(*(with_batch(given.arrays[k], a.shape[:-1], 1)[..., None] for k in "xy")), True


RNG = np.random.default_rng(0)
X, Y, A, B = 6 * RNG.random((2, 5)), 6 * RNG.random(7), np.full(5, 1 / 5), np.full(7, 1 / 7)
SOLVERS = {
    "balanced": lambda cost: otxp.sinkhorn(cost, eps=0.2, tol=1e-11).value_linear,
    "rho": lambda cost: otxp.sinkhorn(cost, eps=0.2, rho=0.5, tol=1e-11).value_linear,
    "emd": lambda cost: otxp.emd(cost).value,
}
REFERENCES = {
    "balanced": lambda cost: np.sum(cost * reference.entropic(cost, A, B, 0.2)[0]),
    "rho": lambda cost: np.sum(cost * reference.entropic(cost, A, B, 0.2, (0.5, 0.5))[0]),
    "emd": lambda cost: reference.exact_value(cost, A, B),
}


def check(xp, name):
    def expected(x):
        return np.array([REFERENCES[name](1 - np.cos(row[:, None] - Y)) for row in x])

    def ours(x):
        return SOLVERS[name](Circle(x, Y))

    if xp.library not in ("torch", "jax"):
        return xp.close(ours(xp(X)), expected(X), 1e-9)
    value, gradient = xp.value_and_grad(ours, X)
    xp.close(value, expected(X), 1e-9)
    slope = reference.slope(expected, X, np.cos(X)).sum()
    return np.testing.assert_allclose(np.sum(xp.numpy(gradient) * np.cos(X)), slope, atol=1e-6)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.long_compile("balanced", "emd")
def test_a_new_cost_works_with_batches_and_gradients(xp64, name):
    check(xp64, name)


def test_a_cost_that_lacks_a_required_method_is_refused():
    class Unfinished(Computed):
        x: Array

    with pytest.raises(TypeError, match="submatrix"):
        Unfinished(X)
