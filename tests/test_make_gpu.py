"""The parts of `make gpu` that matter only on a machine that is offline, or that cuts it off."""

import re
import threading
import time
import tomllib
import zipfile
from pathlib import Path

import pytest

from asv_bench.gpu.checks import Check
from asv_bench.gpu.unpack import unpack

ROOT = Path(__file__).parents[1]


def test_the_wheels_hold_every_dependency_that_fits():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    needed = {re.match(r"[\w-]+", line)[0] for line in project["project"]["dependencies"]}
    assert needed - set(project["dependency-groups"]["offline"]) == {"numba", "numpy", "scipy"}


def test_only_missing_wheels_are_unpacked(tmp_path):
    def wheel(name, tag):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tag}.whl", "w") as file:
            file.writestr(f"{name}.py", "")

    wheel("absent", "py3-none-any")
    wheel("pytest", "cp27-cp27m-win32")
    unpack(tmp_path, tmp_path / "unpacked")
    assert [path.name for path in (tmp_path / "unpacked").iterdir()] == ["absent.py"]
    wheel("unfit", "cp27-cp27m-win32")
    with pytest.raises(SystemExit, match=r"unfit.* another Python"):
        unpack(tmp_path, tmp_path / "unpacked")


def test_a_check_shows_its_failures_while_it_runs(tmp_path):
    (tmp_path / "stalling.py").write_text(
        "import os, time\n"
        "print('tests/a.py::good PASSED [ 1%]\\ntests/a.py::bad FAILED [ 2%]')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "raise SystemExit(1)"
    )
    check = Check("Stalling", "stalling", folder=tmp_path)
    (thread := threading.Thread(target=check.run, args=[time.monotonic() + 60])).start()
    while thread.is_alive() and "2%" not in check.output():
        time.sleep(0.01)
    row, shown = check.row(), check.markdown()
    (tmp_path / "go").touch()
    thread.join()
    assert (row["verdict"], row["tests"]) == ("unfinished", "1 passed, 1 failed")
    assert "bad FAILED" in shown
    assert "good" not in shown
    assert check.verdict == "**failed**"
