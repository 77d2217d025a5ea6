"""torch's side of derivatives: autograd functions that `torch.func` can transform too.

It starts with a matrix product that ignores the settings that trade digits for speed. torch has no
public way to ask whether a tensor is wrapped by `torch.func`, or whether forward mode is on, so
`is_wrapped` and `in_forward_mode` tell that from the behaviour of public functions.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import floats
from .base import Library, Local, Rule, Shortcut
from .tree import leaves, tree_map, with_leaves
from .types import Array

# Since torch 2.9 each back end has a setting, and asking for the common one may raise.
HAS_ONE_PRECISION = torch.__version__ < "2.9"
BITS_KEPT = dict.fromkeys(["tf32", "high"], floats.TF32)
BITS_KEPT |= dict.fromkeys(["bf16", "medium"], floats.BFLOAT16)


def product(x: Tensor, y: Tensor, *, mapped: bool) -> Tensor:
    """x @ y at full precision, whatever `torch.set_float32_matmul_precision` says.

    If either may be ``mapped``, `vmap` would turn a product with a vector into one of matrices.
    """
    if x.dtype != torch.float32 or (bits := _bits_kept(x)) == floats.FULL:
        # A CPU takes six times as long for a batch of products with columns as for one with rows.
        by_rows = x.ndim > 2 and y.shape[-1] == 1 and x.is_cpu
        return (y.mT @ x.mT).mT if by_rows else x @ y
    # A vector needs no tensor core, and splitting the matrix would take many passes over it.
    if x.shape[-1] == 1:
        return x * y
    if y.shape[-1] == 1:
        unbatched = x.is_cuda and x.ndim == y.ndim == 2 and not mapped
        return torch.mv(x, y[:, 0])[:, None] if unbatched else (x * y.mT).sum(-1, keepdim=True)
    if x.shape[-2] == 1:
        return product(y.mT, x.mT, mapped=mapped).mT
    return cast(Tensor, floats.exact_product(cast(Array, x), cast(Array, y), bits))


def _bits_kept(x: Tensor) -> int:
    if HAS_ONE_PRECISION:
        setting = torch.get_float32_matmul_precision()
    else:
        setting = (
            torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
        ).matmul.fp32_precision
    return BITS_KEPT.get(setting, floats.FULL)


Gradients = tuple[Tensor | None, ...]
_PLAIN = torch.empty(0, device="cpu")
HAS_IS_EXPORTING = torch.__version__ >= "2.7"
# True while our node of a `torch.compile` graph runs. It must take the path that was traced.
IN_NODE: ContextVar[bool] = ContextVar("in_node", default=False)


class Context(Protocol):
    """What autograd hands from a forward pass to its backward pass, with what we put there."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    lib: Library
    rule: Rule[Any]
    solvers: "Solvers"
    skeleton: "Skeleton"

    def save_for_backward(self, *arrays: Tensor) -> None: ...
    def mark_non_differentiable(self, *arrays: Tensor) -> None: ...


class VmapInfo(Protocol):
    batch_size: int


def tensors(tree: object) -> Iterator[Tensor]:
    return cast(Iterator[Tensor], leaves(tree))


def is_wrapped(x: Tensor) -> bool:
    """Whether ``x`` belongs to a `torch.func` transformation, whose tensors have no storage."""
    try:
        x.untyped_storage()
    except NotImplementedError:
        return True
    return False


def is_distributed(x: object) -> bool:
    """Whether it is a `DTensor`, without the second that importing that class takes."""
    return type(x).__name__ == "DTensor"


def is_tracked(tree: object) -> bool:
    """Whether a derivative or a `torch.func` transformation is following any of these arrays."""
    taping, forward = torch.is_grad_enabled(), in_forward_mode()
    for x in tensors(tree):
        if (taping and x.requires_grad) or is_wrapped(x):
            return True
        if forward and forward_ad.unpack_dual(x).tangent is not None:
            return True
    return False


def in_forward_mode() -> bool:
    """Whether forward mode is on at any level. Only then is a tensor's primal another object."""
    return forward_ad.unpack_dual(_PLAIN).primal is not _PLAIN


