"""A new cost is one class and its form, and a new marginal penalty is one class."""

import functools

import numpy as np
import pytest
import reference
from backends import assert_same_plan
from scipy.optimize import minimize

import otxp
from otxp._backend import Array, library, namespace, public, replace
from otxp._core.marginal import Fixed, Penalised, Response
from otxp._core.problem import COLUMNS, ROWS
from otxp._costs.computed import Computed
from otxp._costs.dense import Dense
from otxp._sinkhorn.problem import Entropic, Focus, Options
from otxp._sinkhorn.run import run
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


class ChiSquared(Penalised):
    """The marginal p pays rho / 2 sum((p - a)^2 / a)."""

    rho: Array

    def price(self, p):
        return self.rho / 2 * library(p).total((p - self.shares) ** 2 / self.shares)

    def respond(self, logs, eps):
        """Newton's method for x = log(p / a). At all points, x + rho / eps e^x - logs is equal."""
        lib, stiffness = library(logs), self.rho / eps

        def step(x):
            ratios = lib.xp.exp(x)
            slopes, free = x + stiffness * ratios - logs, 1 / (1 + stiffness * ratios)
            p = self.shares * ratios
            level = (1 - lib.total(p) + lib.dot(p * free, slopes)) / lib.dot(p, free)
            return x + lib.at_most(free * (level - slopes), 1.0)

        x = lib.repeat(15, step, 0 * logs)
        return Response(x, 1 / (1 + stiffness * lib.xp.exp(x)))


@public
def penalised(cost, a, b, eps, rho, side=ROWS):
    """The coupling and its status, for arrays that have the same batch axes."""
    sides = ChiSquared(**vars(Fixed.of(a)), rho=rho), Fixed.of(b)
    problem = Entropic(Dense(cost), *sides, eps)
    options = Options(1e-11, 300, warn=True, focus=Focus.VALUE)
    return run(problem.transposed if side == COLUMNS else problem, options, None)


def by_scipy(cost, a, b, eps, rho):
    """The plan and the value, from the primal. A softmax gives each column its weight."""

    def plan(logits):
        return b * softmax(logits.reshape(cost.shape), axis=0)

    def objective(logits):
        P = plan(logits)
        entropy = np.sum(P * np.log(P / np.outer(a, b)))
        return np.sum(P * cost) + eps[0] * entropy + rho[0] / 2 * np.sum((P.sum(1) - a) ** 2 / a)

    found = minimize(objective, np.zeros(cost.size), jac="cs", method="BFGS", tol=1e-13)
    return plan(found.x), found.fun


def softmax(x, axis):
    """SciPy's does not take the complex numbers with which its optimiser differentiates."""
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# A batch of two problems: the costs, a, b, eps and rho.
BATCH = (
    RNG.random((2, 3, 4)) + np.arange(3)[:, None] / 4,
    reference.histogram(RNG, 2, 3),
    reference.histogram(RNG, 2, 4),
    np.array([[0.3], [0.2]]),
    np.array([[0.2], [2.0]]),
)
# An optimiser that compares objectives finds their minimiser to the root of their rounding.
SCIPY_TOL = 10 * np.finfo(float).eps ** 0.5


def batch_by_scipy(*batch):
    return map(np.array, zip(*(by_scipy(*one) for one in zip(*batch, strict=True)), strict=True))


@pytest.mark.parametrize("side", [ROWS, COLUMNS])
@pytest.mark.parametrize("newton", [True, False])
@pytest.mark.long_compile
def test_a_new_penalty_is_solved_by_the_one_loop(xp64, side, newton, monkeypatch):
    monkeypatch.setattr(Dense, "has_gram", newton)  # Without it the loop takes L-BFGS steps.
    plans, values = batch_by_scipy(*BATCH)
    coupling, status = penalised(*map(xp64, BATCH), side)
    assert xp64.numpy(status.converged).all()
    xp64.same_plan(coupling.plan(), plans.mT if side == COLUMNS else plans, SCIPY_TOL)
    xp64.close(coupling.value(), values[:, None], 1e-10)
    assert np.abs(plans.sum(-1) - BATCH[1]).sum(-1).min() > 0.05  # The penalty is at work.
    if xp64.library != "jax":  # It would compile each of these.
        (cost, a, b, eps, _), coupling = BATCH, coupling.as_solved
        f, g = (xp64.numpy(coupling.potential(side=k)) for k in (ROWS, COLUMNS))
        logs = (f[..., None] + g[:, None] - cost) / eps[..., None] + np.log(
            a[..., None] * b[:, None]
        )
        xp64.close(coupling.log_plan(), logs, 1e-9)
        assert_same_plan(np.exp(logs), plans, SCIPY_TOL)


@pytest.mark.parametrize("member", ["plan", "value"])
@pytest.mark.long_compile
def test_a_new_penalty_has_gradients_for_every_input(ad64, member):
    rng, step = np.random.default_rng(1), 1e-3
    score = rng.normal(size=BATCH[0].shape)

    def ours(*batch):
        coupling = penalised(*batch)[0]
        return (coupling.plan() * ad64(score) if member == "plan" else coupling.value()).sum()

    def expected(k, x):
        plans, values = batch_by_scipy(*BATCH[:k], x, *BATCH[k + 1 :])
        return np.sum(plans * score if member == "plan" else values)

    for k, gradient in enumerate(ad64.grad(ours, *BATCH)):
        direction = BATCH[k] * rng.uniform(-1, 1, BATCH[k].shape)
        if k in (1, 2):  # The weights keep their mass.
            direction -= direction.mean(axis=-1, keepdims=True)
        slope = reference.slope(functools.partial(expected, k), BATCH[k], direction, step)
        found = np.sum(ad64.numpy(gradient) * direction)
        assert found == pytest.approx(slope, abs=step**2 + SCIPY_TOL / step * (member == "plan"))
