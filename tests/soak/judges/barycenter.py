"""Barycenters. Where plain steps are slow, a small error leaves them far from their limit."""

import functools
import itertools

import numpy as np

from ..references import costs
from ..references.barycenter import iterates
from ..references.entropic import NoReferenceError
from . import gradients
from .common import FEW, MODEST, compare

STEPS = 3000
# Twice the steps that reach this error stand for the limit.
SETTLED = 1e-8
# With the default eps, the barycenter of copies of one image is that image, to this in L1.
SHARP = 0.02


def judge(case, problem, got):
    shape, histogram = problem["measures"].shape[1:], got["value"].ravel()
    if got["value"].shape != shape:
        yield from compare("value", got["value"], np.zeros(shape), 0)
        return
    if "eps" not in problem:
        image = problem["measures"][problem["weights"].argmax()].ravel()
        yield from compare(
            "value at the default eps", histogram, image / image.sum(), SHARP, np.sum
        )
        return

    def steps(problem):
        measures = problem["measures"].reshape(len(problem["weights"]), -1)
        cost = costs.matrix(case, problem | ({"y": problem["x"]} if "x" in problem else {}))
        return iterates(cost, measures, problem["weights"], problem["eps"], case.options["debias"])

    def after(count, problem):
        return next(itertools.islice(steps(problem), count - 1, None))[0]

    blur = FEW * case.ulp * case.how["sharpness"]
    if count := case.options.get("iters"):
        expected, allowed, lag = after(count, problem), MODEST * case.tol + blur * count, 0
    else:
        expected, lag = _limit(steps(problem), case.tol)
        allowed = MODEST * (case.tol + lag) + blur
    yield from compare("value", histogram, expected, allowed, np.sum)
    if "gradient" in got:
        # The same number of steps on both sides of a difference, so that their errors cancel.
        evaluate = functools.partial(after, count or _count(steps(problem)))
        yield from gradients.judge(case, problem, got, evaluate, problem["eps"], 1, blur + lag)


def _count(steps):
    """After how many plain steps the derivative has converged too."""
    for count, (_, error) in enumerate(itertools.islice(steps, STEPS), start=1):
        if error <= SETTLED:
            return 2 * count
    raise NoReferenceError


def _limit(steps, tol):
    """The converged histogram, and how far from it plain steps are when their error is tol."""
    early = None
    for histogram, error in itertools.islice(steps, STEPS):
        early = histogram if early is None and error <= tol else early
        if error <= tol / 20:
            return histogram, np.abs(histogram - early).sum()
    raise NoReferenceError
