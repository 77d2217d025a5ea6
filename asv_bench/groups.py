"""Every case, with its targets. eps is a fraction of the mean cost."""

from dataclasses import replace
from itertools import product

from . import barycenters, free, matching, members, neighbours, problems, settings
from .cases import Case, Entry
from .cliffs import cliffs, debiased_gradient, nearest
from .cold import cold
from .embeddings import embeddings, embeddings_large, low_rank
from .gromov import gromov, gromov_large
from .gromov_many import gromov_barycenter, gromov_pairs, gromov_pairs_large, gromov_partial
from .images import exact_images
from .sizes import sizes
from .targets import AtMost, Converges, Faster
from .workloads import WORKLOADS

EPS = (0.05, 0.01)
TOL = {"float64": 1e-6, "float32": 1e-4}
ALL, AUTODIFF = ("numpy", "torch", "jax"), ("torch", "jax")
NUMPY, TORCH, JAX = (f"otxp {library}" for library in ALL)
COLORS = {"workload": "colors", "n": 2000, "eps": 0.01}
CURVE_TITLE = "2000 colours a side, eps = 0.01 x mean cost, float64"


def _ours(function, libraries=ALL, adjust=False, **more):
    """otxp is asked for the case's error, unless that is a distance from a reference."""
    return [Entry(f"otxp.{function}", library, adjust=adjust, **more) for library in libraries]


def _portable(function):
    """otxp in the arrays' own library alone, which is all that a GPU gets."""
    return _ours(function, ALL[:2], variant="portable", kernels="none")


def _ott(function, setting, factor=settings.OTT_FACTOR, **more):
    return Entry(f"ott.{function}", "jax", setting, factor=factor, **more)


def _dense(inputs, tol=1e-6, **more):
    pot = [Entry("pot.sinkhorn", library) for library in ("numpy", "torch")]
    ott = _ott("sinkhorn", settings.OTT_DENSE[inputs["workload"], inputs["eps"]])
    return Case(problems.Dense, inputs, tol, [*_ours("sinkhorn"), *pot, ott], **more)


def sweep(dtype, n, eps):
    return _dense(COLORS | {"n": n, "eps": eps, "dtype": dtype}, TOL[dtype])


def sinkhorn():
    for workload, eps in product(WORKLOADS, EPS):
        targets = [Faster(NUMPY, 4 if eps == 0.05 else 8), Faster(TORCH, 5, "POT torch")]
        if eps == 0.01:
            targets += [Faster(JAX, 5, "OTT")]
            targets += [Faster(f"otxp {x} portable", 5, f"POT {x}") for x in ALL[:2]]
        case = _dense({"workload": workload, "n": 2000, "eps": eps}, targets=targets)
        yield replace(case, entries=[*_portable("sinkhorn"), *case.entries])


def held_out():
    """Workloads on which nothing may be tuned, in otxp or in a peer's settings."""

    def case(function, workload, **inputs):
        entries = [*_ours(function), *_portable(function)]
        entries += [Entry(f"pot.{function}", library) for library in ALL[:2]]
        entries += [_ott(function, settings.OTT_UNTUNED)] * (function == "sinkhorn")
        inputs = {"workload": workload, **inputs, "eps": 0.02}
        return Case(problems.Dense, inputs, 1e-6, entries, budget=0.3)

    yield case("sinkhorn", "colors", n=500, m=4000)
    yield case("sinkhorn", "colors", n=4000, m=500)
    yield case("sinkhorn", "clusters10d", n=100)
    yield case("sinkhorn", "gauss2d", n=300)
    yield case("sinkhorn", "colors", n=1500, uneven=True)
    yield case("from_points", "clusters10d", n=1500, metric="euclidean")
    yield case("from_points", "patches3072d", n=1000)


def hard():
    pot = Entry("pot.defaults", variant="with defaults", adjust=False)
    for workload, eps, dtype in product(WORKLOADS, (0.001, 0.0001), TOL):
        inputs = {"workload": workload, "n": 2000, "eps": eps, "dtype": dtype}
        target = AtMost(NUMPY, "passes", 800) if eps == 0.001 else Converges(NUMPY)
        entries = [*_ours("sinkhorn", ["numpy"]), pot]
        yield Case(problems.Dense, inputs, TOL[dtype], entries, [target], budget=0)


