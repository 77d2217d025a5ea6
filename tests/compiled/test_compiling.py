"""When numba compiles: its cache, its settings, and `precompile`."""

import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
from children import child

import otxp


def test_numba_may_be_disabled():
    program = """
        from scipy.optimize import linear_sum_assignment
        cost = np.random.default_rng(0).random((30, 30))
        print(np.isclose(otxp.emd(cost).value, cost[linear_sum_assignment(cost)].mean()))
        products = np.outer(cost.ravel()[:60], cost.ravel()[-60:])  # They take an auction.
        print((otxp.assign(products) == linear_sum_assignment(products)[1]).all())
        print(np.isclose(otxp.emd(cost[:15]).value, otxp.emd(cost[:15], method="lp").value))
        print(round(otxp.sinkhorn(large, eps=0.1).plan.sum(), 5))
    """
    assert child(program, NUMBA_DISABLE_JIT="1") == ["True", "True", "True", "1.0"]


def test_a_damaged_cache_is_written_again(tmp_path):
    (tmp_path / "cached.py").write_text("def double(x):\n    return 2 * x\n")
    program = f"""
        import pathlib, sys
        from otxp._compiled.numba_ import jit
        sys.path.append({str(tmp_path)!r})
        from cached import double
        for kind in ("none", "nbi", "nbc"):
            for file in pathlib.Path({str(tmp_path)!r}).rglob("*." + kind):
                file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
                print(kind)
            print(jit()(double)(21))
    """
    assert child(program, NUMBA_CACHE_DIR=str(tmp_path)) == ["42", "nbi", "42", "nbc", "42"]


@pytest.mark.skipif(os.name != "posix", reason="needs permissions on folders")
@pytest.mark.parametrize("in_tree", [True, False])
def test_a_cache_is_read_after_it_has_become_read_only(in_tree):
    """Root may write anywhere, so as root the child goes on as the customary unprivileged user."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cached.py").write_text("def double(x):\n    return 2 * x\n")
        program = f"""
            import os, pathlib, sys
            from otxp._compiled.numba_ import jit
            sys.path.append({folder!r})
            from cached import double

            def hits():
                compiled = jit()(double)
                assert compiled(21) == 42
                return sum(compiled.stats.cache_hits.values())

            print(hits(), hits())
            for path in pathlib.Path({folder!r}), *pathlib.Path({folder!r}).rglob("*"):
                path.chmod(0o555)
            if os.getuid() == 0:
                os.setuid(65534)
            print(os.access({folder!r}, os.W_OK), hits())
        """
        cache = "" if in_tree else os.path.join(folder, "cache")
        assert child(program, NUMBA_CACHE_DIR=cache) == ["0", "1", "False", "1"]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    program = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # Files can be made, but stay empty.
        print(*otxp.soft_rank([3.0, 1.0, 2.0], method="isotonic", eps=1e-3).argsort())
        try:
            otxp.precompile(progress=False)
        except OSError as error:
            print("NUMBA_CACHE_DIR" in str(error))
    """
    printed = child(program, NUMBA_CACHE_DIR=str(tmp_path), OTXP_KERNELS="all")
    assert printed == ["1", "2", "0", "True"]


def test_the_readme_compiles_nothing_but_emd():
    program = """
        import sys
        rng = np.random.default_rng(0)
        cloud = otxp.PointCloud(rng.normal(size=(300, 2)), rng.normal(size=(400, 2)) + 3)
        solution = otxp.sinkhorn(cloud, eps=0.05)
        solution.value_linear, solution.plan, solution.transport(), otxp.certify(solution)
        otxp.soft_rank([6.5, 0.4, 1.5, 3.8])
        print("numba" in sys.modules)
    """
    assert child(program) == ["False"]


def test_precompile_reaches_every_compiled_function_and_leaves_none_to_compile():
    program = """
        import importlib, pathlib, sys
        import numba

        otxp.precompile(progress=False)
        root = pathlib.Path(otxp.__file__).parent
        names = [
            ".".join(path.relative_to(root.parent).with_suffix("").parts)
            for path in root.rglob("*.py") if "numba_ import" in path.read_text()
        ]
        found = [x for name in names for x in vars(importlib.import_module(name)).values()]
        jitted = filter(numba.extending.is_jitted, found)
        counts = {x: len(x.signatures) for x in jitted if "inline" not in x.targetoptions}
        assert len(counts) > 20
        print(*(f"unreached:{x.__name__}" for x, count in counts.items() if not count))

        rng = np.random.default_rng(1)
        for dtype in "float32", "float64":
            def draw(*shape):
                return rng.random(shape).astype(dtype)

            cloud = otxp.PointCloud(draw(3, 300, 3), draw(3, 250, 3), stream=True)
            for cost in cloud, draw(2, 400, 500), draw(1000, 600)[::2].T:
                solution = otxp.sinkhorn(cost, eps=0.05, rho=1.0)
                solution.plan, solution.value_linear, solution.top_k(3)
                otxp.certify(otxp.emd(cost)), otxp.emd(cost, mass=0.5)
            otxp.sinkhorn_divergence(cloud), otxp.assign(draw(3, 20, 20))
            otxp.soft_sort(draw(2000)), otxp.soft_sort(draw(2000), method="isotonic")
            otxp.gromov_wasserstein(draw(9, 9), draw(8, 8), eps=0, warn=False)
            otxp.free_barycenter(draw(3, 10, 2), size=5, warn=False)
        print(*(f"compiled:{x.__name__}{x.signatures[-1]}" for x, count in counts.items()
                if len(x.signatures) > count))
    """
    assert child(program) == []


def test_precompile_runs_as_a_module_with_a_bar(monkeypatch, capsys):
    ran = []
    steps = [("first", lambda: ran.append(1)), ("second", lambda: ran.append(2))]
    monkeypatch.setattr(sys.modules["otxp.precompile"], "_steps", lambda: steps)
    monkeypatch.delitem(sys.modules, "otxp.precompile.__main__", raising=False)
    runpy.run_module("otxp.precompile", run_name="__main__")
    assert ran == [1, 2]
    assert re.search(r"(?s) 0% .*first.*50% .*second.*100% ", capsys.readouterr().err)
    assert callable(otxp.precompile)