def is_exporting() -> bool:
    """torch 2.6 cannot tell exporting from compiling, where the same precautions do no harm."""
    return torch.compiler.is_exporting() if HAS_IS_EXPORTING else torch.compiler.is_compiling()


def follows_no_rules() -> bool:
    """Whether custom backward passes are ignored, as in forward mode and exported programs."""
    return in_forward_mode() or is_exporting()


def _without_stale_wrappers(x: Tensor) -> Tensor:
    """``x`` without the wrappers of `torch.func.vjp` calls that have already returned.

    A new `vjp` call fails on those, and any operation takes them off.
    """
    return x.view_as(x) if is_wrapped(x) else x


class Skeleton:
    """A tree without its tensors. Autograd sees only tensors that are arguments themselves."""

    def __init__(self, tree: object) -> None:
        self.fill = functools.partial(with_leaves, tree_map(lambda _: 0, tree))


def _outside_inference(
    backward: Callable[[Context, Tensor], Gradients],
) -> Callable[[Context, Tensor], Gradients]:
    """Leave inference mode for a backward pass that uses autograd, or it would return zeros."""

    def wrapped(ctx: Context, cotangent: Tensor) -> Gradients:
        if not torch.is_inference_mode_enabled():
            return backward(ctx, cotangent)
        with torch.inference_mode(False), torch.no_grad():
            return backward(ctx, cotangent.clone())

    return wrapped


def _is_last_order(cotangent: Tensor, arrays: Sequence[Tensor]) -> bool:
    """Whether the running backward pass is not itself being differentiated or mapped."""
    if torch.is_grad_enabled() or is_wrapped(cotangent):
        return False
    return not any(is_wrapped(x.detach()) for x in arrays)


def _saved(ctx: Context, cotangent: Tensor) -> Iterator[Tensor]:
    arrays = ctx.saved_tensors
    return map(
        Tensor.detach if _is_last_order(cotangent, arrays) else _without_stale_wrappers, arrays
    )


def _pull_back(
    fn: Callable[..., Array], ctx: Context, arrays: Sequence[Tensor], cotangent: Tensor
) -> list[Tensor | None]:
    """The gradients of ``fn(tree)`` for the trailing arguments that autograd asks about."""
    needed = ctx.needs_input_grad[-len(arrays) :]
    moving = {i: x for i, x in enumerate(arrays) if needed[i]}
    if not moving:
        return [None] * len(arrays)

    def of_moving(moved: dict[int, Tensor]) -> Tensor:
        return cast(Tensor, fn(ctx.skeleton.fill(moved.get(i, x) for i, x in enumerate(arrays))))

    if not _is_last_order(cotangent, arrays):
        (gradients,) = torch.func.vjp(of_moving, moving)[1](cotangent, retain_graph=False)
        return [gradients.get(i) for i in range(len(arrays))]
    # The plain tape takes half the time of `torch.func` on a small problem.
    moving = {i: x.detach().requires_grad_() for i, x in moving.items()}
    with torch.enable_grad():
        out = of_moving(moving).requires_grad_()
    found = torch.autograd.grad(out, list(moving.values()), cotangent, materialize_grads=True)
    return list(map(dict(zip(moving, found, strict=True)).get, range(len(arrays))))


def _by_shortcut(
    shortcut: Shortcut | None, ctx: Context, arrays: Sequence[Tensor], cotangent: Tensor
) -> list[Tensor | None] | None:
    """`_pull_back` by a `Shortcut`, or None if that does not give all that is asked for."""
    if shortcut is None or not _is_last_order(cotangent, arrays):
        return None
    needed, places = ctx.needs_input_grad[-len(arrays) :], list(map(id, shortcut.inputs))
    if any(need and id(x) not in places for x, need in zip(arrays, needed, strict=True)):
        return None
    found = dict(zip(places, shortcut.gradients(cotangent), strict=True))
    return [cast(Tensor | None, found.get(id(x))) for x in arrays]


class _Function(torch.autograd.Function):
    def __init_subclass__(cls) -> None:
        """torch asks for the signature at each call, which takes longer than a small product."""
        cls.forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]