def batches():
    for (batch, n), eps in product(((256, 32), (64, 128)), EPS):
        entries = [
            *_ours("sinkhorn"),
            Entry("pot.loop", variant="loop"),
            *(Entry("pot.solve_batch", lib, {"method": "sinkhorn"}, "batch") for lib in ALL[:2]),
            _ott("sinkhorn", settings.OTT_DENSE[(batch, n), eps]),
        ]
        inputs = {"workload": "colors", "batch": batch, "n": n, "eps": eps}
        yield Case(problems.Dense, inputs, 1e-6, entries, [Faster(NUMPY, 3)], limit=6)


def small():
    entries = [*_ours("sinkhorn", ["numpy"]), Entry("pot.sinkhorn")]
    for (n, eps, factor), workload in product(
        ((10, 0.2, 1), (100, 0.05, 2), (300, 0.05, 2)), WORKLOADS
    ):
        inputs = {"workload": workload, "n": n, "eps": eps}
        yield Case(problems.Dense, inputs, 1e-6, entries, [Faster(NUMPY, factor)], budget=0.2)
    for eps, seed in product(EPS, range(5)):
        inputs = {"workload": "colors", "n": 10, "eps": eps, "seed": seed}
        yield Case(problems.Dense, inputs, 1e-6, entries, [Faster(NUMPY, 0.5)], limit=3, budget=0.2)


def high_dimension():
    entries = [*_ours("from_points"), *(Entry("pot.from_points", x) for x in ALL[:2])]
    targets = [Faster(f"otxp {x}", 1, f"POT {x}") for x in ALL[:2]] + [Faster(JAX, 0.8, "POT")]
    for dtype, tol in TOL.items():
        inputs = {"workload": "gauss3072d", "n": 512, "eps": 0.05, "dtype": dtype}
        yield Case(problems.Dense, inputs, tol, entries, targets)


def default_stream():
    """`stream=None` against both choices, just above the size at which it may stream."""
    entries = [
        entry
        for name, stream in (("", None), ("streamed", True), ("formed", False))
        for entry in _ours("streamed", ["numpy"], setting={"stream": stream}, variant=name)
    ]
    targets = [AtMost(NUMPY, "seconds", 1.25, of_label=entry.label) for entry in entries[1:]]
    for workload in ("gauss30d", "colors"):
        inputs = {"workload": workload, "n": 9000, "eps": 0.02}
        yield Case(problems.Cloud, inputs, 1e-3, entries, targets)


def compiling():
    """The time to trace and compile a solve, and to run it once."""
    entries = [*_ours("sinkhorn", ["jax"]), _ott("sinkhorn", settings.OTT_UNTUNED, adjust=False)]
    targets = [AtMost(JAX, "first call", 3, of_label="OTT jax")]
    for n in (290, 300, 310):  # The first also pays for starting JAX.
        inputs = {"workload": "colors", "n": n, "eps": 0.05}
        yield Case(problems.Dense, inputs, 1e-6, entries, targets * (n > 290), budget=0.1)


def memory():
    targets = [AtMost(label, "added matrices", 2.5) for label in (NUMPY, TORCH, JAX)]
    case = _dense(COLORS | {"n": 4000, "eps": 0.05}, targets=targets, budget=0, memory=True)
    yield replace(case, entries=[entry for entry in case.entries if entry.label != "POT torch"])


def gradients():
    for problem, function, ott, overhead in (
        (problems.ValueGradient, "value_gradient", settings.OTT_COLORS, 1.5),
        (problems.PlanGradient, "plan_gradient", settings.OTT_PLAN_GRADIENT, 3),
    ):
        entries = [
            *_ours(function, AUTODIFF),
            *_ours(function, AUTODIFF, setting={"grad": False}, variant="forward"),
            Entry(f"pot.{function}", "torch"),
            _ott(function, ott),
        ]
        targets = [Faster(label, 8) for label in (TORCH, JAX)]
        targets += [AtMost(x, "seconds", overhead, of_label=f"{x} forward") for x in (TORCH, JAX)]
        note = function.replace("_", " ")
        yield Case(problem, COLORS, 1e-6, entries, targets, {"gradient": 1e-3}, note=note)


