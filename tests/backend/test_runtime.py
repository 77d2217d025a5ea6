"""Ctrl-C, threads and numba's settings. Each changes a whole process, so most run in a child."""

import os
import re
import runpy
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

import otxp
from otxp._backend import memory
from otxp._compiled import flow, threads

PRELUDE = """
import numpy as np, otxp
x = np.linspace(0, 1, 1500)
large = (x[:, None] - x) ** 2
shifted = (np.arange(8.0)[:, None] - np.arange(8.0) - 3) ** 2  # Every point moves by 3.
"""


def child(program, **environment):
    unset = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OTXP_KERNELS"
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert not done.stderr
    return done.stdout.split()


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(threads, "_cores", lambda: 4)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_ctrl_c_is_a_keyboard_interrupt():
    program = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        batch = np.broadcast_to(large[::3, ::3], (2, 500, 500))
        for solve in (
            lambda: otxp.sinkhorn(large, eps=1e-3, iters=100),
            lambda: otxp.emd(large[::2, ::2]),
            lambda: otxp.emd(batch),
            lambda: otxp.assign(batch),
            lambda: otxp.pairwise_wasserstein_distance(large[:30, :60].reshape(30, 30, 2)),
        ):
            solve()
            for trial in range(10):
                try:
                    threading.Timer(trial / 200, signal.raise_signal, [signal.SIGINT]).start()
                    while True:
                        solve()
                except BaseException as error:
                    print(type(error).__name__)
        print(otxp.emd(shifted).value)
    """
    assert child(program) == ["KeyboardInterrupt"] * 50 + ["9.0"]


def test_a_long_loop_returns_to_python_often(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    parts = threads.split_over_threads(range, 10**5, 10**10)
    assert [row for part in parts for row in part] == list(range(10**5))
    assert max(map(len, parts)) * 10**5 < 2e8


@pytest.mark.usefixtures("four_cores")
def test_ctrl_c_stops_the_other_threads():
    begun, finished = threading.Event(), []

    def work(item):
        if threading.current_thread() is threading.main_thread():
            begun.wait(60)
            raise KeyboardInterrupt
        begun.set()
        for _ in range(1000):
            threads.split_over_threads(lambda lo, hi: time.sleep(0.01), 1, 1)
        finished.append(item)

    with pytest.raises(KeyboardInterrupt):
        threads.map_over_threads(work, range(8))
    assert not finished


@pytest.mark.usefixtures("four_cores")
def test_nested_work_keeps_its_order_and_its_first_error():
    def row(i):
        return threads.map_over_threads(lambda j: 10 * i + j, range(10))

    assert threads.map_over_threads(row, range(10)) == [
        list(range(first, first + 10)) for first in range(0, 100, 10)
    ]
    with pytest.raises(IndexError, match="list"):
        threads.map_over_threads(lambda items: items[0], [[1], [], (), (), ()])


@pytest.mark.parametrize("warm", [False, True])
def test_a_thread_may_outlive_the_main_one(warm):
    program = f"""
        import threading
        def solve():
            values = otxp.emd(np.broadcast_to(shifted, (999, 8, 8))).value
            return set(values.tolist()), round(otxp.sinkhorn(large, eps=0.1).plan.sum(), 5)
        if {warm}:
            solve()
        threading.Thread(target=lambda: (threading.main_thread().join(), print(*solve()))).start()
    """
    assert child(program) == ["{9.0}", "1.0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_a_fork_gets_threads_of_its_own():
    program = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        batch = np.broadcast_to(shifted, (999, 8, 8))
        otxp.emd(batch)
        if os.fork():
            os.wait()
        else:
            print(otxp.emd(batch).value.mean())
    """
    assert child(program) == ["9.0"]


def test_one_thread_is_one_thread():
    program = """
        import threading
        otxp.emd(np.broadcast_to(shifted, (999, 8, 8))), otxp.sinkhorn(large, eps=0.1)
        print(threading.active_count())
    """
    assert child(program, OMP_NUM_THREADS="1") == ["1"]


