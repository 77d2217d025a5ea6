import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("jax")
PROGRAM = [sys.executable, str(Path(__file__).with_name("sharded.py"))]


def test_four_devices():
    done = subprocess.run(PROGRAM, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "AxisType.Auto" in done.stdout


def test_two_processes_over_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [subprocess.Popen([*PROGRAM, address, rank]) for rank in "01"]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
