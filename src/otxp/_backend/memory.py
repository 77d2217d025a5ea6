"""How much memory this process may use, within a container too.

The files of Linux's control groups are read by hand. psutil reports only the whole machine, and we
know of no well-kept library that gives a container's limit and what is in use within it.
"""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
# By version of Linux's control groups: the files of the limit and of the memory in use, and the
# statistics of the cached files among that, which the system drops before it ends a process.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


@functools.cache
def total_memory() -> float:
    """In bytes, or infinity where the system does not say."""
    if os.name != "posix":
        return math.inf
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for limit, _ in memory_quotas(ROOT))])


def unused_memory(root: Path = ROOT) -> float:
    """The bytes that can be filled now before Linux ends a process. Elsewhere it is infinite."""
    system = _table(root / "proc/meminfo")
    unused = 1024 * (system.get("MemAvailable:", math.inf) + system.get("SwapFree:", 0))
    return min([unused, *(limit - used for limit, used in memory_quotas(root))])


def memory_quotas(root: Path) -> Iterator[tuple[int, int]]:
    """The bytes that each control group allows, and those that it uses."""
    for folder in _control_groups(root):
        for limit_file, used_file, caches in MEMORY_FILES:
            match _words(folder / limit_file) + _words(folder / used_file):
                case [limit, used] if limit.isdecimal():
                    statistics = _table(folder / "memory.stat")
                    yield int(limit), int(used) - sum(statistics.get(name, 0) for name in caches)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folder of each Linux control group around this process, a container's included."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / level


def _table(file: Path) -> dict[str, int]:
    """Each number of a file, under the word before it."""
    return {name: int(word) for name, word in itertools.pairwise(_words(file)) if word.isdecimal()}


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
