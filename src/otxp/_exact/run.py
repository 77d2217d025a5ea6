"""Take a checked problem to an exact solver on the host, and its answer back."""

import functools
import math

import numpy as np

from .._backend import Array, Host, library, squeeze
from .._core.cost import Arrays
from .._core.problem import Problem, Status
from .coupling import ExactCoupling
from .host import blank_vertex, solve_on_host
from .partial import PartialCoupling, partial_error, solve_partial
from .vertex import Indices, Vertex, weighted_median


def run(problem: Problem, *, lp: bool, rounding: float) -> tuple[ExactCoupling, Status]:
    lib = library(problem.a)
    if isinstance(problem.a, np.ndarray):  # Nothing has to travel.
        *vertex, error = _answer(problem, lp=lp, rounding=rounding, traced=False)
    else:
        solve = functools.partial(_answer, lp=lp, rounding=rounding)
        like = functools.partial(lib.compiled, _blank, *lib.constant((problem.a, problem.b)))
        *vertex, error = lib.on_host(solve, like, problem)
    kind = PartialCoupling if problem.partial else ExactCoupling
    return kind(problem, *vertex), lib.compiled(_status, error)


def _blank(a: Array, b: Array) -> Arrays:
    return *blank_vertex(a, b), a[..., :1]


def _answer(problem: Problem, *, lp: bool, rounding: float, traced: bool) -> Arrays:
    """The fields of the vertex in the problem's dtype, and the error of the plan that they hold."""
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    solve = solve_partial if problem.partial else solve_on_host
    vertex = solve(problem, lp=lp, rounding=rounding, traced=traced)
    rows, columns, masses, f, g = vertex if a.dtype == np.float64 else _narrowed(vertex, b)
    of_rows, of_columns = _sums(rows, masses, a), _sums(columns, masses, b)
    if problem.partial:
        error = partial_error(problem, of_rows, of_columns)
    else:
        missed = np.add.reduce(np.abs(of_rows - a), -1) + np.add.reduce(np.abs(of_columns - b), -1)
        error = missed / np.add.reduce(a, -1)
    return rows, columns, masses, f, g, np.asarray(error, a.dtype)[..., None]


def _narrowed(vertex: Vertex, b: Host) -> Vertex:
    """The vertex in the dtype of b. A free constant far from 0 would use up the duals' digits."""
    centre = weighted_median(vertex.g, b)
    fields = vertex.masses, vertex.f + centre, vertex.g - centre
    return Vertex(vertex.rows, vertex.columns, *(x.astype(b.dtype) for x in fields))


def _sums(index: Indices, masses: Host, weights: Host) -> Host:
    """One marginal, in float64."""
    shape = weights.shape
    if len(shape) > 1:  # Each problem gets bins of its own.
        index = index + shape[-1] * np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
    return np.bincount(index.ravel(), masses.ravel(), weights.size).reshape(shape)


def _status(error: Array) -> Status:
    lib = library(error)
    xp, zeros = lib.xp, lib.full(error.shape, 0.0, error)
    fields = error, xp.isfinite(error), xp.astype(zeros, xp.int32), zeros
    return Status(*map(squeeze, fields))
