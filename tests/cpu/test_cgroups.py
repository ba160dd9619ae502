import os

import pytest

import ds_accel
from ds_cpu import _cgroups

GIB = 2**30


def machine(tmp_path, cgroup, mounts, files):
    """A /proc/self and a cgroup tree, as the kernel would show them."""
    lines = [
        f"30 20 0:26 {root} {tmp_path}/cg\\040root/{folder} rw shared:4 - {kind} cgroup {options}"
        for root, folder, kind, options in mounts
    ]
    (tmp_path / "mountinfo").write_text("\n".join(lines))
    (tmp_path / "cgroup").write_text(cgroup)
    for name, text in files.items():
        path = tmp_path / "cg root" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return tmp_path


def test_v2_takes_the_tightest_limit_of_any_ancestor(tmp_path):
    files = {
        "pod/cpu.max": "250000 100000",
        "pod/job/cpu.max": "max 100000",
        "pod/job/memory.max": "max",
        "pod/memory.max": 4 * GIB,
        "pod/memory.current": 3 * GIB,
        "pod/memory.stat": f"anon 5\ninactive_file {GIB}",
    }
    proc = machine(tmp_path, "0::/pod/job\n", [("/", "", "cgroup2", "rw")], files)
    assert _cgroups.cpu_quota(proc) == 2.5
    assert _cgroups.memory_limits(proc) == [(4 * GIB, 2 * GIB)]


def test_v1_in_a_container_that_mounts_only_its_own_group(tmp_path):
    files = {
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 2 * GIB,
        "memory/memory.usage_in_bytes": GIB,
    }
    mounts = [
        ("/box", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/box", "memory", "cgroup", "rw,memory"),
    ]
    proc = machine(tmp_path, "4:memory:/box\n3:cpuset:/\n2:cpu,cpuacct:/box\n0::/\n", mounts, files)
    assert _cgroups.cpu_quota(proc) == 0.5
    assert _cgroups.memory_limits(proc) == [(2 * GIB, GIB)]


def test_no_limits(tmp_path):
    files = {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}
    proc = machine(tmp_path, "1:cpu:/\n", [("/", "", "cgroup", "rw,cpu")], files)
    for folder in (proc, tmp_path / "no proc"):
        assert (_cgroups.cpu_quota(folder), _cgroups.memory_limits(folder)) == (None, [])


@pytest.mark.parametrize(("quota", "cores"), [(None, 4), (2.5, 2), (0.3, 1), (64, 4)])
def test_cores_honour_affinity_and_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {1, 3, 5, 7})
    monkeypatch.setattr(_cgroups, "cpu_quota", lambda: quota)
    assert ds_accel.get_accelerator("cpu").core_count() == cores


def test_memory_honours_the_limit(monkeypatch):
    monkeypatch.setattr(_cgroups, "memory_limits", lambda: [_cgroups.MemoryLimit(1000, 600)])
    cpu = ds_accel.get_accelerator("cpu")
    assert (cpu.total_memory(), cpu.available_memory()) == (1000, 600)
