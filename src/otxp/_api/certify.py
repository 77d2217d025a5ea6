"""`certify`: an interval that holds the exact answer."""

from typing import NamedTuple, cast

from .._arrays import Array, Result, library, public
from .._errors import without_derivative
from .._exact.certificate import bounds
from .._exact.partial_certificate import partial_bounds
from .._gromov.coupling import GromovCoupling
from .._kernels import opaque
from .._storage.format import FORMAT, State, require_readable
from .reading import at_its_cheapest
from .solution import Solution


class Certificate(NamedTuple):
    """``lower <= emd(cost, a, b).value <= upper``, for each problem of a batch."""

    lower: Result
    upper: Result

    @property
    def gap(self) -> Result:
        """``upper - lower``."""
        return cast(Result, self.upper - self.lower)

    def __reduce__(self) -> tuple[type, tuple[Array, Array], State]:
        return type(self), (self.lower, self.upper), {"format": FORMAT}

    def __setstate__(self, state: State) -> None:
        require_readable(self, state["format"])


@public
def certify(solution: Solution) -> Certificate:
    """Bound the exact transport cost from any balanced or partial solution, converged or not.

    No linear program is solved, and the work stays on the device. The lower bound is the dual
    value of the potentials after two c-transforms have made them feasible. The upper bound is the
    cost of the plan after it has been rounded onto the exact marginals; for `sinkhorn` it is inf
    if a pair is forbidden. Both allow for rounding, even where that would have to cross a huge
    cost. Otherwise they agree closely for a solution of `emd`. The bounds have no derivative.

    Examples
    --------
    >>> import otxp
    >>> cost = [[0.0, 3.0], [2.0, 0.0]]
    >>> bounds = otxp.certify(otxp.sinkhorn(cost, [0.25, 0.75], eps=0.1))
    >>> bool(bounds.lower <= 0.5 <= bounds.upper < 0.501)
    True
    """
    if not isinstance(solution, Solution):
        raise TypeError(
            f"solution is a {type(solution).__name__}, but must be what sinkhorn or emd returned."
        )
    solution._require_cost()
    coupling = at_its_cheapest(solution._coupling).as_solved
    if isinstance(coupling, GromovCoupling):
        raise TypeError(
            "solution is one of gromov_wasserstein, whose problem is not convex, so its potentials "
            "bound nothing. Compare the values that several starts reach."
        )
    if coupling.problem.relaxed:
        raise ValueError(
            "solution is unbalanced, so there is no exact plan to bound. Solve without rho."
        )
    lib = library(coupling.problem.a)
    pair: tuple[Array, ...] = opaque(
        partial_bounds if coupling.problem.partial else bounds, coupling
    )
    advice = "Stop the gradient of the solution, or differentiate its value."
    pair = tuple(without_derivative("a certificate", x, coupling.problem, advice) for x in pair)
    return Certificate._make(map(lib.squeeze, pair))
