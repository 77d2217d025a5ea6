"""The entries of a stored kernel or plan, from one reading of the cost."""

import triton
import triton.language as tl

from .triton_ import Pointer, Scalar, gibbs, inverse


@triton.jit(do_not_specialize=["n"])
def entries(
    out: Pointer, cost: Pointer, F: Pointer, G: Pointer, eps: Pointer, u: Pointer, v: Pointer,
    n: Scalar, m: Scalar, SPAN: tl.constexpr, FLIPPED: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of K, or of diag(u) K diag(v) unless those two are None."""
    tile, down, across = tl.program_id(0), tl.cdiv(n, ROWS), tl.cdiv(m, COLUMNS)
    problem = (tile // (down * across)).to(tl.int64)
    i = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, column, inside = problem * n + i, problem * m + j, (i < n) & (j < m)
    f, g = tl.load(F + row, i < n), tl.load(G + column, j < m)
    scale = inverse(tl.load(eps + problem))
    values = gibbs(tl.load(cost + row * m + j, inside), f, g, scale, SPAN, FLIPPED)
    if u is not None:
        left, right = tl.load(u + row, i < n), tl.load(v + column, j < m)
        values = values * left * right if FLIPPED else values * right * left
    tl.store(out + row * m + j, values, inside)
