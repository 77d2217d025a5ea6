"""What all public functions and classes share, so that they are easy to explore at a prompt.

Their signatures are shown without annotations, `dir` lists only their public members, and a call
or look-up that fails in a known way gets its message from `advice`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, ParamSpec, TypeVar, overload

import numpy as np

from .. import _backend
from .._backend import Array, Host, Record, Result
from .._storage.format import Stored
from . import advice

P = ParamSpec("P")
T = TypeVar("T")


@overload
def public(fn: Callable[P, Array]) -> Callable[P, Result]: ...
@overload
def public(fn: Callable[P, T]) -> Callable[P, T]: ...
def public(fn: Callable[P, object]) -> Callable[P, object]:
    """A public function. It runs in the scope of its arrays' library, and is `explained`."""
    return explained(_backend.public(fn))


def explained(fn: Callable[P, T]) -> Callable[P, T]:
    """Give a function or method a short signature, and advice where it is called wrongly."""

    # `torch.compile` cannot trace a method that closes over a signature, so this one does not.
    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return fn(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if message := _advice_for(fn.__name__, short_signature(fn), args, kwargs):
                raise (TypeError if isinstance(error, TypeError) else ValueError)(message) from None
            raise

    call.__signature__ = short_signature(fn)  # type: ignore[attr-defined]
    return call


def _advice_for(
    name: str, signature: inspect.Signature, args: tuple[object, ...], kwargs: dict[str, object]
) -> str | None:
    """A method is named after the class of its object, and shown without ``self``."""
    if "self" in signature.parameters and args:
        name = f"{type(args[0]).__name__}.{name}".removesuffix(".__init__")
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        args = args[1:]
    return advice.for_call(name, signature, args, kwargs)


def short_signature(fn: Callable[..., object]) -> inspect.Signature:
    """The signature without annotations, whose aliases would expand to thousands of characters.

    Type checkers read the source, and `typing.get_type_hints` reads ``__annotations__``.
    """
    parameters = inspect.signature(fn).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def no_attribute(owner: object, title: str, name: str, text: str | None) -> AttributeError:
    """Python's error for a missing attribute, with ``text`` or else its own guess at a typo."""
    message = f"{title} has no attribute {name!r}"
    if text:
        return AttributeError(f"{message}. {text}", name="", obj=owner)
    return AttributeError(message, name=name, obj=owner)


def _public_names(names: Iterable[str]) -> list[str]:
    """Without private names, and without those through which `Record` does its work."""
    return [x for x in names if x.endswith("__") or not (x.startswith("_") or x in _OF_RECORD)]


_OF_RECORD = {*vars(Record), *Record.__annotations__}


class _PublicType(type):
    def __dir__(cls) -> list[str]:
        return _public_names(super().__dir__())


class Public(Stored, metaclass=_PublicType):
    """A public class. Its constructor and its public methods are `explained`."""

    # What to tell someone who takes an object of the class for an array, a number or a tuple.
    _instead_of_array: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                setattr(cls, name, explained(member))

    def __dir__(self) -> list[str]:
        return _public_names(super().__dir__())

    if not TYPE_CHECKING:  # Type checkers should still reject what these methods only explain.

        def __getattr__(self, name: str) -> Any:
            kind = type(self)
            if hasattr(kind, name):  # A property has raised AttributeError. Let that through.
                return object.__getattribute__(self, name)
            table: Mapping[str, str] = advice.ATTRIBUTES.get(kind.__name__, {})
            of_arrays = name in advice.ARRAY_ATTRIBUTES.split() and self._not_an_array()
            text = advice.for_name(name, table) or of_arrays
            raise no_attribute(self, f"{kind.__name__!r} object", name, text)

        def __array__(self, dtype: object = None, copy: object = None) -> Host:
            if dtype != np.dtype(object):
                self._refuse()
            holder = np.empty((), object)  # So that arrays of objects, and pandas, can hold it.
            holder[()] = self
            return holder

        def _refuse(self, *_: object) -> NoReturn:
            raise TypeError(self._not_an_array())

        def _not_an_array(self) -> str:
            kind = type(self).__name__
            return f"A {kind} is not an array, a number or a tuple. {self._instead_of_array}"

        # Without this, `iter` would fall back on `__getitem__` and succeed. A method that gives
        # advice would make pandas take the object for a list.
        __iter__ = None
        __getitem__ = __float__ = __neg__ = __pow__ = __lt__ = __gt__ = _refuse
        __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
