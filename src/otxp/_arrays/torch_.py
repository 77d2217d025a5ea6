"""torch: eager, with derivatives as autograd functions that `torch.func` can transform."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from .._kernels import on_views
from .eager import GPU_TILE, Library, Rule, Slope, Tilewise
from .tree import Array, T, leaves, tree_map, with_leaves

# torch gives a thread no fewer than 2**15 entries, and its calls cost more than NumPy's.
CPU_TILE = 2**18


def _tracked(tree: Any) -> bool:
    """Whether a derivative or a `torch.func` transformation is following any of these arrays."""
    return any(
        (x.requires_grad and torch.is_grad_enabled())
        or _functorch.is_functorch_wrapped_tensor(x)
        or forward_ad.unpack_dual(x).tangent is not None
        for x in leaves(tree)
    )


def _alive(x: Array) -> Array:
    """``x`` without the wrappers of `torch.func.vjp` calls that have returned: a new one trips."""
    inner = _functorch.unwrap_if_dead(x)
    return x if inner is x else _alive(inner)


class _Skeleton:
    """A tree without its tensors. Autograd sees only tensors that are arguments themselves."""

    def __init__(self, tree: Any) -> None:
        self.fill = functools.partial(with_leaves, tree_map(lambda _: 0, tree))


def _outside_inference(backward: Callable[[Any, Array], Any]) -> Callable[[Any, Array], Any]:
    """For a backward pass that tapes. In inference mode nothing is recorded, which gives zeros."""

    def wrapped(ctx: Any, cotangent: Array) -> Any:
        if not torch.is_inference_mode_enabled():
            return backward(ctx, cotangent)
        with torch.inference_mode(False), torch.no_grad():
            return backward(ctx, cotangent.clone())

    return wrapped


def _is_last_order() -> bool:
    """Whether the running backward pass may use a plain tape: no derivative follows it."""
    return not (torch.is_grad_enabled() or _functorch.peek_interpreter_stack())


def _saved(ctx: Any) -> Iterator[Array]:
    return map(torch.Tensor.detach if _is_last_order() else _alive, ctx.saved_tensors)


def _pull_back(fn: Callable[[Any], Array], ctx: Any, arrays: Any, cotangent: Array) -> list[Array]:
    """The gradients of ``fn(tree)`` for the trailing arguments that autograd asks about."""
    needed = ctx.needs_input_grad[-len(arrays) :]
    moving = {i: x for i, x in enumerate(arrays) if needed[i]}
    if not moving:
        return [None] * len(arrays)

    def of_moving(moved: dict[int, Array]) -> Array:
        return fn(ctx.skeleton.fill(moved.get(i, x) for i, x in enumerate(arrays)))

    if not _is_last_order():
        (gradients,) = torch.func.vjp(of_moving, moving)[1](cotangent, retain_graph=False)
        return [gradients.get(i) for i in range(len(arrays))]
    # The plain tape takes half the time of `torch.func` on a small problem.
    moving = {i: x.detach().requires_grad_() for i, x in moving.items()}
    with torch.enable_grad():
        out = of_moving(moving).requires_grad_()
    found = torch.autograd.grad(out, list(moving.values()), cotangent, materialize_grads=True)
    return list(map(dict(zip(moving, found, strict=True)).get, range(len(arrays))))


class _Opaque(torch.autograd.Function):
    """Takes tensors out of every transformation. A mapped axis becomes a batch axis."""

    @staticmethod
    def forward(fn: Callable[..., tuple[Array, ...]], *arrays: Array) -> tuple[Array, ...]:
        return fn(*arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, fn: Any, *arrays: Array) -> Any:
        batched = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(arrays, in_dims[1:], strict=True)
        ]
        out = _Opaque.apply(fn, *batched)
        return out, (0,) * len(out)


class _WithDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(lib: Any, rule: Rule, skeleton: _Skeleton, value: Array, *arrays: Array) -> Array:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        ctx.lib, ctx.rule, ctx.skeleton, _, *arrays = inputs
        ctx.save_for_backward(output, *arrays)

    @staticmethod
    @_outside_inference
    def backward(ctx: Any, cotangent: Array) -> Any:
        cotangent, (value, *arrays) = _alive(cotangent), _saved(ctx)
        with ctx.lib.scope(value):
            local = ctx.rule(value, ctx.skeleton.fill(arrays))
            if isinstance(local, Slope):
                first = (cotangent * local.slope).mul_(local.factor)
                return None, None, None, None, first, *[None] * (len(arrays) - 1)
            return None, None, None, None, *_pull_back(local, ctx, arrays, cotangent)


class _Solve(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(lib: Any, pair: Any, skeleton: _Skeleton, rhs: Array, *arrays: Array) -> Array:
        return lib.opaque(pair.solver, skeleton.fill(arrays), rhs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        ctx.lib, ctx.pair, ctx.skeleton, _, *arrays = inputs
        ctx.save_for_backward(output, *arrays)

    @staticmethod
    @_outside_inference
    def backward(ctx: Any, cotangent: Array) -> Any:
        cotangent, (x, *arrays) = _alive(cotangent), _saved(ctx)
        with ctx.lib.scope(x):
            adjoint = _Solve.apply(ctx.lib, ctx.pair, ctx.skeleton, cotangent, *arrays)
            rest = _pull_back(lambda system: ctx.pair.apply(system, x), ctx, arrays, -adjoint)
        return None, None, None, adjoint, *rest


class _Product(torch.autograd.Function):
    """A product that keeps its precision in a backward pass that is run under autocast."""

    generate_vmap_rule = True

    @staticmethod
    def forward(lib: Any, x: Array, y: Array) -> Array:
        return x @ y

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Array) -> None:
        ctx.lib = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Any:
        (x, y), (_, for_x, for_y) = ctx.saved_tensors, ctx.needs_input_grad
        with ctx.lib.scope(x):
            return None, cotangent @ y.mT if for_x else None, x.mT @ cotangent if for_y else None


class _UnreadProduct(_Product):
    """The derivative of a product, without the time that its value would take."""

    @staticmethod
    def forward(lib: Any, x: Array, y: Array) -> Array:
        return x.new_zeros(()).expand(*x.shape[:-1], y.shape[-1])


class _Pair:
    def __init__(self, apply: Any, solver: Any) -> None:
        self.apply, self.solver = apply, solver


class Torch(Library):
    def __init__(self, example: Array) -> None:
        super().__init__(example)
        standard, self.xp = self.xp, types.ModuleType(self.xp.__name__)
        # `vmap` has a rule for `movedim`, and none for its alias.
        vars(self.xp).update(vars(standard), moveaxis=torch.movedim)
        self.name = "torch"

    @contextlib.contextmanager
    def scope(self, like: Array) -> Iterator[None]:
        kind = like.device.type
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        full_precision = torch.autocast(kind, enabled=False) if casting else np.errstate()
        with full_precision, super().scope(like):
            yield

    def objection(self, x: Array) -> str | None:
        if x.is_nested:
            return "is a nested tensor, which is ragged. Pad it, and give the padding weight zero."
        if x.is_meta:
            return "is on the meta device, so it has no values. Move it to a real one."
        return None if x.layout == torch.strided else "is a sparse tensor. Pass a dense one."

    def memory(self, like: Array) -> float:
        if like.is_cuda:
            return float(torch.cuda.get_device_properties(like.device).total_memory)
        return super().memory(like)

    def tile(self, like: Array) -> int:
        return CPU_TILE if like.is_cpu else GPU_TILE

    def floats(self, like: Array) -> tuple[Any, Any]:
        return torch.get_default_dtype(), torch.float32 if like.is_mps else torch.float64

    def from_numpy(self, x: Any, like: Array, dtype: Any = None) -> Array:
        # torch takes neither read-only memory nor negative strides.
        x = np.require(x, requirements=["C", "W"])
        return torch.from_numpy(x).to(device=like.device, dtype=dtype)

    def to_numpy(self, x: Array) -> Any:
        return x.numpy(force=True)

    def host_view(self, *arrays: Array) -> list[Any] | None:
        if not arrays[0].is_cpu or _tracked(arrays) or _functorch.peek_interpreter_stack():
            return None
        return [self.to_numpy(x) for x in arrays]

    def adopt(self, x: Any) -> Array:
        return torch.from_numpy(np.require(x, requirements="W"))

    def snapshot(self, x: Array) -> Array:
        return x.clone()

    def at_least(self, x: Array, bound: Any) -> Array:
        return torch.clamp(x, min=bound)

    def at_most(self, x: Array, bound: Any) -> Array:
        return torch.clamp(x, max=bound)

    def clip(self, x: Array, low: Any, high: Any) -> Array:
        if torch.is_tensor(low) != torch.is_tensor(high):
            return super().clip(x, low, high)
        return torch.clamp(x, low, high)

    def matmul(self, x: Array, y: Array) -> Array:
        autocastable = x.dtype == torch.float32 and _tracked((x, y))
        return _Product.apply(self, x, y) if autocastable else x @ y

    def total(self, x: Array) -> Array:
        return x.sum(-1, keepdim=True)

    def largest(self, x: Array) -> Array:
        return x.amax(-1, keepdim=True)

    def solve(self, matrix: Array, rhs: Array) -> Array:
        return torch.linalg.solve_ex(matrix, rhs).result

    def scatter_add(self, index: Array, values: Array, size: int) -> Array:
        total = values.new_zeros((*values.shape[:-2], size, values.shape[-1]))
        return total.scatter_add(-2, index[..., None].expand(values.shape), values)

    def known(self, flags: Array) -> bool:
        answers: list[bool] = []  # Under `vmap`, this looks at the whole batch.
        self._unwrapped(lambda flags: answers.append(bool(flags.all())), (flags,))
        return answers[0]

    def map_rows(self, fn: Tilewise, rows: Any, shared: Any, width: int) -> tuple[Array, Array]:
        if _tracked((rows, shared)):
            return fn(rows, shared)
        return super().map_rows(fn, rows, shared, width)

    def stream_rows(self, fn: Tilewise, rows: Any, shared: Any, width: int) -> tuple[Array, Array]:
        untracked = functools.partial(super().map_rows, fn, width=width)
        joined, summed = self._unwrapped(untracked, (rows, shared))
        if not _tracked((rows, shared)):
            return joined, summed
        step = self.rows_per_tile(next(leaves(rows)), width)
        pieces = zip(*(x.split(step, -2) for x in leaves(rows)), strict=True)
        tiles = [(with_leaves(rows, piece), shared) for piece in pieces]

        def attach(result: int, value: Array, tile: Any) -> Array:
            """Each tile is computed again when its derivative is due."""
            return self.with_derivative(lambda *_: lambda tile: fn(*tile)[result], value, tile)

        if joined is not None:
            pairs = zip(joined.split(step, -2), tiles, strict=True)
            joined = torch.cat([attach(0, value, tile) for value, tile in pairs], -2)
        if summed is not None:
            zero = torch.zeros_like(summed)
            summed = sum((attach(1, zero, tile) for tile in tiles), summed)
        return joined, summed

    def report(self, fn: Callable[..., None], *arrays: Array, staged: bool = True) -> None:
        self._unwrapped(super().report, arrays, fn)

    def on_host(self, fn: Callable[..., T], like: T, *arrays: Any) -> T:
        def call(*arrays: Any) -> T:
            return Library.on_host(self, fn, like, *arrays)

        return self._unwrapped(call, arrays)  # type: ignore[no-any-return]

    def is_tracked(self, tree: Any) -> bool:
        return _tracked(tree)

    def has_hidden_inputs(self, fn: Callable[..., Array], *arrays: Array) -> bool:
        with torch.enable_grad():
            return bool(fn(*self.constant(arrays)).requires_grad)

    def constant(self, tree: T) -> T:
        return tree_map(torch.Tensor.detach, tree)

    def in_grad_mode(self, tree: T) -> T:
        return tree if torch.is_grad_enabled() else self.constant(tree)

    def recording(self) -> AbstractContextManager[Any]:
        return torch.set_grad_enabled(not torch.is_inference_mode_enabled())

    def opaque(self, fn: Callable[..., T], *arrays: Any, **static: Any) -> T:
        return self._unwrapped(functools.partial(on_views, **static), arrays, fn)  # type: ignore[no-any-return]

    def _unwrapped(self, fn: Callable[..., Any], tree: Any, *first: Any) -> Any:
        tree = self.constant(tree)
        if not _functorch.peek_interpreter_stack():
            return fn(*first, *tree)
        result = None

        def flat(*arrays: Array) -> tuple[Array, ...]:
            nonlocal result
            result = fn(*first, *with_leaves(tree, arrays))
            return tuple(x.detach() for x in leaves(result))

        arrays = _Opaque.apply(flat, *leaves(tree))
        return with_leaves(result, arrays)

    def with_derivative(self, rule: Rule, value: Array, inputs: Any) -> Array:
        if not _tracked(inputs):
            return value
        return _WithDerivative.apply(self, rule, _Skeleton(inputs), value, *leaves(inputs))

    def unread_matmul(self, x: Array, y: Array) -> Array:
        return _UnreadProduct.apply(self, x, y)

    def solve_symmetric(
        self,
        apply: Callable[[Any, Array], Array],
        solver: Callable[[Any, Array], Array],
        system: Any,
        rhs: Array,
    ) -> Array:
        return _Solve.apply(self, _Pair(apply, solver), _Skeleton(system), rhs, *leaves(system))
