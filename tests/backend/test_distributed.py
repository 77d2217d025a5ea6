import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


@pytest.mark.parametrize("kernels", ["", pytest.param("none", marks=pytest.mark.slow)])
def test_rows_sharded_over_two_gloo_processes(tmp_path, kernels):
    program = [sys.executable, str(Path(__file__).with_name("distributed.py")), tmp_path / "store"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OTXP_KERNELS": kernels}
    processes = [subprocess.Popen([*program, rank], env=settings) for rank in "01"]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
