"""The vector or matrix that a plan is applied to."""

from .._arrays import Array, Shape, library
from .checks import broadcast_batches, flatten_cells
from .convert import convert_beside


def admit_operand(
    name: str, given: object, weights: Array, layout: Shape | None
) -> tuple[Array, bool]:
    """The operand on the points that have these weights, and whether it is a vector."""
    x = convert_beside("the solution", weights, name, given)
    if layout:
        if x.ndim < weights.ndim + len(layout):
            x = flatten_cells(name, x, layout)
        else:
            xp = library(x).xp
            x = flatten_cells(f"{name}, its last axis put first,", xp.moveaxis(x, -1, 0), layout)
            x = xp.moveaxis(x, 0, -1)
    size, is_vector = weights.shape[-1], x.ndim <= weights.ndim
    if x.ndim == 0 or x.shape[-1 if is_vector else -2] != size:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must be a vector (..., {size}) with at "
            f"most {weights.ndim} axes, or a matrix (..., {size}, k) with more."
        )
    batch = x.shape[: -1 if is_vector else -2]
    broadcast_batches(**{"the solution": weights.shape[:-1], name: batch})
    return library(x).in_grad_mode(x), is_vector
