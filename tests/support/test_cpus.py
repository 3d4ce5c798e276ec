"""How many CPUs a process may use, from its affinity and from control groups laid out in files."""

import pytest

from ringcomm.launch.supervisor import base_environment
from ringcomm.support import system


def v1(folder, quota):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}
    return {f"cpu,cpuacct/{folder}/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "125000 50000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/a:b", {"pod/cpu.max": "600000 100000", "pod/a/cpu.max": "1000 100000"}, 6),
        ("0::/pod/a", {"pod/cpu.max": "600000 100000", "pod/a/cpu.max": "800000 100000"}, 6),
        ("3:cpuset:/\n2:cpu,cpuacct:/job", v1("job", 800000) | v1(".", -1), 8),
        ("2:cpu,cpuacct:/docker/unseen", v1(".", 200000), 2),
    ],
)
def test_the_smallest_quota_counts(tmp_path, monkeypatch, membership, files, cpus):
    for name, text in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "cpu_mask", lambda: 0xFFFF0)
    monkeypatch.setattr("os.environ", {})
    assert system.cpu_count() == cpus
    assert base_environment(2, {})["OMP_NUM_THREADS"] == str(max(1, cpus // 2))
