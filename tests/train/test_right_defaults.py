"""`prepare`, checkpoints and optimizers give the right result by default, or raise."""

import copy
import json
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ds_train
from ds_accel import DsAccelError
from ds_accel.optim import FusedAdamW
from ds_train._checkpoint.folder import checksum
from support.int8_momentum import PLUGIN, Int8Momentum
from support.models import gathered
from support.plugins import forget_plugins
from support.ranks import run_ranks


@pytest.fixture(autouse=True)
def _no_group_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.weight.T


class Denoiser(nn.Module):
    """Its inputs reach layers by every road, and its targets and timesteps by none."""

    def __init__(self):
        super().__init__()
        self.timed, self.own, self.norm = nn.Linear(1, 4), Scaled(), nn.LayerNorm(4)
        self.recurrent, self.offset = nn.GRU(4, 4), nn.Parameter(torch.zeros(4, 4))

    def forward(self, batch, time, recomputes=False):
        x, target = batch["x"], batch["target"]
        own = checkpoint(self.own, x, use_reentrant=False) if recomputes else self.own(x)
        hidden = self.norm(x + own) + self.timed(time.sin()) + functional.linear(x, self.offset)
        hidden[0] = x[0]
        hidden = hidden.lerp(x, 0.5).to(self.offset.dtype)
        return functional.mse_loss(self.recurrent(hidden)[0] * 0 + 1000, target) + hidden.sum()


@pytest.mark.parametrize("how", ["plain", "recomputed", "compiled", "stage 3", "float64"])
def test_only_what_a_layer_takes_is_rounded(how):
    net, wide = Denoiser(), torch.float64 if how == "float64" else torch.float32
    exact = copy.deepcopy(net).to(wide)
    model, _ = ds_train.prepare(net, 3 * (how == "stage 3"), torch.bfloat16)
    if how == "compiled":
        model = torch.compile(model, backend="eager")
    batch = {"x": torch.randn(3, 4).to(wide), "target": torch.full((3, 4), 1003.0).to(wide)}
    time = torch.tensor([[999.0]] * 3).to(wide)  # in bf16 its sine would be 0.83, not -0.03
    for _ in range(2):
        (loss := model(batch, time, how == "recomputed")).backward()
    (expected := exact(batch, time)).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=0.2)
    found = gathered(net, lambda param: param.grad)["timed.weight"].to(wide) / 2
    torch.testing.assert_close(found, exact.timed.weight.grad, atol=2e-3, rtol=0)
    with pytest.raises(RuntimeError):  # nothing is left to mix dtypes outside the model
        torch.ones(2, 2) @ torch.ones(2, 2).bfloat16()


@pytest.mark.parametrize("stage", range(4))
def test_a_parameter_that_is_unfrozen_later_is_named(stage):
    net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
    model, optimizer = ds_train.prepare(net, stage, params=[net[1].weight])
    for is_thawed in (False, True):
        net[0].requires_grad_(is_thawed)
        model(torch.ones(4)).sum().backward()
        if not is_thawed:
            optimizer.step()  # the bias was left out on purpose
    before = gathered(net)["1.weight"].clone()
    with pytest.raises(DsAccelError, match=r"0\.weight has a gradient, but was frozen"):
        optimizer.step()
    assert torch.equal(gathered(net)["1.weight"], before)


