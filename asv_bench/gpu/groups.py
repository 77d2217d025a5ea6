"""The cases for a GPU, with their targets. eps is a fraction of the mean cost."""

from .. import problems, settings
from ..cases import Case, Entry
from ..groups import COLORS, TOL, TORCH
from ..targets import Faster

# No BLAS thread is left spinning, and a call is short.
BRIEF = {"budget": 0.15, "pause": 0.0, "limit": 12.0}


def _entry(solver, library, setting=None, variant="", **more):
    needs = more.pop("needs", {"pot": "ot"}.get(name := solver.partition(".")[0], name))
    more = {"adjust": name != "otxp"} | more
    return Entry(solver, library, setting or {}, variant, needs=needs, **more)


def _ours(function, libraries=("torch", "cupy", "jax"), **more):
    entries = [_entry(f"otxp.{function}", library, **more) for library in libraries]
    return [*entries, _entry(f"otxp.{function}", "torch", None, "portable", kernels="none", **more)]


def _ott(function, setting, variant="", factor=settings.OTT_FACTOR, **more):
    return _entry(f"ott.{function}", "jax", setting, variant, factor=factor, **more)


def _underflows(workload, eps, dtype):
    """Whether exp(-C / eps) does, so that a peer needs its log domain."""
    return dtype == "float32" and eps < 0.05 and workload != "digits"


def dense():
    for workload, n, eps, dtype in (
        ("digits", 2000, 0.01, "float32"),
        ("colors", 2000, 0.05, "float32"),
        ("colors", 2000, 0.01, "float32"),
        ("gauss2d", 2000, 0.01, "float64"),
        ("clusters10d", 8000, 0.01, "float64"),
        ("colors", 8000, 0.01, "float32"),
    ):
        setting = settings.OTT_DENSE[workload, eps]
        entries = [*_ours("sinkhorn"), _entry("pot.sinkhorn", "torch"), _ott("sinkhorn", setting)]
        if _underflows(workload, eps, dtype):
            entries += [_entry("pot.sinkhorn", "torch", {"method": "sinkhorn_log"}, "log")]
        entries += [_ott("sinkhorn", setting | {"lse_mode": True}, "log")]
        inputs = {"workload": workload, "n": n, "eps": eps, "dtype": dtype}
        yield Case(problems.Dense, inputs, TOL[dtype], entries, [Faster(TORCH, 3)], **BRIEF)


def batches():
    for batch, n, eps in (256, 32, 0.05), (64, 128, 0.05), (64, 128, 0.01):
        setting = settings.OTT_DENSE[(batch, n), eps] | {"max_iterations": 2000}
        # Once its kernel has underflowed, `solve_batch` never stops.
        method = "log_sinkhorn" if _underflows("colors", eps, "float32") else "sinkhorn"
        entries = [*_ours("sinkhorn"), _entry("pot.solve_batch", "torch", {"method": method})]
        entries += [_ott("sinkhorn", setting | {"lse_mode": False})]
        entries += [_ott("sinkhorn", setting | {"lse_mode": True}, "log")]
        inputs = {"workload": "colors", "batch": batch, "n": n, "eps": eps, "dtype": "float32"}
        yield Case(problems.Dense, inputs, 1e-4, entries, [Faster(TORCH, 3)], **BRIEF)


def streamed():
    def flash(variant, factor=1.0, **setting):
        return _entry(
            "flash.streamed", "torch", setting, variant, factor=factor, needs="flash_sinkhorn"
        )

    for workload, n in (
        ("colors", 20_000),
        ("digits64d", 20_000),
        ("colors", 10**5),
        ("digits64d", 10**5),
    ):
        entries = _ours("streamed")[: 4 if n == 20_000 else 1]
        entries += [
            flash("float32", 8, backend="alternating", allow_tf32=False, inner_iterations=5)
        ]
        entries += [flash("TF32", 8, backend="alternating", inner_iterations=5)]
        entries += [flash("multiscale", 0.5, backend="multiscale")] * (workload == "colors")
        if n == 20_000:
            setting = settings.OTT_STREAMED[workload] | {"batch_size": 4000}
            entries += [_ott("streamed", setting, factor=0.5, adjust=False)]
            setting = settings.GEOMLOSS_STREAMED[workload]
            entries += [
                _entry("geomloss.streamed", "torch", setting, adjust=False, needs="pykeops")
            ]
        inputs = {"workload": workload, "n": n, "eps": 0.01}
        yield Case(problems.Cloud, inputs, 1e-3, entries, [Faster(TORCH, 1, "flash")], **BRIEF)


def ranks():
    for batch, n in (128, 100), (4, 1000):
        entries = [*_ours("ranks", ("torch", "jax")), _ott("ranks", settings.OTT_RANKS[n])]
        inputs = {"batch": batch, "n": n}
        yield Case(problems.Ranks, inputs, 1e-3, entries, [], {"gradient": 1e-2}, **BRIEF)


def gradients():
    for problem, function, ott in (
        (problems.ValueGradient, "value_gradient", settings.OTT_COLORS),
        (problems.PlanGradient, "plan_gradient", settings.OTT_PLAN_GRADIENT),
    ):
        entries = [*_ours(function, ("torch", "jax")), _entry(f"pot.{function}", "torch")]
        entries += [_ott(function, ott)]
        note = function.replace("_", " ")
        yield Case(problem, COLORS, 1e-6, entries, [], {"gradient": 1e-3}, note=note, **BRIEF)
    entries = [
        *_ours("divergence", ("torch", "jax"), adjust=True, factor=0.3),
        _entry("pot.divergence", "torch", factor=0.5),
        _ott("divergence", settings.OTT_COLORS, factor=1),
        _entry("geomloss.divergence", "torch", settings.GEOMLOSS_DIVERGENCE, adjust=False),
    ]
    inputs = COLORS | {"dtype": "float64"}
    yield Case(problems.Divergence, inputs, 1e-5, entries, note="divergence", **BRIEF)


GROUPS = {group.__name__: list(group()) for group in (dense, batches, streamed, ranks, gradients)}
