"""torch's engines, unchanged, give on ds_shm what they give on gloo."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from support.collectives import without_gloo
from support.ranks import run_ranks


@without_gloo
def use_engines(rank):
    mesh, results = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for engine in ("ddp", "zero", "fsdp"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 301), nn.Tanh(), nn.Linear(301, 2))
        if engine == "fsdp":
            fully_shard(model[0], mesh=mesh)
            fully_shard(model, mesh=mesh)
        else:
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if engine == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        torch.manual_seed(rank)
        for _ in range(3):
            model(torch.randn(4, 7)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results[engine] = [
            (p.full_tensor() if engine == "fsdp" else p).detach() for p in model.parameters()
        ]
    matrix = torch.arange(36.0).view(6, 6)
    left, right = (
        distribute_tensor(matrix, mesh, [Shard(dim)], src_data_rank=None) for dim in (1, 0)
    )
    product = (left @ right).redistribute(mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
    assert torch.equal(product.to_local() + 0, matrix @ matrix)
    results["functional"] = [
        functional.all_reduce(matrix * rank, "max", mesh) + 0,
        *(t + 0 for t in functional.all_reduce_coalesced([matrix, matrix[0]], "sum", mesh)),
    ]
    folder, restored = f"{os.environ['TEST_FOLDER']}/checkpoint", {"x": torch.zeros_like(right)}
    dcp.save({"x": left}, checkpoint_id=folder)
    dcp.load(restored, checkpoint_id=folder)
    assert torch.equal(restored["x"].full_tensor(), matrix)
    return results


@pytest.mark.parametrize("size", [2, 3])
def test_engines(size):
    torch.testing.assert_close(
        run_ranks(use_engines, size), run_ranks(use_engines, size, backend="gloo")
    )
