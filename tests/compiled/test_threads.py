"""The thread pool, the count of cores, and Ctrl-C."""

import os
import threading
import time

import pytest
from children import child

from otxp._compiled import threads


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


def test_the_count_of_cores_is_lokys(monkeypatch):
    """loky knows a container's quota. This variable stands in for one."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert threads._cores.__wrapped__() == 1
