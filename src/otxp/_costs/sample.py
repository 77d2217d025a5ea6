"""A sparse sample of a streamed kernel, which is drawn while a pass computes that kernel anyway.

Each row keeps some entries, by priority sampling (Duffield, Lund and Thorup, 2007). An entry's
priority is its mass over a uniform number. The highest priorities are kept, and each kept mass is
raised to the highest priority that is not, which makes every sum over the sample unbiased. So at a
small eps a row keeps its heaviest entries as they are, and at a large one it keeps random ones.

Ranking all m priorities would take longer than the pass. So a row first samples among groups of
columns, whose sums the pass gives, and then among the columns of the groups that it has kept.

The uniform numbers depend only on the places of the entries, so a solve repeats bit for bit.
"""

import math
from typing import NamedTuple, TypeGuard

import numpy as np

from .._backend import Array, arange, library, vecmat
from .._core.arithmetic import safe_divide, smallest_factor
from .._core.cost import Cost, Kernel, ProxDiv, gibbs
from .computed import Both, compiled_sweep
from .dense import Matrix
from .metrics import sqeuclidean
from .sparse import Ends, Scattered
from .streamed import CPU_TILES, Quadratic, Streamed

# A row keeps at least this many entries. With half as many, an easy problem takes one more pass.
SIZE = 48
# Up to twice as many can save a pass, but take longer to draw and to solve. So a row keeps them
# only if it has COLUMNS_PER_ENTRY for each, and while the sample stays within MOST_ENTRIES.
COLUMNS_PER_ENTRY, MOST_ENTRIES = 200, 2**22
# With fewer points on a side, sampling takes as long as the passes that it saves.
FEWEST_TO_SAMPLE = 2048
# A compiler takes twice as long over a solve with a sample, which only a larger problem makes up.
FEWEST_TO_TRACE = 16384
# With more columns than this for each row, many of them would be in no row's sample.
WIDEST = 4
# A uniform number is the fractional part of a product: of a number from [1, 2) for its row, and one
# below this for its place in the row. Float32 then leaves it 11 bits or more.
SPREAD = 2**12
# The portable draw takes many small operations, so it takes this many usual tiles at once.
TILES_PER_DRAW = 8


class Sample(NamedTuple):
    """Some entries of each row of K diag(v), as (..., n, size)."""

    shares: Array  # Of the row's sum. They add up to 1, or to 0 in an empty row.
    columns: Array


class Pass(NamedTuple):
    """The results of `sweep_and_draw`."""

    F: Array
    s: Array
    t: Array
    sample: Sample


def offers_sample(cost: Cost) -> TypeGuard[Streamed]:
    """Whether a pass over this cost takes so long that a solve should work on a sample of it."""
    if not isinstance(cost, Streamed) or not cost.has_blocks:
        return False
    lib, (n, m) = library(cost.x), cost.shape
    # These have cheaper passes, which form no tile of costs.
    if isinstance(cost, Quadratic) and (
        cost.metric is sqeuclidean or cost.has_compiled("streamed.times")
    ):
        return False
    # The sampled problem takes hundreds of small operations, which a GPU does no faster.
    speed = max(1.0, lib.tile(cost.x) / CPU_TILES)
    fewest = (FEWEST_TO_TRACE if lib.traces else FEWEST_TO_SAMPLE) * math.sqrt(speed)
    is_exact_as_float = m * lib.ulp(cost.x.dtype) <= 1  # Columns leave a tile among its floats.
    return min(n, m) >= fewest and m <= WIDEST * n and is_exact_as_float


def fixed_uniforms(count: int, like: Array) -> Array:
    """The same ``count`` random numbers from [0, 1) at each call, in the dtype of ``like``."""
    numbers = np.random.default_rng(count).random(count, np.float32)
    return library(like).from_numpy(numbers, like, like.dtype)


