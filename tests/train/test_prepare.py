"""What prepare() accepts, refuses and shards."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule

import ds_train
from ds_accel import DsAccelError
from support.adam import assert_identical
from support.models import Awkward, Block, batch, gathered, loss_of
from support.ranks import run_ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "0, 1, 2 or 3"),
        ({"stage": "2"}, "0, 1, 2 or 3"),
        ({"dtype": torch.float16}, "use dtype=torch.bfloat16"),
        ({"dtype": "bf16"}, "dtype must be"),
        ({"offload": "cpu"}, "True or False"),
        ({"lr": -1.0}, "learning rate"),
        ({"learning_rate": 1.0}, "learning_rate"),
        ({"params": [torch.ones(1)]}, "not a parameter of the model"),
        ({"units": [nn.Linear(1, 1)]}, "part of the model"),
    ],
)
def test_bad_arguments_leave_the_model_alone(options, message):
    model = Awkward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        ds_train.prepare(model, **{"stage": 3, "dtype": torch.bfloat16, **options})
    assert_identical(model.state_dict(), before)
    assert not dist.is_initialized()


def test_models_that_cannot_be_prepared():
    with torch.device("meta"):
        no_initializer = Awkward()
    for model, message in [
        (no_initializer, r"the model \(Awkward\).*pass init="),
        (nn.ParameterList([torch.tensor(1.0)]), "scalar"),
        (nn.Linear(1, 1).half(), "bfloat16"),
        (nn.ReLU(), "no trainable"),
    ]:
        with pytest.raises(ValueError, match=message):
            ds_train.prepare(model, 3)


def local_size(tensors):
    return sum(getattr(t, "_local_tensor", t).numel() for t in tensors if t is not None)


def measure_shares(rank):
    shares = []
    for stage in range(4):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        used = []
        for layer in model:
            layer.register_forward_hook(lambda m, *_, used=used: used.extend(m.parameters()))
        model, optimizer = ds_train.prepare(model, stage)
        output = model(torch.ones(2, 8))
        kept = sum(param.untyped_storage().nbytes() // 4 for param in used)  # until backward
        weights = max(kept, local_size(model.parameters()))
        output.sum().backward()
        optimizer.step()
        state = getattr(optimizer, "optim", optimizer).state.values()
        grads = local_size(param.grad for param in model.parameters())
        shares.append([local_size(s["exp_avg"] for s in state) / 288, grads / 288, weights / 288])
    with pytest.raises(ValueError, match="already prepared"):
        ds_train.prepare(model)
    return shares


def test_each_stage_shards_what_it_says():
    expected = [[1, 1, 1], [0.5, 1, 1], [0.5, 0.5, 1], [0.5, 0.5, 0.5]]  # state, gradients, weights
    assert run_ranks(measure_shares, 2) == [expected] * 2


def stack():
    tied = nn.Sequential(
        nn.Embedding(7, 10), Block(), nn.TransformerEncoderLayer(10, 2, 16), nn.Linear(10, 7)
    )
    tied[-1].weight = tied[0].weight
    return tied


def from_meta(rank):
    results = []
    for stage in (0, 3):
        torch.manual_seed(rank)
        with torch.device("meta"):
            model = stack()
        model, optimizer = ds_train.prepare(model, stage, torch.bfloat16)
        results.append(gathered(model))
        model(torch.tensor([[1, 2]])).sum().backward()
        optimizer.step()
    assert model[0].weight is model[-1].weight
    assert [isinstance(module, FSDPModule) for module in model] == [False, True, True, False]

    torch.manual_seed(0)
    with torch.device(
        "meta"
    ):  # its reset_parameters() redraws its layers, which are sharded by then
        nested, unset = nn.Transformer(8, 2, 2, 2, 16, batch_first=True), Awkward()
    weight = gathered(ds_train.prepare(nested, 3)[0])["encoder.layers.0.linear1.weight"]
    assert not torch.equal(*weight.chunk(2))
    with pytest.raises(ValueError, match="left offset unset"):
        ds_train.prepare(unset, 3, init=lambda m: getattr(m, "reset_parameters", int)())
    return results


def test_a_meta_model_gets_the_weights_that_an_eager_one_would():
    eager = gathered(stack().bfloat16())
    for results in run_ranks(from_meta, 2):
        assert_identical(results[0], results[1])
        assert_identical(results[1]["1.up.weight"], eager["1.up.weight"])


def with_batch_norm(rank):
    outputs = []
    for stage in range(4):
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(1, 4, 3, bias=False),
            nn.BatchNorm2d(4),
            nn.Linear(3, 3),
            nn.ReLU(inplace=True),
        ]
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        model, optimizer = ds_train.prepare(model, stage, torch.bfloat16, eps=0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 5)
        torch.manual_seed(rank)
        for _ in range(3):
            model(torch.randn(4, 1, 5, 5) + rank).square().mean().backward()
            with torch.no_grad():  # must not leave gathered weights for the next pass to reuse
                model.eval()(torch.ones(1, 1, 5, 5))
            model.train()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        assert layers[1].running_mean.dtype == torch.float32
        outputs.append((model.eval()(torch.ones(1, 1, 5, 5)).detach(), layers[1].running_mean))
    return outputs


def test_buffers_float_inputs_schedulers_and_in_place_layers_work_alike_at_every_stage():
    first, second = run_ranks(with_batch_norm, 2)
    assert_identical(first, second)
    torch.testing.assert_close(first[1:], first[:-1], rtol=0.02, atol=0.01)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x, which):
        return self.heads[which](x)


def diverge(rank):
    with pytest.raises(ValueError, match=r"rank 1 has weight of shape \(2, 1\)"):
        ds_train.prepare(nn.Linear(1, 1 + rank))
    model, optimizer = ds_train.prepare(Forked(), 3)
    model(torch.ones(4), rank).sum().backward()
    with pytest.raises(DsAccelError, match="units="):
        optimizer.step()
    model, optimizer = ds_train.prepare(Forked(), 3, units=[])
    model(torch.ones(4), rank).sum().backward()
    optimizer.step()
    return gathered(model, lambda param: param.grad)["heads.1.bias"].tolist()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP cannot fill gaps")
def test_ranks_that_diverge_get_an_error():
    assert run_ranks(diverge, 2) == [[0.5] * 4] * 2


def losses(rank):
    model, optimizer = ds_train.prepare(Awkward(), 3, lr=0.02)
    seen = []
    for _ in range(5):
        seen.append(loss_of(model, batch(0)))
        seen[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(seen).detach()


def test_without_a_launcher_on_gloo_and_across_hosts():
    (alone,) = run_ranks(losses, 1, backend=None)
    assert alone[-1] < alone[0]
    torch.testing.assert_close(run_ranks(losses, 2, backend="gloo")[0], alone)
    torch.testing.assert_close(run_ranks(losses, [[0, 1], [2]])[0], alone)


def wrapped_and_evaluated_first(rank):
    results = []
    for stage in range(4):
        torch.manual_seed(0)
        model = nn.Sequential(*(checkpoint_wrapper(nn.Linear(8, 8)) for _ in range(3)))
        start = torch.cat([param.detach().flatten() for param in model.parameters()])
        model, optimizer = ds_train.prepare(model, stage, lr=0.1, eps=0.1)
        with torch.inference_mode():
            model(torch.ones(8))
        model(torch.ones(8) + rank).sum().backward()
        optimizer.step()
        results.append(torch.cat([param.flatten() for param in gathered(model).values()]) - start)
    return results


def test_checkpoint_wrappers_and_an_early_inference_pass():
    moves = run_ranks(wrapped_and_evaluated_first, 2)[0]
    assert moves[0].all()
    torch.testing.assert_close(moves[1:], moves[:-1])


class Caching(nn.Linear):
    def forward(self, x, cache):
        cache["seen"] = x.dtype
        return super().forward(x)


def odd_models(rank):
    cache = {}
    ds_train.prepare(Caching(2, 2), 3, torch.bfloat16)[0](torch.ones(2), cache)
    assert cache == {"seen": torch.float32}

    with torch.device("meta"):
        recurrent, masked = nn.LSTM(4, 4), nn.Linear(4, 4)
        masked.register_buffer("mask", torch.ones(4, dtype=torch.bool))
    assert ds_train.prepare(recurrent, 3)[0](torch.ones(2, 4))[0].isfinite().all()
    with pytest.raises(ValueError, match="left mask unset"):
        ds_train.prepare(masked)

    model, optimizer = ds_train.prepare(Awkward(), 1)
    model.requires_grad_(True)
    with pytest.raises(DsAccelError) as caught:
        optimizer.step()
    return str(caught.value)


def test_caches_recurrent_layers_unset_masks_and_thawing():
    assert "blocks.0.up.weight was frozen" in run_ranks(odd_models, 2)[0]
