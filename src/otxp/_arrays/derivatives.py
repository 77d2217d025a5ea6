"""The contract for derivatives: hiding values from them, and giving a value a rule for one."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeAlias, TypeVar

from .control import P
from .tree import T
from .types import Array

Inputs = TypeVar("Inputs")
Rule: TypeAlias = Callable[[Array, Inputs], Callable[[Inputs], Array]]


class Slope:
    """What a rule returns for an entrywise function of its first input: slope x factor.

    The derivative then takes no array of the input's size other than itself.
    """

    def __init__(self, slope: Array, factor: Array) -> None:
        self.slope, self.factor = slope, factor

    def __call__(self, inputs: tuple[Array, ...]) -> Array:
        return self.slope * self.factor * inputs[0]


class Pullback:
    """What a rule returns if it has a short way from a cotangent to its first input's gradient.

    That serves a backward pass that nothing else follows. Otherwise ``general`` is differentiated.
    """

    def __init__(self, general: Callable[..., Array], short: Callable[[Array], Array]) -> None:
        self.general, self.short = general, short

    def __call__(self, inputs: object) -> Array:
        return self.general(inputs)


class Derivatives:
    def is_tracked(self, tree: object) -> bool:
        """Whether a tape is recording these arrays. A compiler that fuses derivatives says no."""
        return False

    def has_hidden_inputs(self, fn: Callable[..., Array], *arrays: Array) -> bool:
        """Whether ``fn`` closes over something that is traced or differentiated."""
        return False

    def constant(self, tree: T) -> T:
        """The same values, hidden from derivatives."""
        return tree

    def in_grad_mode(self, tree: T) -> T:
        """The same values, hidden from derivatives if the caller has switched those off."""
        return tree

    def recording(self) -> AbstractContextManager[object]:
        """A scope in which derivatives are on, whatever the caller's mode."""
        return contextlib.nullcontext()

    def detached(self, fn: Callable[P, T], /, *arrays: P.args, **static: P.kwargs) -> T:
        """Call ``fn`` compiled and hidden from derivatives, so that it may `loop`.

        All arrays, in and out, must start with the same batch axes, and ``fn`` must accept more.
        """
        return fn(*arrays, **static)

    def with_derivative(self, rule: Rule[Inputs], value: Array, inputs: Inputs) -> Array:
        """Declare the constant ``value`` to be a function of ``inputs``.

        ``rule(value, inputs)`` returns a function whose first derivative at ``inputs`` is the
        wanted one; what it evaluates to does not matter. The rule's own arguments can be
        differentiated, and that yields the higher orders. It must not close over arrays.
        """
        return value

    def solve_symmetric(
        self,
        apply: Callable[[Inputs, Array], Array],
        solver: Callable[[Inputs, Array], Array],
        system: Inputs,
        rhs: Array,
    ) -> Array:
        """``solver(system, rhs)``, differentiable as the inverse of ``apply(system, .)``."""
        return solver(system, rhs)