def layer():
    """`iters=` forward and backward, beside a loop of `logsumexp`."""
    ours = _ours("layer", AUTODIFF)
    ours += _ours("layer", AUTODIFF, setting={"check": False}, variant="unchecked")
    entries = [*ours, *(Entry("hand.layer", library, adjust=False) for library in AUTODIFF)]
    shapes = (None, 512, 2048), (None, 256, 3000), (32, 64, 64), (None, 2048, 16), (None, 4096, 8)
    for (batch, n, m), iters in product(shapes, (3, 10)):
        targets = [Faster(x.label, 1, f"by hand, {x.library}") for x in ours]
        inputs = ({"batch": batch} if batch else {}) | {"n": n, "m": m, "iters": iters}
        yield Case(problems.Layer, inputs, 1e-4, entries, targets, budget=0.4)
    on_torch = [entry for entry in entries if entry.library == "torch"]
    targets = [AtMost(x.label, "added MB", 1, of_label="by hand, torch") for x in on_torch[:2]]
    for iters in 3, 10:
        inputs = {"n": 1024, "m": 4096, "iters": iters}
        yield Case(problems.Layer, inputs, 1e-4, on_torch, targets, budget=0.1, memory=True)


def _exact(workload, n, target, peers=("pot.exact",), dense=True, **more):
    entries = [*_ours("exact", ["numpy"]), *(Entry(peer, adjust=False) for peer in peers)]
    inputs = {"workload": workload, "n": n, "uneven": "scipy.assignment" not in peers}
    return Case(problems.Exact, inputs | {"dense": dense}, 1e-9, entries, [target], **more)


def exact():
    for workload in WORKLOADS:
        yield _exact(workload, 4000, Faster(NUMPY, 3))
    even = [*product((*WORKLOADS, "random"), (100, 500)), ("random", 2000), ("images", 32 * 32)]
    for workload, n in even:
        yield _exact(workload, n, Faster(NUMPY, 1), budget=0.2)
    for workload, n in product((*WORKLOADS[1:], "random"), (500, 2000)):
        yield _exact(workload, n, Faster(NUMPY, 1), ["scipy.assignment"], budget=0.2)


def exact_thin():
    ours = _ours("exact", ["numpy"])
    for workload, k, wide in product(("gauss2d", "colors"), (3, 30), (False, True)):
        base, large = (
            Case(problems.Exact, {"workload": workload, "n": n, "m": m}, 1e-9, ours, budget=0.3)
            for n, m in [(k, size) if wide else (size, k) for size in (10**4, 10**5)]
        )
        yield replace(base, entries=[*ours, Entry("pot.exact", adjust=False)])
        yield replace(large, targets=[AtMost(NUMPY, "seconds", 15, of_case=base.name)] * (k == 3))


def line():
    entries = [*_ours("line", ["numpy"]), Entry("scipy.line", adjust=False)]
    for uneven in (False, True):
        yield Case(problems.Line, {"n": 10**6, "uneven": uneven}, 1e-9, entries, [Faster(NUMPY, 1)])


def assign():
    entries = [*_ours("assign"), Entry("scipy.assign", adjust=False)]
    inputs = {"batch": 16, "n": 100, "m": 30}
    yield Case(problems.Matchings, inputs, 1e-12, entries, [Faster(NUMPY, 2), Faster(TORCH, 1.2)])


def pairwise():
    entries = [*_ours("pairwise", ALL[:2]), Entry("pot.pairwise", adjust=False)]
    yield Case(problems.Collection, {"n": 200}, 1e-9, entries, [Faster(NUMPY, 3)], limit=60)


def ranks():
    ours = _ours("ranks", AUTODIFF)
    torchsort = Entry("torchsort.ranks", "torch", adjust=False, needs="torchsort", counted=False)
    for batch, n, factor in ((128, 10, 1), (128, 100, 5), (4, 1000, 20)):
        entries = [*ours, _ott("ranks", settings.OTT_RANKS[n]), torchsort]
        targets = [Faster(label, factor, "OTT") for label in (TORCH, JAX)]
        # 1e-3 is the accuracy that otxp promises for ranks in float32.
        inputs = {"batch": batch, "n": n}
        yield Case(problems.Ranks, inputs, 1e-3, entries, targets, {"gradient": 1e-2})
    base = Case(problems.Ranks, {"batch": 1, "n": 10**5}, 1e-3, ours[:1], memory=True)
    yield base
    targets = [AtMost(TORCH, "peak MB", 2000), AtMost(TORCH, "seconds", 15, of_case=base.name)]
    yield replace(base, inputs={"batch": 1, "n": 10**6}, targets=targets)


def isotonic():
    torchsort = Entry("torchsort.ranks", "torch", adjust=False, needs="torchsort")
    entries = [*_ours("isotonic", AUTODIFF), _portable("isotonic")[1], torchsort]
    for batch, n in (128, 100), (4, 1000):
        target = AtMost(TORCH, "seconds", 2, of_label=torchsort.label)
        yield Case(problems.Isotonic, {"batch": batch, "n": n}, 1e-4, entries, [target])


