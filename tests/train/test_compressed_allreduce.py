import numpy as np
import pytest
import torch
import torch.distributed as dist

import ds_train
from ds_accel import ops
from ds_cpu._library import best_variant, runnable_variants
from support.adam import assert_identical
from support.onebit import Link
from support.ranks import run_ranks

LENGTHS = [0, 1, 7, 8, 9, 17, 100, 4099]


def rows_for(size, length, call):
    return torch.randn(size, length, generator=torch.Generator().manual_seed(length + call))


def follow_the_simulation(backend):
    results = []
    for length in LENGTHS:
        link = Link(backend.size, length)
        errors = backend.error_buffers(torch.empty(length))
        for call in range(3):
            rows = rows_for(backend.size, length, call)
            expected = link.average(rows.double().numpy())
            mine = torch.zeros(length, 2)[:, 0] if call else torch.zeros(length)
            assert backend.compressed_allreduce(mine.copy_(rows[backend.rank]), *errors) is mine
            np.testing.assert_allclose(mine, expected, atol=1e-5)
            np.testing.assert_allclose(errors[0], link.worker[backend.rank], atol=1e-5)
            results.append(mine.tolist())
    return results


def every_length_and_group(rank, kernel):
    subgroup = dist.new_group([0, dist.get_world_size() - 1]) if dist.get_world_size() > 2 else None
    with ops.pin("compress_signs", kernel), ops.pin("average_signs", kernel):
        if subgroup is not None and rank == 1:
            with pytest.raises(ValueError, match="not a member"):
                ds_train.CompressedBackend(subgroup)
        elif subgroup is not None:
            follow_the_simulation(ds_train.CompressedBackend(subgroup))
        return follow_the_simulation(ds_train.CompressedBackend())


@pytest.mark.parametrize(
    ("size", "backend", "kernel"),
    [(1, "gloo", None), (2, "ds_shm", None), (3, "ds_shm", None), (3, "gloo", "reference")],
)
def test_agrees_with_a_simulation_and_between_ranks(size, backend, kernel):
    kernel = kernel or f"cpu-{best_variant()}"
    first, *others = run_ranks(every_length_and_group, size, kernel, backend=backend)
    assert all(other == first for other in others)


def properties(rank):
    backend = ds_train.CompressedBackend()

    def reduced(tensor):
        return backend.compressed_allreduce(tensor, *backend.error_buffers(tensor))

    assert reduced(torch.full((3, 3), 2.0, dtype=torch.bfloat16)).tolist() == [[2] * 3] * 3
    assert reduced(torch.zeros(13)).tolist() == [0] * 13

    rows, errors = rows_for(2, 101, 0), backend.error_buffers(torch.empty(101))
    total = sum(backend.compressed_allreduce(rows[rank].clone(), *errors) for _ in range(400))
    assert (total / 400 - rows.mean(0)).norm() < 0.1 * rows.mean(0).norm()

    rows[0, 5] = torch.inf
    assert backend.compressed_allreduce(rows[rank], *errors).isnan().all()
    assert all(error.isfinite().all() for error in errors)

    values, (worker, server) = torch.ones(16), backend.error_buffers(torch.empty(16))
    spread = torch.ones(32)
    for arguments, message in [
        ((values, worker[:15], server), "worker_error must be 16"),
        ((values, worker, server.double()), "server_error must be float32"),
        ((values, worker, worker), "share memory"),
        ((values[:1].expand(16), worker, server), "share memory"),
        ((torch.ones(9).unfold(0, 2, 1), worker, server), "share memory"),
        ((spread[::2], spread[16:], server), "the tensor and worker_error share memory"),
        ((values.long(), worker, server), "torch.int64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            backend.compressed_allreduce(*arguments)
    return values.eq(1).all() and not worker.any()


def test_padding_zeros_feedback_and_bad_input():
    assert all(run_ranks(properties, 2))


def test_every_variant_and_thread_count_gives_the_same_bits(threads):
    values, carried = torch.randn(2, 300_007)
    results = []
    for variant in runnable_variants():
        for count in (1, 3):
            threads(count)
            with ops.pin("compress_signs", f"cpu-{variant}"):
                results.append([*ops.compress_signs(values, error := carried.clone()), error])
    for result in results:
        assert_identical(result, results[0])
