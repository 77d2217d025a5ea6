"""The best setting found for each peer, so that a run need not search.

What was tried, mostly on colors at 500 to 700 points:

OTT 0.6.0
    Fixed momentum beat Anderson (memory 5, 10) by 2 x, and an eps schedule added passes. Momentum
    was then swept from 1.2 to 1.95 on each full-size problem, beside the adaptive rule from
    iteration 20 or 40. Larger values than those below diverge or are slower. Kernel mode, the
    suite's default, is up to 1.3 x faster than `lse_mode` on matrices; passing `kernel_matrix` is
    3 x slower. `inner_iterations` of 5 or 20 gained nothing over 10.
POT 0.9.7
    `sinkhorn` beat `sinkhorn_stabilized` by 6 x and `sinkhorn_epsilon_scaling` by 13 x. In
    `solve_batch`, "sinkhorn" beat the default "log_sinkhorn" by 25 x.
GeomLoss 0.3.1
    No `scaling` up to 0.99 brought a gradient or a marginal within 1e-2.
"""

# With momentum neither marginal is exact, and OTT measures only one.
OTT_FACTOR = 0.6

# Keyed by workload, or by a batch's shape, and eps.
OTT_DENSE = {
    ("digits", 0.05): {"momentum": 1.35},
    ("colors", 0.05): {"momentum": 1.5},
    ("gauss2d", 0.05): {"momentum": 1.55},
    ("clusters10d", 0.05): {"momentum": 1.45},
    ("digits", 0.01): {"adapt_at": 20},
    ("colors", 0.01): {"momentum": 1.75},
    ("gauss2d", 0.01): {"momentum": 1.75},
    ("clusters10d", 0.01): {"momentum": 1.68},
    ((256, 32), 0.05): {"momentum": 1.65, "lse_mode": True, "max_iterations": 500},
    ((64, 128), 0.05): {"momentum": 1.6, "max_iterations": 500},
    # A few of these problems need over 30,000 iterations at any momentum that is stable.
    ((256, 32), 0.01): {"momentum": 1.65, "lse_mode": True, "max_iterations": 200_000},
    ((64, 128), 0.01): {"adapt_at": 20, "max_iterations": 500},
}
# Where nothing may be tuned, OTT finds its own momentum.
OTT_UNTUNED = {"adapt_at": 20}
OTT_COLORS = OTT_DENSE["colors", 0.01]  # Best with `rho` too, where recentring gained nothing.

# The symmetric solve beat the default one by 1.1 x, and unrolling by 14 x.
OTT_PLAN_GRADIENT = OTT_COLORS | {"backward": "symmetric"}

# The implicit gradient raises without a ridge. With one, it beat unrolling by 3 x, but at
# n = 1000 it raised with every ridge tried. Unrolled, `lse_mode` is 4 x faster than kernel mode.
_RANKS = {"momentum": 1.5, "max_iterations": 100}
_IMPLICIT = _RANKS | {"backward": "symmetric", "ridge": {"ridge_identity": 1e-5}}
OTT_RANKS = {
    10: _IMPLICIT,
    100: _IMPLICIT | {"ridge": {"ridge_identity": 1e-4}},
    1000: _RANKS | {"backward": "unrolled", "lse_mode": True},
}

# Kernel mode overflows float32 with momentum, and is no faster. Tiles of 64 rows were no faster.
OTT_STREAMED = {
    "colors": {"momentum": 1.75, "lse_mode": True, "batch_size": 500},
    "digits64d": {"momentum": 1.6, "lse_mode": True, "batch_size": 500, "inner_iterations": 5},
}

# On a grid `lse_mode` is 17 x slower. At eps 0.01 float32 overflows above momentum 1.4, and
# float64, which does not, is twice as fast.
OTT_GRID = {0.05: {"momentum": 1.5}, 0.01: {"momentum": 1.7, "dtype": "float64"}}

# The plain method beat the translation-invariant one by 1.3 x.
POT_UNBALANCED = {"method": "sinkhorn"}

# The multiscale backend is 9 x faster than the online one, but takes three dimensions at most.
GEOMLOSS_STREAMED = {
    "colors": {"backend": "multiscale", "scaling": 0.9},
    "digits64d": {"backend": "online", "scaling": 0.5},
}
# Its default pace. At 0.9 it had not finished any case of 100,000 points after 90 s.
GEOMLOSS_LARGE = {"backend": "multiscale", "scaling": 0.5}
GEOMLOSS_DIVERGENCE = {"backend": "tensorized", "scaling": 0.9}