def streamed():
    for workload, factor, limit in (("colors", 10, 30), ("digits64d", 3, 60)):
        geomloss = settings.GEOMLOSS_STREAMED[workload]
        entries = [
            *_ours("streamed", ("numpy", "jax")),
            *_portable("streamed"),
            _ott("streamed", settings.OTT_STREAMED[workload], 0.5, adjust=False, limit=limit),
            Entry("pot.streamed", setting={"batch_size": 100}, adjust=False),
            Entry("geomloss.streamed", "torch", geomloss, adjust=False, needs="pykeops"),
        ]
        inputs = {"workload": workload, "n": 20_000, "eps": 0.01}
        targets = [Faster(NUMPY, factor), Faster(JAX, 3, "OTT")]
        yield Case(problems.Cloud, inputs, 1e-3, entries, targets, limit=30, budget=0)


def top_k():
    entries = _ours("member", ["numpy"], setting={"k": 10})
    entries += _ours("member", ["numpy"], variant="apply")
    for workload in "colors", "gauss2d":
        inputs = {"workload": workload, "n": 50_000, "eps": 0.01}
        targets = [AtMost(NUMPY, "seconds", 5, of_label=f"{NUMPY} apply")]
        yield Case(problems.Cloud, inputs, 1e-3, entries, targets)


def grid():
    for eps in EPS:
        traced = _ours("grid", ["jax"], setting={"traced_axes": True}, variant="traced")
        entries = [*_ours("grid"), *traced, _ott("grid", settings.OTT_GRID[eps])]
        inputs = {"workload": "images", "side": 256, "eps": eps, "dtype": "float32"}
        targets = [Faster(NUMPY, 3), Faster(JAX, 3), Faster(f"{JAX} traced", 1.5)]
        yield Case(problems.Images, inputs, 1e-3, entries, targets)


def unbalanced():
    entries = [
        *_ours("sinkhorn", adjust=True),
        Entry("pot.unbalanced", setting=settings.POT_UNBALANCED),
        _ott("sinkhorn", settings.OTT_COLORS, 1),
    ]
    yield Case(problems.Unbalanced, COLORS, 1e-6, entries, [Faster(NUMPY, 5)])


def partial():
    entries = [*_ours("exact_partial", ["numpy"]), Entry("pot.exact_partial", adjust=False)]
    for workload, mass in product(("colors", "clusters10d"), (0.5, 0.9)):
        inputs = {"workload": workload, "n": 2000, "mass": mass}
        yield Case(problems.ExactPartial, inputs, 1e-9, entries, [Faster(NUMPY, 3)])
    # POT stops on the L2 norm of a step of the plan, which is far below the error in L1.
    entries = [*_ours("partial", ALL[:2], adjust=True), Entry("pot.partial", factor=1e-4)]
    for workload, eps, mass in ("colors", 0.05, 0.5), ("colors", 0.01, 0.8), ("gauss2d", 0.05, 0.8):
        inputs = {"workload": workload, "n": 2000, "eps": eps, "mass": mass}
        yield Case(problems.Partial, inputs, 1e-6, entries, [Faster(NUMPY, 5)])


def divergence():
    entries = [
        *_ours("divergence", AUTODIFF, adjust=True, factor=0.3),
        Entry("pot.divergence", "torch", factor=0.5),
        _ott("divergence", settings.OTT_COLORS, 1),
        Entry("geomloss.divergence", "torch", settings.GEOMLOSS_DIVERGENCE, adjust=False),
    ]
    targets = [Faster(label, 5) for label in (TORCH, JAX)]
    yield Case(problems.Divergence, COLORS | {"dtype": "float64"}, 1e-5, entries, targets)


def barycenter():
    entries = [
        *_ours("barycenter", adjust=True),
        *(Entry("pot.barycenter", library, factor=2.5) for library in ALL[:2]),
        _ott("barycenter", {"lse_mode": False}, 2),
    ]
    # On photographs the debiased iteration still moves after 16,000 steps, so has no reference.
    for workload, eps in (("images", 0.05), ("images", 0.01), ("blobs", 0.01)):
        debias = workload == "blobs"
        inputs = {
            "workload": workload,
            "side": 128,
            "eps": eps,
            "dtype": "float64",
            "debias": debias,
        }
        yield Case(problems.Barycenter, inputs, 1e-3, entries, [Faster(NUMPY, 2)], limit=10)


