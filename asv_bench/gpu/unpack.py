"""Unpack those of the gathered wheels that this Python lacks, for a machine without a network.

Usage: python -m asv_bench.gpu.unpack WHEELS TARGET. The environment itself is left as it is.
"""

import shutil
import sys
from importlib.metadata import distributions
from pathlib import Path

from packaging.tags import sys_tags  # pytest depends on it.
from packaging.utils import canonicalize_name, parse_wheel_filename


def unpack(wheels, target):
    installed = {canonicalize_name(package.name) for package in distributions()}
    shutil.rmtree(target, ignore_errors=True)
    for wheel in sorted(Path(wheels).glob("*.whl")):
        name, _, _, tags = parse_wheel_filename(wheel.name)
        if name in installed:
            continue
        if tags.isdisjoint(sys_tags()):
            sys.exit(
                f"{wheel} is for another Python or processor. Gather the wheels again, with "
                "`make gpu-wheels WHEELS_PYTHON=... WHEELS_MACHINE=...`."
            )
        shutil.unpack_archive(wheel, target, "zip")


if __name__ == "__main__":
    unpack(*sys.argv[1:])