class Unwrapped(_Function):
    """Takes tensors out of every transformation. A mapped axis becomes a batch axis."""

    @staticmethod
    def forward(fn: Callable[..., tuple[Tensor, ...]], *arrays: Tensor) -> tuple[Tensor, ...]:
        return fn(*arrays)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(
        info: VmapInfo, in_dims: Sequence[int | None], fn: object, *arrays: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        batched = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(arrays, in_dims[1:], strict=True)
        ]
        out = Unwrapped.apply(fn, *batched)
        return out, (0,) * len(out)


class WithDerivative(_Function):
    """`Library.with_derivative`: the value goes through, and the rule gives its gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        lib: Library,
        rule: Rule[Any],
        skeleton: Skeleton,
        writable: bool,
        value: Tensor,
        *arrays: Tensor,
    ) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.lib, ctx.rule, ctx.skeleton, writable, _, *arrays = inputs
        ctx.save_for_backward(arrays[0] if writable else output, *arrays)

    @staticmethod
    @_outside_inference
    def backward(ctx: Context, cotangent: Tensor) -> Gradients:
        cotangent, (value, *arrays) = _without_stale_wrappers(cotangent), _saved(ctx, cotangent)
        with ctx.lib.scope(value):
            local = ctx.rule(value, ctx.skeleton.fill(arrays))
            shortcut = local.shortcut if isinstance(local, Local) else None
            gradients = _by_shortcut(shortcut, ctx, arrays, cotangent)
            return (None,) * 5 + tuple(gradients or _pull_back(local, ctx, arrays, cotangent))


class Solve(_Function):
    """`Library.solve_linear`, whose backward pass solves the transposed system."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        lib: Library, solvers: "Solvers", skeleton: Skeleton, rhs: Tensor, *arrays: Tensor
    ) -> Tensor:
        return lib.detached(solvers.solver, skeleton.fill(arrays), rhs)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.lib, ctx.solvers, ctx.skeleton, _, *arrays = inputs
        ctx.save_for_backward(output, *arrays)

    @staticmethod
    @_outside_inference
    def backward(ctx: Context, cotangent: Tensor) -> Gradients:
        cotangent, (x, *arrays) = _without_stale_wrappers(cotangent), _saved(ctx, cotangent)
        with ctx.lib.scope(x):
            solvers = ctx.solvers
            adjoint = Solve.apply(ctx.lib, solvers.flip(), ctx.skeleton, cotangent, *arrays)
            # A move of the matrix A adds -<left, dA right>.
            left, right = (x, adjoint) if solvers.flipped else (adjoint, x)
            rest = _pull_back(lambda system: solvers.apply(system, right), ctx, arrays, -left)
        return None, None, None, adjoint, *rest


class Product(_Function):
    """A product that keeps its precision in a backward pass, under autocast or TF32."""

    generate_vmap_rule = True

    @staticmethod
    def forward(lib: Library, x: Tensor, y: Tensor) -> Tensor:
        return product(x, y, mapped=is_wrapped(x) or is_wrapped(y))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.lib = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Context, cotangent: Tensor) -> Gradients:
        (x, y), (_, for_x, for_y) = ctx.saved_tensors, ctx.needs_input_grad
        with ctx.lib.scope(x):
            left = ctx.lib.matmul(cotangent, y.mT) if for_x else None
            right = ctx.lib.matmul(x.mT, cotangent) if for_y else None
        return None, cast(Tensor | None, left), cast(Tensor | None, right)


class UnreadProduct(Product):
    """The derivative of a product, without the time that its value would take."""

    @staticmethod
    def forward(lib: Library, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(()).expand(*x.shape[:-1], y.shape[-1])


@dataclasses.dataclass(frozen=True)
class Solvers:
    """A linear map, a solver for it and one for its transpose; the other way round if flipped."""

    apply: Callable[..., Tensor]
    solver: Callable[..., Tensor]
    transposed: Callable[..., Tensor]
    flipped: bool = False

    def flip(self) -> "Solvers":
        return Solvers(self.apply, self.transposed, self.solver, not self.flipped)
