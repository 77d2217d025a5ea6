"""A call as one node of `torch.compile`'s graph.

Dynamo, the compiler's first stage, reads Python and could follow little of ours. The second stage
only runs each node on tensors without values, as `torch.export` does, and that our code can do. A
node takes and gives plain tensors and numbers. So the tuples and records around them are stored
here as an `Outline` while Dynamo runs, and the node gets the number of that.
"""

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .base import Processes
from .torch_autograd import IN_NODE, is_distributed
from .tree import Record, T

# A tree without its arrays and numbers: what kind it is, its own value, and its children by name.
Outline = tuple[str, Any, tuple[tuple[Any, "Outline"], ...]]


@dataclasses.dataclass
class _Node:
    arguments: Outline
    result: Outline = ("constant", None, ())
    changing: set[int] = dataclasses.field(default_factory=set)  # Places among its inputs.


# A graph refers to these by their number, and may be traced again as long as it lives.
_nodes: list[_Node] = []


def in_graph(fn: Callable[..., T], *args: object) -> T:
    """``fn(*args)``, while Dynamo traces the caller."""
    inputs: list[object] = []
    outline = _outline((fn, *args), inputs)
    # A function may close over tensors, and other processes hold some, which a node would not see.
    if any(callable(x) or isinstance(x, Processes) or is_distributed(x) for x in inputs):
        return torch.compiler.disable(fn)(*args)  # type: ignore[no-any-return, no-untyped-call]
    number = _add_node(outline)
    outputs = _run_node(number, *inputs)
    return cast(T, _filled(_result_of(number), list(outputs)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _add_node(arguments: Outline) -> int:
    _nodes.append(_Node(arguments))
    return len(_nodes) - 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _result_of(number: int) -> Outline:
    return _nodes[number].result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run_node(number: int, *inputs: object) -> tuple[object, ...]:
    node, outputs = _nodes[number], list[object]()
    like = next(x for x in inputs if isinstance(x, Tensor))
    # A number that changes from call to call, as an annealed eps does, need not be compiled in.
    node.changing |= {k for k, x in enumerate(inputs) if isinstance(x, torch.SymFloat)}
    given = [
        like.new_ones((), dtype=torch.float64) * cast(float, x) if k in node.changing else x
        for k, x in enumerate(inputs)
    ]
    fn, *args = cast(list[Any], _filled(node.arguments, given))
    token = IN_NODE.set(True)
    try:
        node.result = _outline(fn(*args), outputs)
    finally:
        IN_NODE.reset(token)
    return tuple(outputs)


def _outline(tree: object, inputs: list[object]) -> Outline:
    """Move the arrays and numbers of ``tree``, and any function of the user's, to ``inputs``."""
    if isinstance(tree, Record):
        kind = type(tree)
        static = [(name, _static(getattr(tree, name), inputs)) for name in kind.static]
        fields = [(name, _outline(getattr(tree, name), inputs)) for name in kind.dynamic]
        return "record", (kind.__module__, kind.__name__), (*static, *fields)
    if isinstance(tree, dict):
        items = [(name, _option(name, x, inputs)) for name, x in tree.items()]
        return "dict", None, tuple(items)
    if isinstance(tree, tuple | list):
        kind_name = "list" if isinstance(tree, list) else "tuple"
        return kind_name, None, tuple([(0, _outline(x, inputs)) for x in tree])
    if type(tree) is float and (tree == 0 or tree == math.inf):  # These choose another method.
        return "constant", 0.0 if tree == 0 else math.inf, ()
    if isinstance(tree, Tensor | np.ndarray) or type(tree) in (int, float):
        inputs.append(tree)
        return "input", None, ()
    if callable(tree) and not _is_ours(tree):
        inputs.append(tree)
    return "constant", tree, ()


def _option(name: str, x: object, inputs: list[object]) -> Outline:
    """tol is the one float that must not become a tensor. Written out, it is compiled in."""
    if name == "tol" and type(x) is float:
        return "constant", float.fromhex(x.hex()), ()
    return _outline(x, inputs)


def _static(x: Any, inputs: list[object]) -> Outline:
    """Dynamo can keep a function or a class in a record only if it has looked it up."""
    if not callable(x) and not isinstance(x, Processes):
        return "constant", x, ()
    if _is_ours(x) and hasattr(x, "__name__"):
        return "named", (x.__module__, x.__name__), ()
    inputs.append(x)
    return "constant", None, ()


def _is_ours(x: object) -> bool:
    return x.__module__.partition(".")[0] == "otxp"


def _filled(outline: Outline, inputs: list[object]) -> object:
    """The inverse of `_outline`, which empties ``inputs``."""
    kind, value, children = outline
    items = [(name, _filled(child, inputs)) for name, child in children]
    if kind == "constant":
        return value
    if kind == "input":
        return inputs.pop(0)
    if kind == "named":
        return getattr(sys.modules[value[0]], value[1])
    if kind == "record":  # Dynamo cannot follow `Record.assemble`.
        record = object.__new__(getattr(sys.modules[value[0]], value[1]))
        for name, x in items:
            object.__setattr__(record, name, x)
        return record
    if kind == "dict":
        return dict(items)
    return [x for _, x in items] if kind == "list" else tuple([x for _, x in items])
