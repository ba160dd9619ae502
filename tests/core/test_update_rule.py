"""A rule from outside the core gets masters, clipping, skipping, shards, offload and resuming."""

import copy
import dataclasses
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from ds_accel.optim import FusedAdam, State
from ds_train._offload import OffloadBuffers
from support.adam import assert_identical, make_params, set_grads, snapshot
from support.int8_momentum import PLUGIN, RULE, Int8Momentum
from support.plugins import forget_plugins
from support.ranks import run_ranks
from support.simulated import simulated_accelerator

SHAPES = [(5,), (0,), (6, 7), (130,)]


@pytest.fixture(autouse=True)
def _installed(site, monkeypatch):
    site.install("int8", PLUGIN)
    monkeypatch.setenv("DS_ACCEL_DEVICE", "cpu")


def advance(optimizer, steps, place=lambda grad: grad):
    for step in steps:
        torch.manual_seed(step)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = place(torch.randn(param.shape).bfloat16().to(param.dtype))
        optimizer.step()
    return optimizer


def start(dtype=torch.bfloat16, max_grad_norm=2.0, **options):
    torch.manual_seed(0)
    return Int8Momentum(make_params(SHAPES, dtype), max_grad_norm=max_grad_norm, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_follows_float64_within_its_eight_bits(dtype):
    ours = start(dtype)
    params = ours.param_groups[0]["params"]
    exact = [param.detach().double() for param in params]
    oracle = torch.optim.SGD(exact, lr=0.1, momentum=0.9)
    oracle.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(exact, 2.0) and None)
    advance(ours, range(6)), advance(oracle, range(6))
    for param, expected in zip(params, exact, strict=True):
        state = ours.state[param]
        assert state["code"].dtype == torch.int8 and state["step"] == 6
        assert state["scale"].shape == (-(-param.numel() // 4),)
        torch.testing.assert_close(state.get("master", param).double(), expected, rtol=0, atol=2e-3)
    before, params[0].grad[0] = snapshot(ours), torch.inf
    ours.step()
    assert ours.step_skipped
    assert_identical(snapshot(ours), before)


def test_resuming_offloading_and_layouts_change_no_bit():
    expected = snapshot(advance(start(), range(5)))
    stopped, resumed, transposed = advance(start(), range(2)), start(), advance(start(), range(2))
    for ours, theirs in zip(
        *(o.param_groups[0]["params"] for o in (resumed, stopped)), strict=True
    ):
        ours.data.copy_(theirs)
    resumed.load_state_dict(stopped.state_dict())
    matrix = transposed.param_groups[0]["params"][2]
    matrix.data = matrix.data.t().contiguous().t()
    for optimizer in (resumed, copy.deepcopy(stopped), transposed):
        assert_identical(snapshot(advance(optimizer, range(2, 5))), expected)
    expected = snapshot(advance(start(max_grad_norm=None), range(5)))  # the norm's bits may differ
    for bucket_size in (3, 10):
        with simulated_accelerator() as device:
            offloaded = start(max_grad_norm=None, offload=OffloadBuffers(device, bucket_size))
            assert_identical(snapshot(advance(offloaded, range(5))), expected)


def test_state_of_another_kind_is_refused():
    ours, saved = start(), advance(start(), [0]).state_dict()
    saved["state"][0]["code"] = saved["state"][0]["code"].float()
    with pytest.raises(ValueError, match=r"code of parameter 0 is torch\.float32, not torch\.int8"):
        ours.load_state_dict(saved)
    del saved["state"][0]["scale"]
    with pytest.raises(ValueError, match="has no scale; is it Int8Momentum's"):
        ours.load_state_dict(saved)
    del advance(ours, [0]).state[ours.param_groups[0]["params"][0]]["scale"]
    with pytest.raises(ValueError, match="has taken steps but has no scale"):
        ours.step()
    with pytest.raises(ValueError, match="batch has no field missings"):
        dataclasses.replace(RULE, state={"missing": State()})
    with pytest.raises(TypeError, match="complex64, which Int8Momentum does not support"):
        set_grads(params := make_params([(3,)], torch.complex64))
        Int8Momentum(params).step()


def on_shards(rank, folder):
    sys.path.insert(0, folder)
    forget_plugins()
    mesh = init_device_mesh("cpu", (2,))

    def place(tensor):
        return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)

    whole = make_params([(3, 4), (1, 8)], torch.bfloat16)  # uneven, and empty on one rank
    shards = [place(param.detach().clone()) for param in whole]
    first = advance(Int8Momentum(shards, max_grad_norm=1.0), range(2), place)
    second = Int8Momentum(shards, max_grad_norm=1.0)
    second.load_state_dict(first.state_dict())
    advance(second, range(2, 4), place), advance(Int8Momentum(whole, max_grad_norm=1.0), range(4))
    assert_identical([shard.full_tensor() for shard in shards], whole)
    return len(second.state[shards[0]]["scale"])


def test_shards_keep_their_own_blocks_and_share_the_norm(site):
    assert run_ranks(on_shards, 2, str(site.path)) == [2, 1]


def retire_by_emptying(param):
    param.data = torch.empty(0)


def retire_by_quantizing(param):
    param.requires_grad_(False).data = param.data.to(torch.int8)


@pytest.mark.parametrize(
    "retire", [retire_by_emptying, retire_by_quantizing, lambda p: p.untyped_storage().resize_(0)]
)
def test_a_parameter_with_no_gradient_is_left_alone_whatever_has_become_of_it(retire):
    kept, retired = params = make_params([(4,), (4,)])
    optimizer = advance(FusedAdam(params, max_grad_norm=1.0), [0])
    retired.grad = None
    retire(retired)
    optimizer.step()
    assert [int(optimizer.state[param]["step"]) for param in (kept, retired)] == [2, 1]


def test_a_step_asks_nothing_of_idle_parameters_but_their_gradient():
    asked = []

    class Watched(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            asked.append(function)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))

    params = [*make_params([(4,)] * 3), Watched(torch.ones(4))]
    optimizer = advance(FusedAdam(params), [0])
    for turn in range(3):
        optimizer.zero_grad()
        params[turn].grad = torch.ones(4)
        asked.clear()
        optimizer.step()
        assert asked == [torch.Tensor.grad.__get__]
