"""The maximum flow that tells whether a sparse cost has a plan."""

import numpy as np
from children import child
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from otxp._compiled import flow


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