def sweep_and_draw(
    cost: Streamed, F: Array | None, G: Array, eps: Array, v: Array, proxdiv: ProxDiv
) -> Pass:
    """`Kernel.sweep` of `Cost.kernel`, and a sample. An ``F`` of None stands for `Cost.minima`."""
    lib, (n, m) = library(G), cost.shape
    affordable = min(m // COLUMNS_PER_ENTRY, MOST_ENTRIES // max(math.prod((*cost.batch, n)), 1))
    size = min(max(SIZE, affordable), 2 * SIZE)
    xp, groups = lib.xp, math.isqrt(size * m)  # The two draws then rank equally many priorities.
    seeds = xp.broadcast_to(1 + fixed_uniforms(n, G)[:, None], (*cost.batch, n, 1))
    places = SPREAD * fixed_uniforms(groups + size * math.ceil(m / groups), G)

    def visit(block: Array, F: Array | None, weights: Array, seeds: Array) -> Both:
        vectors = G, eps, v, proxdiv.power, seeds, places
        return sweep_and_draw_tile(block, F, weights, *vectors, groups=groups, size=size)

    rows = None if F is None else F[..., None], proxdiv.weights[..., None], seeds
    found, t = cost.scan(visit, rows, ())
    masses, columns = found[..., 2 : size + 2], found[..., size + 2 :]
    shares = safe_divide(masses, lib.total(masses))
    shares = xp.where(shares < smallest_factor(shares), 0.0, shares)  # No product is subnormal.
    s, F = (lib.snapshot(found[..., k]) for k in (0, 1))  # A view would keep all of `found`.
    return Pass(F, s, t, Sample(shares, xp.astype(columns, arange(0, G).dtype)))


def sweep_and_draw_tile(
    block: Array, F: Array | None, weights: Array, G: Array, eps: Array, v: Array,
    power: Array | None, seeds: Array, places: Array, *, groups: int, size: int,
) -> Both:  # fmt: skip
    """`sweep_tile`, with each row's sum followed by its F, its kept masses and their columns."""
    vectors = F, weights, G, eps, v, power, seeds, places
    if (found := compiled_sweep(block, *vectors, groups=groups, size=size)) is not None:
        return found
    lib = library(block)

    def some(rows: tuple[Array, Array | None, Array, Array], _: None) -> Both:
        block, F, weights, seeds = rows
        F = lib.least(block - G[..., None, :]) if F is None else F
        kernel = gibbs(block, F, G[..., None, :], eps[..., None])
        s, t = Matrix(kernel).sweep(v, ProxDiv(weights[..., 0], power))
        kernel *= v[..., None, :]
        masses, columns = _drawn(kernel, seeds * places, groups, size)
        return lib.xp.concat([s[..., None], F, masses, lib.xp.astype(columns, s.dtype)], axis=-1), t

    return lib.map_rows(some, (block, F, weights, seeds), None, block.shape[-1] // TILES_PER_DRAW)


def _drawn(masses: Array, products: Array, groups: int, size: int) -> tuple[Array, Array]:
    """What each row keeps, and where. Group k has the columns k, k + ``groups`` and so on."""
    lib, (*rows, m) = library(masses), masses.shape
    xp, rest = lib.xp, m % groups
    sums = xp.sum(xp.reshape(masses[..., : m - rest], (*rows, -1, groups)), axis=-2)
    if rest:
        sums = xp.concat([sums[..., :rest] + masses[..., m - rest :], sums[..., rest:]], axis=-1)
    kept, raised = by_priority(sums, products[..., :groups], size)

    columns = kept[..., None, :] + groups * arange(math.ceil(m / groups), kept)[:, None]
    factors = xp.where(columns < m, safe_divide(raised, lib.take(sums, kept))[..., None, :], 0.0)
    columns, factors = (
        xp.reshape(x, (*rows, -1)) for x in (xp.where(columns < m, columns, 0), factors)
    )
    kept, raised = by_priority(lib.take(masses, columns) * factors, products[..., groups:], size)
    return raised, xp.where(raised > 0, lib.take(columns, kept), 0)


def by_priority(masses: Array, noise: Array, size: int) -> tuple[Array, Array]:
    """The places of each row's ``size`` highest priorities in order, and their raised masses.

    The uniform numbers are the fractional parts of ``noise``. A row with fewer masses is filled up
    with the place 0 and the mass 0.
    """
    lib, length = library(masses), masses.shape[-1]
    xp = lib.xp
    scores = masses / (noise - xp.floor(noise) - 1)  # The priorities, negated.
    highest = lib.smallest(scores, size + 1)
    priorities = -lib.take(scores, highest)
    threshold = lib.least(priorities)
    kept = xp.sort(xp.where(priorities > threshold, highest, length), stable=False)[..., :size]
    is_used, kept = kept < length, xp.where(kept < length, kept, 0)
    return kept, xp.where(is_used, xp.maximum(lib.take(masses, kept), threshold), 0.0)


class Mixture(Kernel):
    """A sample as a kernel, plus a matrix of rank one that links each row with every column."""

    sparse: Scattered
    left: Array
    right: Array

    @classmethod
    def of(cls, sample: Sample, s: Array, marginal: Array, share: Array) -> "Mixture":
        """With the row sums ``s``, of which ``share`` is spread in proportion to ``marginal``."""
        lib, (*batch, n, k) = library(s), sample.columns.shape
        xp = lib.xp
        rows = xp.broadcast_to(arange(n * k, s) // k, (*batch, n * k))
        entries = xp.reshape(sample.shares * ((1 - share) * s)[..., None], rows.shape)
        columns = Ends(xp.reshape(sample.columns, rows.shape), marginal.shape[-1])
        right = safe_divide(marginal, lib.total(marginal))
        return cls(Scattered(entries, Ends(rows, n), columns), share * s, right)

    def times(self, v: Array) -> Array:
        return self.sparse.times(v) + self.left[..., None] * vecmat(self.right, v)[..., None, :]

    def transposed_times(self, u: Array) -> Array:
        spread = self.right[..., None] * vecmat(self.left, u)[..., None, :]
        return self.sparse.transposed_times(u) + spread

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        """No entry of the second matrix is large enough to count."""
        return self.sparse.gram_diagonal(left, right)