class InBlocks(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.grad.view(-1, self.param_groups[0]["block"])
        return super().step(closure)


@pytest.mark.parametrize("block", [16, 65536])
def test_an_optimizer_that_cannot_be_tried_is_not_sharded(block):
    def make(groups):
        return InBlocks([group | {"block": block} for group in groups])

    model = nn.Linear(256, 256, bias=False)
    if block == 16:
        assert type(ds_train.prepare(model, 1, optimizer=make)[1].parts[0]) is InBlocks
        return
    with pytest.raises(ValueError, match=r"InBlocks cannot be tried.*use stage 0"):
        ds_train.prepare(model, 1, optimizer=make)


@pytest.mark.parametrize("kind", ["fused", "adapted", "1-bit"])
@pytest.mark.parametrize("limit", [0, 0.5, math.inf])
def test_max_grad_norm_means_one_thing(kind, limit):
    layer, settings = nn.Linear(2, 2, bias=False), {"lr": 0.1, "eps": 1.0, "weight_decay": 0.0}
    oracle = torch.optim.AdamW([weight := layer.weight.detach().double()], **settings)
    settings["max_grad_norm"] = limit
    if kind == "adapted":
        optimizer = ds_train.prepare(layer, optimizer=torch.optim.AdamW, **settings)[1]
    else:
        make = FusedAdamW if kind == "fused" else ds_train.OneBitAdam
        optimizer = make(layer.parameters(), **settings)
    for value in (math.nan, 1.5):
        layer.weight.grad = torch.full((2, 2), value)
        optimizer.step()
        assert optimizer.step_skipped == math.isnan(value)
    weight.grad = torch.full_like(weight, 1.5)
    nn.utils.clip_grad_norm_(weight, limit or math.inf)
    oracle.step()
    torch.testing.assert_close(layer.weight.double(), weight, atol=1e-6, rtol=0)
    assert float(optimizer.grad_norm) == pytest.approx(3)
    with pytest.raises(ValueError, match="a positive number, 0 or None"):
        optimizer.max_grad_norm = -1


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class WithExtraState(nn.Linear):
    state = "plain"

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("where", [".metadata", "rest.pt", "extra state"])
def test_opening_a_checkpoint_runs_no_code(tmp_path, monkeypatch, where):
    model, code = WithExtraState(2, 2), Toucher(tmp_path / "marker")
    if where == "extra state":
        model.state = code
        with pytest.raises(ds_train.CheckpointError, match="_extra_state may hold only"):
            ds_train.save_checkpoint(tmp_path, model, None)
        monkeypatch.setattr("ds_train._checkpoint.data.check_readable", lambda entries: None)
    ds_train.save_checkpoint(tmp_path, model, None)
    if where != "extra state":
        manifest = json.loads((tmp_path / "checkpoint.json").read_text())
        path = tmp_path / manifest["data"] / where
        torch.save(code, path) if where == "rest.pt" else path.write_bytes(pickle.dumps(code))
        manifest["files"][where] = checksum(path)
        (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    model.state = None
    with pytest.raises(ds_train.CheckpointError):
        ds_train.load_checkpoint(tmp_path, model)
    assert not code.path.exists()


def store_other_optimizers(rank, folder, site):
    sys.path.insert(0, site)
    forget_plugins()

    def advance(model, optimizer, steps):
        for step in steps:
            model(torch.full((5,), rank + step + 1.0)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return gathered(model)

    def start():
        torch.manual_seed(0)
        fully_shard(model := nn.Linear(5, 7), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        return model, Int8Momentum(model.parameters(), lr=1e-3)

    advance(*(first := start()), range(2))
    ds_train.save_checkpoint(folder / "run", *first)
    ds_train.load_checkpoint(folder / "run", *(second := start()))
    torch.testing.assert_close(advance(*first, [2]), advance(*second, [2]), atol=0, rtol=0)
    whole = nn.Linear(5, 7)
    with pytest.raises(ds_train.CheckpointError, match="only with the sharding"):
        ds_train.load_checkpoint(folder / "run", whole, Int8Momentum(whole.parameters()))

    drifting = ds_train.ZeroOneAdam(whole.parameters(), var_freeze_step=4, local_step_scaler=2)
    own = advance(whole, drifting, range(23))["weight"].clone()
    ds_train.export(folder / "out", whole)
    assert torch.equal(load_file(folder / "out/model.safetensors")["weight"], whole.weight)
    return own


def test_a_new_optimizer_describes_its_state_and_an_export_synchronizes(tmp_path, site):
    site.install("int8", PLUGIN)
    assert not torch.equal(*run_ranks(store_other_optimizers, 2, tmp_path, str(site.path)))


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0))
        self.register_buffer("places", torch.arange(4.0).sin())
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))

    def forward(self, x, step):
        return self.layers(x + self.places), 1 - self.kept[step]


@pytest.mark.parametrize("stage", [0, 3])
def test_a_schedule_in_a_buffer_is_not_rounded(stage):
    plain = Diffusion()
    model, optimizer = ds_train.prepare(copy.deepcopy(plain), stage, torch.bfloat16)
    x, steps = torch.randn(3, 4).bfloat16(), torch.arange(3)
    (output, noise), expected = model(x, steps), plain(x.float(), steps)
    assert torch.equal(noise, expected[1]) and output.dtype == torch.bfloat16
    output.sum().backward()
    optimizer.step()


def test_a_backward_pass_that_misses_the_shards_raises():
    model, optimizer = ds_train.prepare(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), stage=2)
    x = torch.ones(2, 4, requires_grad=True)
    (nudge,) = torch.autograd.grad(model(x).sum(), x)
    model(x + nudge).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    model(x), optimizer.step()  # as when a loop skips one batch
    model(x).sum().backward(inputs=list(model.parameters()))
    with pytest.raises(DsAccelError, match="inputs="):
        optimizer.step()
