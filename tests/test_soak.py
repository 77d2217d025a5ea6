"""A quick slice of the differential campaign, and checks that its judges can fail."""

import collections
import functools
import warnings

import numpy as np
import pytest
from backends import BACKENDS
from scipy.optimize import linprog
from soak import campaign, libraries
from soak.campaign import faults_of, verdict
from soak.case import WIDE
from soak.draw import FUNCTIONS, draw
from soak.references import entropic, exact

# At most this share of the valid cases may be warned of, refused or unjudged.
CEILING = 0.05
# A small sample may have this many by chance: one form draws sentinels that float32 cannot pay.
FEW = 6


def _require(library):
    name = {"jit": "jax"}.get(library, library)
    if not any(backend.startswith(name) for backend in BACKENDS):
        pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize(
    ("library", "count"), [("numpy", 600), ("torch", 120), ("strict", 25), ("jit", 60)]
)
def test_no_case_is_silently_wrong(library, count):
    _require(library)
    # Of JAX's forms there is time to compile one.
    cases = campaign.select(count * (40 if library == "jit" else 1), libraries=[library])
    results = list(campaign.run([case for case in cases if not case.form][:count]))
    report = campaign.summary(results)
    counts = collections.Counter(
        r.verdict.outcome for r in results if not r.verdict.cause.endswith("on purpose")
    )
    assert counts["wrong"] == 0, report
    assert counts.total() - counts["right"] <= max(CEILING * count, FEW), report


@functools.cache
def _right_outputs(number):
    """The outputs of a case, or None unless they are right."""
    if verdict(case := draw(number)).outcome != "right":
        return None
    with warnings.catch_warnings(action="ignore"):
        return libraries.run(case)


def _share_caught(cases, name, distort):
    """Of the cases that are right, the share that are faulted once this output is distorted."""
    caught = []
    for case in cases:
        outputs = _right_outputs(case.number)
        if outputs and not np.isinf(outputs[name]).all():  # No factor changes an infinite quantile.
            with warnings.catch_warnings(action="ignore"):
                caught.append(any(faults_of(case, outputs | {name: distort(outputs[name])})))
    return np.mean(caught)


def _double_precision(count, functions, library="numpy"):
    """About ``count`` cases, without the few large ones, whose references take seconds."""
    cases = (draw(case.number) for case in campaign.select(2 * count, 0, functions, [library]))
    small = (case for case in cases if max(x.size for x in case.problems[0].values()) < 100)
    return [case for case in small if case.dtype == "float64"]


@pytest.mark.parametrize(
    ("function", "name"),
    [("sinkhorn", name) for name in ("plan", "log_plan", "value", "value_linear", "f", "project")]
    + [(function, "value") for function in FUNCTIONS if function not in ("sinkhorn", "certify")],
)
def test_the_judges_notice_a_thousandth(function, name):
    assert _share_caught(_double_precision(10, [function]), name, lambda x: x * 1.001) >= 0.6


def test_the_judges_notice_a_false_bound_and_a_false_error():
    cases = _double_precision(10, ["certify"])
    assert _share_caught(cases, "lower", lambda x: x + np.inf) == 1
    assert _share_caught(_double_precision(20, ["sinkhorn"]), "error", lambda x: x / 2) >= 0.2


def test_the_judges_notice_a_false_gradient():
    _require("torch")
    cases = [case for case in _double_precision(40, None, "torch") if case.gradient]
    assert _share_caught(cases, "gradient", lambda x: x * 1.01) >= 0.4


@pytest.mark.parametrize("seed", range(5))
def test_the_references_agree_with_highs(seed):
    rng, (n, m) = np.random.default_rng(seed), (6, 9)
    cost, a, b = rng.normal(size=(n, m)), rng.dirichlet(np.ones(n)), rng.dirichlet(np.ones(m))
    sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    best = linprog(cost.ravel(), A_eq=sums, b_eq=np.concatenate([a, b]))
    cost, a, b = (x.astype(WIDE) for x in (cost, a, b))
    soft = entropic.solve(entropic.Transport(cost, a, b * a.sum() / b.sum(), WIDE(1e-5)))
    for plan in exact.solve(cost, a, b).plan, soft.plan:
        assert np.abs(plan.ravel() - best.x).sum() < 1e-9
    assert abs(soft.value - soft.primal_value) < 1e-10
