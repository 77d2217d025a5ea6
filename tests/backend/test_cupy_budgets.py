"""CuPy's launches and waits, which only the mock of `make test-cupy` can count."""

import collections

import numpy as np
import pytest
from budgets import cost_of, each_budget, each_unchecked_layer, each_workload
from reference import marginal_error

import otxp

pytestmark = pytest.mark.gpu
COUNTS = pytest.importorskip("mock_gpus").COUNTS
cupy = pytest.importorskip("cupy")


Counted = collections.namedtuple("Counted", "launches waits result")


def counted(function, x):
    x = cupy.asarray(x)
    COUNTS.clear()
    result = function(x)
    # A copy to the host synchronizes too, and is one wait.
    waits = COUNTS["to device"] + max(COUNTS["to host"], COUNTS["synchronizations"])
    return Counted(COUNTS["launches"], waits, result.get())


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        lambda x: x.get(),
        lambda x: x + cupy.asarray([0.5]),
        lambda x: x.device.synchronize(),
    ],
)
def test_each_kind_of_wait_is_counted(wait):
    assert counted(lambda x: cupy.exp(x + 0.5), np.ones(2))[:2] == (2, 0)
    assert counted(lambda x: (wait(x), x)[1], np.ones(2)).waits == 1


@each_unchecked_layer
def test_python_numbers_make_no_unchecked_layer_wait(layer):
    _, waits, result = counted(layer, np.random.default_rng(0).random((2, 7, 5), "f"))
    assert waits == 0
    assert np.isfinite(result).all()


@each_workload
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("copies", [1, 2], ids=["copied", "with checksums"])
def test_an_easy_solve_waits_at_most_15_times(workload, dtype, copies):
    cost = np.tile(cost_of(workload), (copies, copies)).astype(dtype)
    eps = 0.05 * float(cost.mean())
    assert counted(lambda cost: otxp.sinkhorn(cost, eps=eps).plan, cost).waits <= 15


@each_workload
@each_budget
def test_a_whole_solve(workload, eps, operations, waits):
    cost = cost_of(workload)
    eps *= float(cost.mean())
    counts = counted(lambda cost: otxp.sinkhorn(cost, eps=eps).plan, cost)
    assert marginal_error(counts.result, np.full(300, 1 / 300), 1 / 300) <= 1e-6
    assert counts.launches <= operations
    assert counts.waits <= waits
