"""The memory that a process may use, within a container's limit."""

import numpy as np
import pytest

import otxp
from otxp._backend import memory


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "700"}, 5 * 1024),
        (
            "0::/pod/job",
            {"pod/memory.max": "900", "pod/memory.current": "700"}
            | {"pod/memory.stat": "anon 600\nactive_file 60\ninactive_file 40"},
            300,
        ),
        (
            "4:memory:/box",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "700"}
            | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50"},
            250,
        ),
    ],
)
def test_a_container_has_a_limit_of_memory(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    system = "MemTotal: 9 kB\nMemAvailable: 4 kB\nSwapFree: 1 kB"
    for name, text in (files | {"proc/self/cgroup": groups, "proc/meminfo": system}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.unused_memory(tmp_path) == expected


def test_the_limit_and_what_is_in_use_both_refuse_a_result(monkeypatch):
    solution = otxp.emd(otxp.PointCloud(*np.random.default_rng(0).random((2, 4000))))
    monkeypatch.setattr(memory, "memory_quotas", lambda root: [(2 * 10**9, 19 * 10**8)])
    assert memory.total_memory.__wrapped__() <= 2 * 10**9
    assert solution.rows(slice(1500)).shape == (1500, 4000)
    for read in lambda: solution.plan, lambda: solution.top_k(2000), lambda: solution.sample(10**7):
        with pytest.raises(MemoryError, match=r"only 0\.1 GB are free"):
            read()
