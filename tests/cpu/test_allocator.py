import platform

import pytest

from support.ranks import run_ranks

SIZE = 2**26


def faults_and_retained(rank, enabled):
    import resource

    import torch

    import ds_accel

    cpu = ds_accel.get_accelerator()
    cpu.cache_memory()
    is_on, start = cpu.cache_memory(enabled), cpu.memory_allocated()
    for _ in range(12):  # holes left by alignment take a few rounds to settle
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(SIZE, dtype=torch.uint8)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    cpu.empty_cache()
    return is_on, faults > 8, cpu.memory_allocated() - start > SIZE / 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch has its own allocator on Arm")
@pytest.mark.parametrize(
    ("enabled", "env", "on"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"DS_CPU_CACHE_MEMORY": "0"}, False),
        (True, {"MALLOC_TRIM_THRESHOLD_": "4096"}, False),
    ],
)
def test_cached_memory_is_reused_without_faults_until_it_is_emptied(enabled, env, on):
    assert run_ranks(faults_and_retained, 1, enabled, backend=None, **env) == [(on, not on, False)]


def with_another_allocator(rank):
    import mmap

    import torch

    import ds_accel

    torch.empty = lambda size, dtype, device: torch.frombuffer(mmap.mmap(-1, size), dtype=dtype)
    return ds_accel.get_accelerator().cache_memory()


def test_it_stays_off_where_tensors_do_not_come_from_malloc():
    assert run_ranks(with_another_allocator, 1, backend=None) == [False]
