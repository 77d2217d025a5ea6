"""JAX: every loop and branch is traced, and a derivative is a rule for tangents."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .base import GPU_TILE, Given, Inputs, Joined, Library, Rows, Rule, State, Summed
from .floats import as_keys, from_keys
from .tree import Record, T, leaves
from .types import Device, DType, Host, Namespace, Shape

# XLA splits each operation over its threads, which takes larger tiles than a cache would ask for.
CPU_TILE = 2**20
# The share of a GPU's memory that a tile and its temporaries may take.
TILE_SHARE = 1 / 8
# A turn of `recompute_below` takes about as long as this many coordinates of all pairs.
COORDINATES_PER_TURN = 4
# Up to this many values are searched for by comparing each with every entry.
FEW_SEARCHES = 16

# Inside `shard_map`, an array's type says along which axes of the mesh it varies.
#
# A loop's state must keep its type, and two branches must agree on theirs. So whatever passes
# through them is declared to vary wherever anything that they were given does.

P = ParamSpec("P")
Axes = frozenset[str]


def axes_of(*trees: object) -> Axes:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    return frozenset().union(*map(_own_axes, jax.tree.leaves(trees)))


def _own_axes(x: jax.Array) -> Axes:
    kind = jax.typeof(x)
    return cast(Axes, kind.mat.varying if hasattr(kind, "mat") else kind.vma)  # The name in 0.8.


def varying(axes: Axes, tree: T) -> T:
    if not axes:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _own_axes(x)), to="varying"), tree)


def with_varying_result(axes: Axes, fn: Callable[P, T]) -> Callable[P, T]:
    if not axes:
        return fn
    return lambda *args, **kwargs: varying(axes, fn(*args, **kwargs))


Tiled = tuple[Any, Any]  # Each is an array or None, as `Control.map_rows` says.


def _register(kind: type[Record]) -> None:
    names = kind.dynamic + kind.static
    jax.tree_util.register_pytree_node(
        kind,
        lambda record: (
            tuple(getattr(record, name) for name in kind.dynamic),
            tuple(getattr(record, name) for name in kind.static),
        ),
        lambda static, arrays: kind.assemble(dict(zip(names, (*arrays, *static), strict=True))),
    )


for _kind in Record.kinds:
    _register(_kind)
Record.on_new_kind.append(_register)


def _traced(tree: object) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in leaves(tree))


def _device_of(x: Array) -> Any:
    """The array's device. While tracing nobody knows it, and it is taken to be the default one."""
    if not _traced(x):
        return next(iter(x.sharding.addressable_devices))
    chosen = jax.default_device.value  # A device, the name of a platform, or None.
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def _has_cpu_platform() -> bool:
    """A callback to the host needs it, and `JAX_PLATFORMS=cuda` removes it."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def _require_host(purpose: str, remedy: str) -> None:
    if not _has_cpu_platform():
        raise RuntimeError(
            f"To {purpose} while JAX traces, otxp calls back to Python on the CPU. That needs "
            f"JAX's CPU platform, which is switched off. Add cpu to JAX_PLATFORMS, or {remedy}."
        )


def _call_back(fn: Callable[..., None], *arrays: Array) -> None:
    jax.debug.callback(lambda *values: fn(*map(np.asarray, values)), *arrays)


def _once_for_the_batch(fn: Callable[..., T]) -> Callable[..., T]:
    """Under `vmap`, call ``fn`` once on arrays with the mapped axis in front, not once for each."""
    call = jax.custom_batching.custom_vmap(fn)

    @call.def_vmap
    def batched(size: int, mapped: list[bool], *arrays: Array) -> tuple[T, object]:
        pairs = zip(arrays, mapped, strict=True)
        out = call(*(x if m else jnp.broadcast_to(x, (size, *x.shape)) for x, m in pairs))
        return out, jax.tree.map(lambda _: False, out)

    return call


# `Jax.try_to_warn` as an operation of its own. Whether a program is exported is not known while it
# is traced, only when it is lowered, and only a primitive gets a say then.
_try_to_warn = Primitive("otxp_try_to_warn")
_try_to_warn.def_abstract_eval(lambda *_, warn: jax.core.ShapedArray((), np.dtype(bool)))


def _warn_now(*arrays: Array, warn: Callable[..., None]) -> Array:
    warn(*map(np.asarray, arrays))
    return jnp.asarray(True)


def _lower_warning(context: Any, *args: Any, warn: Callable[..., None]) -> Any:
    """A callback, unless it would keep the program from being exported, cached or run."""
    # JAX documents no way to ask this. Its own rules read the same field.
    exported = context.module_context.lowering_parameters.for_export
    cached = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    calls_back = not exported and not cached and _has_cpu_platform()

    def program(*arrays: Array) -> Array:
        if calls_back:
            _call_back(warn, *arrays)
        return jnp.asarray(calls_back)

    return mlir.lower_fun(program, multiple_results=False)(context, *args)


_try_to_warn.def_impl(_warn_now)
mlir.register_lowering(_try_to_warn, _lower_warning)


def _broadcasting() -> AbstractContextManager[object]:
    """Our code broadcasts as the array API says, even if the caller forbids that in their own."""
    return jax.numpy_rank_promotion("allow")


@functools.cache
def _jitted(fn: Callable[..., T], static: tuple[str, ...]) -> Callable[..., T]:
    return jax.jit(fn, static_argnames=static)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(rule: Rule[Inputs], value: Array, inputs: Inputs) -> Array:
    return value


def _tangent(
    rule: Rule[Inputs], primals: tuple[Array, Inputs], tangents: tuple[Array, Inputs]
) -> tuple[Array, Array]:
    value, inputs = primals
    value = _with_derivative(rule, value, inputs)
    arrays, structure = jax.tree.flatten(inputs)
    # Inputs that do not move are left out: zero times an infinite cost would be NaN.
    moving = {
        i: t for i, t in enumerate(jax.tree.leaves(tangents[1])) if type(t) is not SymbolicZero
    }

    def of_moving(moved: dict[int, Array]) -> Array:
        near = jax.tree.unflatten(structure, [moved.get(i, x) for i, x in enumerate(arrays)])
        return cast(Array, local(near))

    with _broadcasting():  # A rule may be traced long after the call has returned.
        local = rule(value, inputs)
        return value, jax.jvp(of_moving, ({i: arrays[i] for i in moving},), (moving,))[1]


_with_derivative.defjvp(_tangent, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _if_differentiated(
    fn: Callable[[Inputs], T], arrays: object, inputs: Inputs, otherwise: T
) -> T:
    return otherwise


@_if_differentiated.defjvp
def _differentiated(
    fn: Callable[[Inputs], T], primals: tuple[object, Inputs, T], _: object
) -> tuple[T, T]:
    """JAX calls this only if ``arrays`` have a tangent, since the others are constants."""
    with _broadcasting():
        result = lax.stop_gradient(fn(lax.stop_gradient(primals[1])))
    return result, jax.tree.map(jnp.zeros_like, result)


@jax.custom_batching.custom_vmap
def _all(flags: Array) -> Array:
    return jnp.all(flags)


# One answer for all mapped problems, so that a conditional still runs only one branch.
_all.def_vmap(lambda size, mapped, flags: (_all(flags), False))


class Jax(Library):
    traces = True

    def __init__(self, example: Array) -> None:
        # Older ones drop the callback in `report`, and with it every warning under `jit`.
        if jax.__version_info__ < (0, 8, 3):
            raise ImportError(f"otxp needs JAX 0.8.3 or later, but this is {jax.__version__}.")
        self.xp, self.name = cast(Namespace, jnp), "jax"

    def device(self, x: Array) -> Device:
        return None  # An array that is not committed follows the ones that are.

    def place(self, x: Array) -> Device:
        bound = not _traced(x) and x.committed and len(x.devices()) == 1
        return x.device if bound else None

    def why_refused(self, x: Array) -> str | None:
        if any(jax.typeof(x).sharding.spec):
            return "is sharded over an explicit mesh axis. Make the mesh with AxisType.Auto."
        return None

    @contextlib.contextmanager
    def scope(self, like: Array) -> Iterator[None]:
        with _broadcasting(), super().scope(like):
            yield

    def memory(self, like: Array) -> float:
        """Of all devices, unless the array is bound to one: `jit` may spread it over them."""
        limit = (_device_of(like).memory_stats() or {}).get("bytes_limit")
        if limit is None:
            return super().memory(like) * jax.process_count()
        return float(
            limit * (1 if self.place(like) else jax.device_count(_device_of(like).platform))
        )

    def is_in_host_memory(self, like: Array) -> bool:
        """Not while tracing, since the program may run later, or on several machines."""
        here = _device_of(like).platform == "cpu" and jax.process_count() == 1
        return here and not self.is_traced(like)

    def _free_memory(self, like: Array, *, wanted: float) -> float:
        """A compiled program runs later too, so it gets a fixed share rather than what is free."""
        return (_device_of(like).memory_stats() or {}).get("bytes_limit", math.inf) * TILE_SHARE

    def tile(self, like: Array) -> int:
        return CPU_TILE if _device_of(like).platform == "cpu" else GPU_TILE

    def floats(self, like: Array) -> tuple[DType, DType]:
        return jnp.result_type(float), jnp.result_type(float)

    def bulk_float(self, like: Array) -> DType:
        return self.floats(like)[1] if _device_of(like).platform == "cpu" else like.dtype

    def allows_ragged(self, like: Array) -> bool:
        """Such work goes through `on_host`, so only where that copies and traces nothing."""
        if self.is_traced(like):
            return False
        return [device.platform for device in (self.constant(like) + 0).devices()] == ["cpu"]

    def to_numpy(self, x: Array) -> Host:
        return np.asarray(x)

    def from_numpy(self, x: Host, like: Array, dtype: DType = None) -> Array:
        # JAX may share NumPy's memory, or read it only later, when the caller has reused it.
        return jnp.asarray(np.array(x, cast(Any, dtype)))

    def snapshot(self, x: Array) -> Array:
        return x

    # `maximum` and `minimum` would halve the derivative at the bound.
    def at_least(self, x: Array, bound: Array | float) -> Array:
        return jnp.where(x < bound, bound, x)

    def at_most(self, x: Array, bound: Array | float) -> Array:
        return jnp.where(x > bound, bound, x)

    def square(self, x: Array) -> Array:
        # Without the bound, XLA fuses the product into the next sum, but only in some programs.
        return self.at_most(x * x, float(jnp.finfo(x.dtype).max))

    def matmul(self, x: Array, y: Array) -> Array:
        return jnp.matmul(x, y, precision="highest")  # A GPU's default keeps three digits.

    def ordered(self, x: Array) -> Array:
        """On a CPU, XLA sorts integers three times as fast."""
        return cast(Array, from_keys(jnp.sort(as_keys(x), axis=-1, stable=False)))

    def searchsorted(self, rising: Array, values: Array) -> Array:
        # For a few values, comparing all pairs compiles sooner than a bisection.
        method = "compare_all" if values.shape[-1] <= FEW_SEARCHES else "scan"
        search = functools.partial(jnp.searchsorted, method=method)
        return cast(Array, jnp.vectorize(search, signature="(n),(k)->(k)")(rising, values)).astype(
            int
        )

    def smallest(self, x: Array, k: int) -> Array:
        return lax.top_k(-x, k)[1].astype(int)

    def uniforms(self, rng: object, shape: Shape, like: Array) -> Array | None:
        if not isinstance(rng, Array):
            return None
        is_seed = rng.ndim == 0 and jnp.issubdtype(rng.dtype, jnp.integer)
        return jax.random.uniform(jax.random.key(rng) if is_seed else rng, shape)

    def is_traced(self, x: Array) -> bool:
        return _traced(self.constant(x) + 0)  # Under `jit`, also for an array from outside.

    def scatter_add(self, index: Array, values: Array, size: int) -> Array:
        total = jnp.zeros((*values.shape[:-2], size, values.shape[-1]), values.dtype)
        return total.at[(*jnp.indices(index.shape, sparse=True)[:-1], index)].add(values)

    def scatter_min(self, index: Array, values: Array, size: int, initial: float) -> Array:
        least = jnp.full((*values.shape[:-1], size), initial, values.dtype)
        return least.at[(*jnp.indices(index.shape, sparse=True)[:-1], index)].min(values)

    def recompute_below(
        self, matrix: Array, least: Array, fn: Callable[[Array, Array], Array], x: Array, y: Array
    ) -> Array:
        # Shapes cannot depend on values, so this takes one entry of each row at a time, or all.
        def one_in_each_row(state: tuple[Array, Array]) -> tuple[Array, Array]:
            matrix, low = state
            column = jnp.argmax(low, axis=-1, keepdims=True)
            chosen = low & (jnp.arange(low.shape[-1]) == column)
            values = fn(x, jnp.take_along_axis(y, column, axis=-2))[..., None]
            return jnp.where(chosen, values, matrix), low & ~chosen

        def by_turns(matrix: Array, low: Array) -> Array:
            return lax.while_loop(lambda s: jnp.any(s[1]), one_in_each_row, (matrix, low))[0]

        def at_once(matrix: Array, low: Array) -> Array:
            return jnp.where(low, cast(Any, self).between_all(fn, x, y), matrix)

        def recompute(matrix: Array) -> Array:
            low = matrix < least
            few = COORDINATES_PER_TURN * jnp.sum(low, axis=-1) <= x.shape[-1]
            return self.either(few, by_turns, at_once, matrix, low)

        if matrix.size == 0:
            return matrix
        return self.when(
            jnp.any(jnp.min(matrix, axis=-1, keepdims=True) < least), recompute, matrix
        )

    def known(self, flags: Array) -> bool:
        answer = jnp.all(flags)
        return not _traced(answer) and bool(answer)

    def compiled(self, fn: Callable[..., T], /, *arrays: object, **static: object) -> T:
        return _jitted(fn, tuple(static))(*varying(axes_of(arrays), arrays), **static)

    def steps_per_turn(self, potential: Array) -> int:
        """On a GPU, XLA asks the host whether to take each turn."""
        return super().steps_per_turn(potential) if _device_of(potential).platform == "gpu" else 1

    def loop(self, step: Callable[[Given, State], State], given: Given, state: State) -> State:
        def running(state: State) -> Array:
            return jnp.any(cast(Array, state.running))

        axes = axes_of(given, state)
        turn = with_varying_result(axes, functools.partial(step, given))
        return lax.while_loop(running, turn, varying(axes, state))

    def when(self, flag: Array | bool, step: Callable[[T], T], state: T) -> T:
        # A loop of at most one step: under `vmap`, a conditional would run both its branches.
        axes = axes_of(flag, state)
        once = with_varying_result(axes, lambda s: (False, step(s[1])))
        return lax.while_loop(lambda s: s[0], once, varying(axes, (flag, state)))[1]

    def either(
        self, flags: Array, yes: Callable[..., T], no: Callable[..., T], *arrays: object
    ) -> T:
        axes = axes_of(flags, arrays)
        branches = (with_varying_result(axes, fn) for fn in (yes, no))
        return lax.cond(_all(flags), *branches, *varying(axes, arrays))

    def repeat(self, times: int, step: Callable[[T], T], state: T) -> T:
        if times < 2:
            return super().repeat(times, step, state)
        turn = with_varying_result(axes_of(state), step)
        return lax.scan(lambda state, _: (turn(state), None), state, length=times)[0]

    def scan(
        self, step: Callable[[T, Given], T], state: T, items: tuple[Given, ...]
    ) -> tuple[T, ...]:
        if len(items) < 2 or len({tuple(x.shape for x in leaves(item)) for item in items}) > 1:
            return super().scan(step, state, items)
        axes, stacked = axes_of(state, items), jax.tree.map(lambda *x: jnp.stack(x), *items)
        turn = with_varying_result(axes, lambda state, item: (step(state, item),) * 2)
        states = lax.scan(turn, varying(axes, state), stacked)[1]
        return tuple(jax.tree.map(operator.itemgetter(k), states) for k in range(len(items)))

    def map_rows(
        self,
        fn: Callable[[Rows, Given], tuple[Joined, Summed]],
        rows: Rows,
        shared: Given,
        width: int,
    ) -> tuple[Joined, Summed]:
        return fn(rows, shared)  # XLA fuses the scratch away.

    def stream_rows(
        self, fn: Callable[[Rows, Given], Tiled], rows: Rows, shared: Given, width: int
    ) -> Tiled:
        first = next(leaves(rows))
        n = first.shape[-2]
        # A power of two, so that the usual meshes divide it.
        size = 2 ** self._rows_per_tile(first, width).bit_length()
        count = n // size
        if count < 2:
            return fn(rows, shared)

        # A tile takes every count-th row, so that rows sharded over devices stay where they are.
        def split(x: Array) -> Array:
            x = x[..., : size * count, :].reshape(*x.shape[:-2], size, count, x.shape[-1])
            return jnp.moveaxis(x, -2, 0)

        def visit(summed: Array, tile: Rows) -> tuple[Array, Array]:
            piece, term = jax.checkpoint(fn, prevent_cse=False)(tile, shared)
            return jax.tree.map(jnp.add, summed, term), piece

        rest, summed = fn(jax.tree.map(lambda x: x[..., size * count :, :], rows), shared)
        summed, pieces = lax.scan(visit, summed, jax.tree.map(split, rows))
        if pieces is None:
            return None, summed
        joined = jnp.moveaxis(pieces, 0, -2).reshape(*rest.shape[:-2], -1, rest.shape[-1])
        # An empty rest is left unused, so that the program does not hold ``fn`` twice.
        return jnp.concat([joined, rest], axis=-2) if n % size else joined, summed

    def report(self, fn: Callable[..., None], *arrays: Array, staged: bool = True) -> None:
        arrays = self.constant(arrays)
        if not _traced(arrays):
            return super().report(fn, *arrays)
        if staged:
            _require_host("warn or show progress", "pass warn=False and progress=False")
            _once_for_the_batch(lambda *arrays: _call_back(fn, *arrays))(*arrays)
        return None

    def try_to_warn(self, warn: Callable[..., None], *arrays: Array) -> Array | bool:
        arrays = self.constant(arrays)
        if not _traced(arrays):
            return bool(super().try_to_warn(warn, *arrays))
        return cast(
            Array, _once_for_the_batch(lambda *x: _try_to_warn.bind(*x, warn=warn))(*arrays)
        )

    def on_host(self, fn: Callable[..., T], like: Callable[[], T], *arrays: object) -> T:
        arrays = self.constant(arrays)
        if not _traced(arrays):
            out = super().on_host(fn, like, *arrays)
            device = self.place(jax.tree.leaves(arrays)[0])
            return jax.device_put(out, device)
        _require_host("solve exactly", "call this outside of jit and vmap")
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like())

        def call(*values: object) -> object:
            with np.errstate(all="ignore"):
                out = fn(*jax.tree.map(np.asarray, values), traced=True)
                return jax.tree.map(lambda x, shape: np.asarray(x, shape.dtype), out, shapes)

        return cast(T, jax.pure_callback(call, shapes, *arrays, vmap_method="broadcast_all"))

    def has_hidden_inputs(self, fn: Callable[..., Array], *arrays: Array) -> bool:
        return _traced(tuple(jax.make_jaxpr(fn)(*arrays).consts))

    def constant(self, tree: T) -> T:
        return lax.stop_gradient(tree) if _traced(tree) else tree

    def detached(self, fn: Callable[..., T], /, *arrays: object, **static: object) -> T:
        return self.compiled(fn, *self.constant(arrays), **static)

    def with_derivative(
        self,
        rule: Rule[Inputs],
        value: Array,
        inputs: Inputs,
        formula: object = None,
        writable: bool = False,
    ) -> Array:
        return _with_derivative(rule, *varying(axes_of(value, inputs), (value, inputs)))

    def if_differentiated(
        self, fn: Callable[[Inputs], T], arrays: object, inputs: Inputs, otherwise: T
    ) -> T:
        given = varying(axes_of(arrays, inputs), (arrays, *self.constant((inputs, otherwise))))
        return self.constant(_if_differentiated(fn, *given))

    def recomputed(self, fn: Callable[[Inputs], T], inputs: Inputs) -> T:
        return jax.checkpoint(fn, prevent_cse=False)(inputs)

    def solve_linear(
        self,
        apply: Callable[[Inputs, Array], Array],
        solver: Callable[[Inputs, Array], Array],
        system: Inputs,
        rhs: Array,
        transposed: Callable[[Inputs, Array], Array] | None = None,
    ) -> Array:
        system, rhs = varying(axes_of(system, rhs), (system, rhs))
        fixed = self.constant(system)
        matvec, solve = functools.partial(apply, system), lambda _, rhs: solver(fixed, rhs)
        if transposed is None:
            return lax.custom_linear_solve(matvec, rhs, solve, symmetric=True)
        # JAX transposes the map at once. Some kernels allow that only of their derivative.
        linear = jax.linearize(matvec, jnp.zeros_like(rhs))[1]
        return lax.custom_linear_solve(linear, rhs, solve, lambda _, rhs: transposed(fixed, rhs))