@pytest.mark.usefixtures("four_cores")
@pytest.mark.parametrize(
    ("numba", "omp", "expected"),
    [("", "", 4), ("", "2,1", 2), ("3", "1", 3), ("", "64", 4), ("", "0", 4), ("", "many", 4)],
)
def test_the_environment_limits_the_threads(monkeypatch, numba, omp, expected):
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert threads.usable_threads() == expected


def test_the_count_of_cores_is_joblibs(monkeypatch):
    """joblib knows a container's quota. This variable stands in for one."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert threads._cores.__wrapped__() == 1


def test_numba_may_be_disabled():
    program = """
        from scipy.optimize import linear_sum_assignment
        cost = np.random.default_rng(0).random((30, 30))
        print(np.isclose(otxp.emd(cost).value, cost[linear_sum_assignment(cost)].mean()))
        print(round(otxp.sinkhorn(large, eps=0.1).plan.sum(), 5))
    """
    assert child(program, NUMBA_DISABLE_JIT="1") == ["True", "1.0"]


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
    """
    assert child(program, NUMBA_CACHE_DIR=str(tmp_path), OTXP_KERNELS="all") == ["1", "2", "0"]


def test_ctrl_c_is_heard_in_the_search_for_a_sparse_plan():
    """Python runs a handler only between two calls of compiled code."""
    program = """
        import signal, time
        from scipy.spatial import KDTree

        def solve(n):
            x, y = np.random.default_rng(0).random((2, n, 2))
            distances, columns = KDTree(y).query(x, 10)
            cost = otxp.Sparse(np.arange(n).repeat(10), columns.ravel(), distances.ravel(), (n, n))
            return lambda: otxp.sinkhorn(cost, eps=1.0, mass=0.8, max_iter=1, warn=False)

        solve(1000)()
        run, heard = solve(200_000), [time.process_time()]
        signal.signal(signal.SIGVTALRM, lambda *_: heard.append(time.process_time()))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
        run()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(np.diff([*heard, time.process_time()]).max())
    """
    assert float(*child(program, OMP_NUM_THREADS="1")) < 1


def test_the_flow_is_scipys():
    rng = np.random.default_rng(0)
    for _ in range(200):
        n, m = rng.integers(1, 25, 2)
        allowed = rng.random((n, m)) < rng.random() ** 2
        supply, room = (rng.integers(rng.integers(1, 30), size=k) for k in (n, m))
        capacities = np.zeros((n + m + 2,) * 2, np.int32)
        capacities[:n, n:-2], capacities[-2, :n], capacities[n:-2, -1] = 99 * allowed, supply, room
        most = maximum_flow(csr_array(capacities), n + m, n + m + 1).flow_value
        assert flow.can_move(most, *np.nonzero(allowed), supply, room)
        assert not flow.can_move(most + 1, *np.nonzero(allowed), supply, room)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "700"}, 5 * 1024),
        (
            "0::/pod/job",
            {"pod/memory.max": "900", "pod/memory.current": "700"}
            | {"pod/memory.stat": "anon 600\nactive_file 60\ninactive_file 40"},
            300,
        ),
        (
            "4:memory:/box",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "700"}
            | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50"},
            250,
        ),
    ],
)
def test_a_container_has_a_limit_of_memory(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    system = "MemTotal: 9 kB\nMemAvailable: 4 kB\nSwapFree: 1 kB"
    for name, text in (files | {"proc/self/cgroup": groups, "proc/meminfo": system}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.unused_memory(tmp_path) == expected


def test_the_limit_and_what_is_in_use_both_refuse_a_result(monkeypatch):
    solution = otxp.emd(otxp.PointCloud(*np.random.default_rng(0).random((2, 4000))))
    monkeypatch.setattr(memory, "memory_quotas", lambda root: [(2 * 10**9, 19 * 10**8)])
    assert memory.total_memory.__wrapped__() <= 2 * 10**9
    assert solution.rows(slice(1500)).shape == (1500, 4000)
    for read in lambda: solution.plan, lambda: solution.top_k(2000), lambda: solution.sample(10**7):
        with pytest.raises(MemoryError, match=r"only 0\.1 GB are free"):
            read()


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
