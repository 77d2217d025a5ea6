import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from backends import BACKENDS
from reference import P_STAR, S
from stored_cases import CASES, read

import otxp

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("cupy:gpu" not in BACKENDS, reason="no CuPy GPU")]
cupy = pytest.importorskip("cupy")


def test_bfloat16_is_computed_in_float32():
    cost = cupy.asarray(S).astype(pytest.importorskip("ml_dtypes").bfloat16)
    plan = otxp.sinkhorn(cost, cost[0] + cost[1], cost[0] + cost[1], eps=cost[0, 1]).plan
    assert plan.dtype == np.float32
    np.testing.assert_allclose(plan.get(), 2 * P_STAR, atol=1e-4)
    np.testing.assert_allclose(otxp.soft_rank(cost[1], eps=0).get(), [2, 1])


@pytest.fixture
def elsewhere():
    """A function that puts an array on the second device, while the first stays current."""
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")

    def put(x):
        with cupy.cuda.Device(1):
            return cupy.asarray(x)

    return put


def test_results_stay_on_a_device_that_is_not_the_current_one(elsewhere):
    cost = elsewhere(S)
    solution = otxp.sinkhorn(cost, [0.5, 0.5], eps=1)
    results = solution.plan, solution.apply([1, 0]), otxp.certify(solution).lower, otxp.emd(cost).f
    assert {x.device.id for x in results} == {1}
    assert cupy.cuda.Device().id == 0
    np.testing.assert_allclose(results[0].get(), P_STAR, atol=1e-6)


def test_lists_of_clouds_on_a_device_that_is_not_the_current_one(elsewhere):
    clouds = [[0.0], elsewhere([1.0, 3.0]), elsewhere([4.0, 4.0, 4.0])]
    points, weights = otxp.pad(clouds)
    distances = otxp.pairwise_wasserstein_distance(clouds)
    assert {x.device.id for x in (points, weights, distances)} == {1}
    np.testing.assert_array_equal(points.get()[..., 0], [[0, 0, 0], [1, 3, 0], [4, 4, 4]])
    np.testing.assert_allclose(distances.get(), [[0, 2, 4], [2, 0, 2], [4, 2, 0]])


@pytest.mark.parametrize("function", [otxp.pad, otxp.pairwise_wasserstein_distance, otxp.emd])
def test_two_devices_are_refused(elsewhere, function):
    here, there = cupy.asarray(S), elsewhere(S)
    with pytest.raises(ValueError, match=r"is on .*0.* but .* is on .*1"):
        function(here, there) if function is otxp.emd else function([here, there])


@pytest.mark.parametrize("name", CASES)
def test_copies_of_what_is_on_a_device_that_is_not_the_current_one(elsewhere, name):
    """CuPy loads a pickle onto the current device, and makes a deep copy where the original is."""
    thing = CASES[name](elsewhere)
    expected = read(CASES[name](np.array))
    for device, twin in enumerate([pickle.loads(pickle.dumps(thing)), copy.deepcopy(thing)]):
        with cupy.cuda.Device(device):
            found = read(twin)
        for member in found.keys() & {"plan", "value", "lower"}:
            assert found[member].device.id == device
            np.testing.assert_allclose(found[member].get(), expected[member], atol=1e-4)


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
