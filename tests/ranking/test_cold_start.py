"""Small input must not wait for numba, and large input must still get the compiled code."""

import os
import subprocess
import sys

import numpy as np
import pytest

import otxp

PROGRAM = """
import sys
import numpy as np
import otxp

rng = np.random.default_rng(0)
masked = np.append(rng.normal(size=8), [-1e9, -np.inf])
for x in [6.5, 0.4, 1.5, 3.8], masked, rng.normal(size=(8, 100)), rng.normal(size=1000):
    for operator in otxp.soft_rank, otxp.soft_sort:
        for options in {}, {"method": "isotonic"}, {"eps": 0}:
            operator(x, **options)
    otxp.soft_topk_mask(x, 2)
    otxp.soft_quantile(x, [0.1, 0.5])
otxp.soft_permutation(rng.normal(size=(4, 100)))
otxp.soft_rank(masked, iters=5, targets=3)
assert "numba" not in sys.modules, "the ranks imported numba"

x, y = rng.normal(size=(2, 500, 3))
otxp.wasserstein_distance(x[:, 0], y[:400, 0], a=rng.random(500), p=2)
otxp.wasserstein_distance(x[:, 0], y[:, 0], period=1)
otxp.sliced_wasserstein_distance(x, y)
otxp.gaussian_transport(x.mean(0), np.cov(x.T), y.mean(0), np.cov(y.T)).matrix
assert "numba" not in sys.modules, "the distances imported numba"
"""


def test_small_ranks_and_closed_forms_do_not_import_numba():
    settings = {name: value for name, value in os.environ.items() if name != "OTXP_KERNELS"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(
    ("method", "compiled"), [("sinkhorn", "line.mean_targets"), ("isotonic", "pooling.pool")]
)
def test_the_size_of_the_batch_alone_chooses_the_compiled_code(method, compiled, monkeypatch):
    calls = []
    monkeypatch.delenv("OTXP_KERNELS", raising=False)
    monkeypatch.setattr(f"otxp._compiled.{compiled}", lambda x, *_, **__: calls.append(x.shape))
    for shape in (128, 8), (127, 8), (1023,), (1024,):
        otxp.soft_rank(np.random.default_rng(0).normal(size=shape), method=method)
    assert calls == [(128, 8), (1024,)]