def curve():
    for tol in (1e-2, 1e-4, 1e-6, 1e-8):
        case = _dense(COLORS, tol, budget=0.3, note=f"tol={tol:g}")
        # Each point stands at the error that it reached, so none needs correcting.
        yield replace(case, entries=[replace(entry, adjust=False) for entry in case.entries])


def streamed_large():
    entries = _ours("streamed", ["torch"], setting={"grad": True, "progress": True})
    base = Case(problems.Cloud, COLORS | {"n": 20_000}, 1e-3, entries, budget=0, memory=True)
    yield base
    targets = [AtMost(TORCH, "peak MB", 1000), AtMost(TORCH, "added MB", 15, of_case=base.name)]
    yield replace(base, inputs=COLORS | {"n": 200_000}, targets=targets, limit=1800)


def million():
    ours = _ours("streamed", ALL[:2], setting={"stream": None})
    setting = settings.GEOMLOSS_LARGE
    geomloss = Entry("geomloss.streamed", "torch", setting, adjust=False, needs="pykeops", limit=30)
    for workload, eps in product(("gauss2d", "colors"), (0.01, 0.001)):
        inputs, once = {"workload": workload, "eps": eps}, {"budget": 0, "memory": True}
        entries = [*ours, *_portable("streamed"), *[geomloss] * (eps == 0.01)]
        targets = [Faster(x.label, 2) for x in ours if eps == 0.01]
        base = Case(
            problems.Cloud, inputs | {"n": 10**5}, 1e-3, entries, targets, **once, limit=400
        )
        yield base
        targets = [AtMost(x.label, "peak MB", 2000) for x in ours]
        targets += [AtMost(x.label, "seconds", 12, of_case=base.name) for x in ours if eps == 0.01]
        yield replace(base, inputs=inputs | {"n": 10**6}, entries=ours, targets=targets)


def scaling():
    entries = _ours("streamed", ["numpy"], setting={"stream": None})
    for workload, n in product(("gauss2d", "colors"), (1, 3, 10, 30, 100, 300, 1000)):
        inputs = {"workload": workload, "n": 1000 * n, "eps": 0.01}
        peers = [Entry("pot.stored_cloud")] * (n <= 10)
        yield Case(problems.Cloud, inputs, 1e-3, entries + peers, budget=0.3 * (n <= 10))


def exact_large():
    target = AtMost(NUMPY, "peak MB", 1000)
    yield _exact("colors", 30_000, target, (), dense=False, budget=0, memory=True, limit=1800)


def sparse():
    """100,000 points a side with 20 neighbours each."""
    small = AtMost(NUMPY, "peak MB", 1000)
    for d in 2, 10:
        inputs, once = {"d": d, "n": 100_000}, {"budget": 0, "memory": True, "limit": 600}
        entries = [*_ours("sparse_relaxed", ALL[:2]), _portable("sparse_relaxed")[0]]
        yield Case(neighbours.Relaxed, inputs, 1e-6, entries, [small], note="rho", **once)
        entries = [*_ours("sparse_exact", ["numpy"]), Entry("pot.sparse_exact", adjust=False)]
        yield Case(neighbours.Exact, inputs, 1e-9, entries, [small, Faster(NUMPY, 1)], **once)


_DENSE = sinkhorn, held_out, hard, batches, small, memory, gradients, unbalanced, divergence, curve
_EXACT = exact, exact_thin, exact_large, exact_images, line, assign, pairwise
_CLOUDS = high_dimension, default_stream, streamed, streamed_large, million, scaling, top_k, sparse
_OTHER = partial, sizes, cold, compiling, layer, ranks, isotonic, grid, barycenter
_MATCHING = matching.assign_square, matching.emd_sizes, matching.minibatch
_OTHER += cliffs, nearest, debiased_gradient
_EMBEDDINGS = embeddings, embeddings_large, low_rank
_SHAPES = gromov, gromov_large, free.free_barycenter, barycenters.other_barycenters
_OTHER += members.cost_matrix, members.table
_SHAPES += gromov_partial, gromov_pairs, gromov_pairs_large, gromov_barycenter
GROUPS = {
    group.__name__: list(group())
    for group in (*_DENSE, *_CLOUDS, *_EMBEDDINGS, *_EXACT, *_MATCHING, *_OTHER, *_SHAPES)
}
# These run only when named.
LONG = ("sizes", "streamed_large", "million", "scaling", "exact_large", "sparse", "gromov_large")
LONG += ("gromov_pairs_large",)
LONG += "embeddings_large", "low_rank"
