"""The entries of a stored kernel or plan, and plain iterations on a small kernel."""

import triton
import triton.language as tl

from .triton_ import Block, Pointer, Scalar, gibbs, inverse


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


@triton.jit
def _raised(x: Block, powers: Pointer, problem: Scalar) -> Block:
    """x to the problem's power, or x itself if ``powers`` is None. It keeps 0 and NaN."""
    if powers is not None:
        x = tl.where(x > 0, tl.exp(tl.log(x) * tl.load(powers + problem)), x)
    return x


@triton.jit(do_not_specialize=["n", "count"])
def iterations(
    ys: Pointer, kernel: Pointer, first: Pointer, a: Pointer, b: Pointer, row_powers: Pointer,
    column_powers: Pointer, n: Scalar, m: Scalar, count: Scalar, FLOOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One problem's ``first`` y and the ``count`` iterations after it, as the rows of ``ys``.

    A tile holds whole rows of K, so an iteration reads K once, and y stays in the registers.
    """
    real: tl.constexpr = ys.dtype.element_ty
    problem, j = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    kernel, a, ys = kernel + problem * n * m, a + problem * n, ys + problem * (count + 1) * m
    y, targets = tl.load(first + problem * m + j, j < m, 0), tl.load(b + problem * m + j, j < m, 0)
    tl.store(ys + j, y, j < m)
    for step in range(count):
        v, terms = _raised(y, column_powers, problem), tl.zeros([ROWS, COLUMNS], real)
        for lo in range(0, n, ROWS):
            i = lo + tl.arange(0, ROWS)[:, None]
            K = tl.load(kernel + i * m + j[None, :], (i < n) & (j < m)[None, :], 0)
            K += tl.full([], FLOOR, real)
            s = tl.sum(K * v[None, :], 1, keep_dims=True)
            u = tl.load(a + i, i < n, 0) / _raised(s, row_powers, problem)
            terms += K * tl.where(i < n, u, 0.0)
        y = tl.where(j < m, targets / tl.sum(terms, 0), 0.0)
        tl.store(ys + (step + 1) * m + j, y, j < m)
