import os
import subprocess
import sys

import numpy as np
import pytest
from backends import BACKENDS
from reference import P_STAR, S

import otxp

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("cupy:gpu" not in BACKENDS, reason="no CuPy GPU")]
cupy = pytest.importorskip("cupy")


def test_bfloat16_is_computed_in_float32():
    cost = cupy.asarray(S).astype(pytest.importorskip("ml_dtypes").bfloat16)
    plan = otxp.sinkhorn(cost, cost[0] + cost[1], cost[0] + cost[1], eps=cost[0, 1]).plan
    assert plan.dtype == np.float32
    np.testing.assert_allclose(plan.get(), 2 * P_STAR, atol=1e-4)
    np.testing.assert_allclose(otxp.soft_rank(cost[1], eps=0).get(), [2, 1])


def test_results_stay_on_a_device_that_is_not_the_current_one():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    with cupy.cuda.Device(1):
        cost = cupy.asarray(S)
    solution = otxp.sinkhorn(cost, [0.5, 0.5], eps=1)
    results = solution.plan, solution.apply([1, 0]), otxp.certify(solution).lower, otxp.emd(cost).f
    assert {x.device.id for x in results} == {1}
    assert cupy.cuda.Device().id == 0
    np.testing.assert_allclose(results[0].get(), P_STAR, atol=1e-6)


def test_tf32_changes_no_result():
    program = """
import cupy, numpy as np, otxp
x, y = np.random.default_rng(0).normal(size=(2, 512, 32)).astype(np.float32)
rough = (cupy.asarray(x) @ cupy.asarray(y).T).get() - x @ y.T
assert np.abs(rough).max() > 1e-3 or cupy.cuda.Device().compute_capability.startswith("7")
expected = otxp.sinkhorn(otxp.PointCloud(np.float64(x), y), eps=2).plan
found = otxp.sinkhorn(otxp.PointCloud(cupy.asarray(x), y), eps=2, tol=2e-5).plan.get()
assert np.abs(found - expected).sum() < 1e-4
"""
    environment = os.environ | {"CUPY_TF32": "1", "OTXP_KERNELS": "none"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
