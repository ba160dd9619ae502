"""torch.compile around collectives and engines gives what eager code gives on gloo."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ds_train
from ds_accel.distributed import inference_all_reduce
from support.collectives import without_gloo
from support.ranks import run_ranks


def traceable(x):
    x, whole, piece = x + 1, x.new_empty(8), x.new_empty(4)
    dist.all_reduce(x)
    inference_all_reduce(x.mul_(dist.get_rank()), dist.ReduceOp.AVG)
    dist.all_gather_into_tensor(whole, x * dist.get_rank())
    dist.reduce_scatter_tensor(piece, whole)
    dist.all_to_all_single(x, piece * 2)
    return x + piece


def untraceable(x):
    x = x + 1
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    dist.broadcast(y := x * 2, 1)
    dist.barrier()
    dist.all_reduce(y, async_op=True).get_future().wait()
    return x + y


def trained(engine, rank, compiled):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    if engine == "ddp":
        model = DistributedDataParallel(model)
    elif engine == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if isinstance(engine, int):
        model, optimizer = ds_train.prepare(model, stage=engine, optimizer=torch.optim.SGD, lr=0.1)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, losses = compiled(model), []
    torch.manual_seed(rank)
    for _ in range(3):
        losses.append(model(torch.randn(4, 3)).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@without_gloo
def run_all(rank, backend):
    def compiled(function, **options):
        torch.compiler.reset()
        return torch.compile(function, backend=backend, **options) if backend else function

    warnings.simplefilter("ignore", FutureWarning)  # torch 2.11 lacks the collectives' new names
    results = {}
    for function in (traceable, untraceable):
        ours = compiled(function, fullgraph=function is traceable)
        results[function.__name__] = [ours(torch.arange(4.0) * rank + step) for step in range(3)]
    return results | {engine: trained(engine, rank, compiled) for engine in ("ddp", "fsdp", 0, 3)}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.soak)])
@pytest.mark.timeout(900)
def test_compiled_code_gives_the_same(backend):
    expected = run_ranks(run_all, 2, None, backend="gloo")
    torch.testing.assert_close(run_ranks(run_all, 2, backend, limit=800), expected)
