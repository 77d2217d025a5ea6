"""The contract for derivatives: hiding values from them, and giving a value a rule for one."""

import contextlib
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from .control import P
from .tree import T
from .types import Array

Inputs = TypeVar("Inputs")
Rule: TypeAlias = Callable[[Array, Inputs], Callable[[Inputs], Array]]


class Shortcut(NamedTuple):
    """From a cotangent to the gradients of some inputs, with less work than a tape would take.

    It serves a first derivative for no other inputs than these, so it may work in place.
    """

    inputs: tuple[Array, ...]
    gradients: Callable[[Array], tuple[Array, ...]]


@dataclasses.dataclass
class Local(Generic[Inputs]):
    """What a rule returns if it has a `Shortcut` beside its function."""

    fn: Callable[[Inputs], Array]
    shortcut: Shortcut | None

    def __call__(self, inputs: Inputs) -> Array:
        return self.fn(inputs)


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

    def for_later_derivatives(self, x: Array) -> Array:
        """An argument, tracked if a program is being recorded that may be differentiated later."""
        return x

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

    def with_derivative(
        self, rule: Rule[Inputs], value: Array, inputs: Inputs,
        formula: Callable[[Inputs], Array] | None = None, writable: bool = False,
    ) -> Array:  # fmt: skip
        """Declare the constant ``value`` to be a function of ``inputs``.

        ``rule(value, inputs)`` returns a function whose first derivative at ``inputs`` is the
        wanted one; what it evaluates to does not matter. The rule's own arguments can be
        differentiated, and that yields the higher orders. It must not close over arrays.

        torch's forward mode and exported programs follow no rule, and need the value's ``formula``.
        A result that is ``writable`` is not kept, so its rule gets a stand-in for it.
        """
        return value

    def if_differentiated(
        self, fn: Callable[[Inputs], T], arrays: object, inputs: Inputs, otherwise: T
    ) -> T:
        """The constant ``fn(inputs)`` if ``arrays`` are differentiated, and else ``otherwise``."""
        return fn(self.constant(inputs)) if self.is_tracked(arrays) else otherwise

    def takes_shortcuts(self, tree: object) -> bool:
        """Whether a plain tape is recording these arrays, whose gradients a `Shortcut` can give."""
        return False

    def stamp(self, x: Array) -> tuple[int, int] | None:
        """Where ``x`` lies and how often it was written to, if the library counts that."""
        return None

    def recomputed(
        self, fn: Callable[[Inputs], tuple[Array, T]], inputs: Inputs
    ) -> tuple[Array, T]:
        """``fn(inputs)``: a value, and constants. A derivative keeps nothing from in between."""
        return fn(inputs)

    def solve_linear(
        self,
        apply: Callable[[Inputs, Array], Array],
        solver: Callable[[Inputs, Array], Array],
        system: Inputs,
        rhs: Array,
        transposed: Callable[[Inputs, Array], Array] | None = None,
    ) -> Array:
        """``solver(system, rhs)``, differentiable as the inverse of ``apply(system, .)``.

        That map must be symmetric, unless there is a solver for the ``transposed`` one.
        """
        return solver(system, rhs)
