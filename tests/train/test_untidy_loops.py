"""What loops and models really do, and what each stage answers. One pair of ranks runs them all."""

import copy
import functools
import gc
import io
import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_train
from ds_accel import DsAccelError
from ds_cpu import _fast_bf16, _overrides
from support.models import gathered, whole
from support.pretrained import tiny_llama
from support.ranks import run_ranks

SCENES = {}
EVERY_STAGE, SHARDED = range(4), (2, 3)


def scene(stages):
    return lambda function: SCENES.update({(function.__name__, s): function for s in stages})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(3, 5), nn.Linear(5, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2))

    def encode(self, x):
        return self.blocks[1](self.blocks[0](self.stem(x)))

    def forward(self, x):
        return self.head(self.encode(x))


def data(rank):
    return torch.linspace(-1, 1, 6).view(2, 3) + rank


def check_gradients(stage, build, loss, needs_step=False, **options):
    """`loss(model, module, rank)` gives one plain process's gradients."""
    plain, module = build().double(), build()
    model, optimizer = ds_train.prepare(module, stage, lr=0.0, **options)
    for _ in range(2):
        plain.zero_grad()
        optimizer.zero_grad()
        for rank in range(2):
            (loss(plain, plain, data(rank).double()) / 2).backward()
        loss(model, module, data(dist.get_rank())).backward()
        if needs_step:
            optimizer.step()
        actual, expected = (gathered(m, lambda param: param.grad) for m in (model, plain))
        torch.testing.assert_close(actual, expected, check_dtype=False, atol=1e-5, rtol=1e-4)
        optimizer.step()


@scene(EVERY_STAGE)
def parts_of_the_model_called_from_outside(rank, stage):
    check_gradients(stage, Net, lambda _, net, x: net.head(net.encode(x)).square().sum())
    check_gradients(stage, Net, lambda model, net, x: (model(x) * net.stem(x)[:, :2]).sum())


@scene(EVERY_STAGE)
def a_gradient_for_the_inputs_first(rank, stage):
    def adversarial(model, _, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        return model(x.detach() + slope.sign()).square().sum()

    check_gradients(stage, Net, adversarial)


@scene([2])
def evaluations_gather_only_what_was_edited(rank, stage):
    plain, module = Net(), Net()
    model, _ = ds_train.prepare(module, stage)

    def count_gathers():
        with torch.no_grad(), torch.profiler.profile() as profile:
            torch.testing.assert_close(model(data(rank)), plain(data(rank)))
        return sum(event.name == "fsdp::all_gather_copy_in" for event in profile.events())

    assert [count_gathers(), count_gathers()] == [3, 0]
    plain.blocks[1][0].bias.data[-1] += 1
    if rank == 1:
        module.blocks[1][0].bias.data.to_local()[-1] += 1
    assert [count_gathers(), count_gathers()] == [1, 0]
    if rank == 0:
        module.blocks[0].state_dict()  # FSDP frees the copies, on this rank alone
    assert count_gathers() == 1


@scene(EVERY_STAGE)
def a_reference_pass_before_backward(rank, stage):
    def loss(model, _, x):
        output = model(x)
        with torch.no_grad():
            reference = model(x + 1)
        return (output * reference).sum()

    check_gradients(stage, Net, loss)


@scene(EVERY_STAGE)
def a_retained_graph(rank, stage):
    def loss(model, net, x):
        output = model(x)
        (output.sum() / (2 if x.dtype == torch.float64 else 1)).backward(retain_graph=True)
        return output.square().sum()

    check_gradients(stage, Net, loss)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.router = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        output = self.layer(x)
        self.balance = self.router(x).square().sum()
        return output


class Boxed:
    def __init__(self, value):
        self.value = value


class SideDoors(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Routed(), Routed()])

    def forward(self, x):
        return Boxed(super().forward(x).sum() + sum(block.balance for block in self.blocks))


@scene(SHARDED)
def losses_that_leave_by_a_side_door(rank, stage):
    check_gradients(stage, SideDoors, lambda model, _, x: model(x).value)


@scene(EVERY_STAGE)
def activation_checkpointing_of_any_part(rank, stage):
    for reentrant in (False, True):

        class Recomputing(Net):
            def forward(self, x, reentrant=reentrant):
                x = checkpoint(self.blocks[0], self.stem(x), use_reentrant=reentrant)
                return checkpoint(
                    lambda x: self.head(self.blocks[1](x)), x, use_reentrant=reentrant
                )

        finds = stage >= 2 or not reentrant
        check_gradients(
            stage, Recomputing, lambda model, _, x: model(x).sum(), find_unused_parameters=finds
        )


@scene(EVERY_STAGE)
def errors_in_a_pass_leave_the_model_usable(rank, stage):
    def interrupt(*_):
        raise KeyboardInterrupt

    def loss(model, net, x):
        if x.dtype == torch.float32:
            real = list(net.parameters())
            with pytest.raises(RuntimeError, match="shapes"):
                model(x[:, :2])
            assert all(a is b for a, b in zip(real, net.parameters(), strict=True))
            with (
                net.blocks[1][1].register_forward_hook(interrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                model(x)
            if stage >= 2:
                with pytest.raises(ZeroDivisionError):
                    hidden = net.stem(x)
                    hidden.register_hook(lambda _: 1 / 0)
                    net.head(net.blocks[0](hidden)).sum().backward()
                net.zero_grad()
        return model(x).square().sum()

    check_gradients(stage, Net, loss)


@scene((0, 1))
def a_step_after_no_sync_alone(rank, stage):
    def loss(model, net, x):
        if model is net:
            return model(x).sum()
        with model.no_sync():
            return model(x).sum()

    check_gradients(stage, Net, loss, needs_step=True)


@scene(SHARDED)
def a_penalty_that_differs_between_ranks(rank, stage):
    def penalty(model, net, x):
        weights = (p if x.dtype == torch.float64 else p.full_tensor() for p in net.parameters())
        return sum(weight.square().sum() for weight in weights) * (2 + x[0, 0])

    check_gradients(stage, Net, penalty)
    check_gradients(stage, Net, lambda model, net, x: model(x).sum() + penalty(model, net, x))


@scene((0,))
def ranks_with_uneven_inputs_join(rank, stage):
    model, optimizer = ds_train.prepare(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), stage)
    with model.join():
        for _ in range(1 + 2 * rank):
            model(data(rank)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.module[1].num_batches_tracked == 3


@scene(EVERY_STAGE)
def generate_with_and_without_an_adapter(rank, stage):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    for plain in (tiny_llama(), get_peft_model(tiny_llama(), config)):
        model, _ = ds_train.prepare(copy.deepcopy(plain), stage)
        real = list(model.parameters())
        for beams in (1, 2):
            ask = {"input_ids": torch.tensor([[5, 6 + rank]]), "num_beams": beams}
            ask["max_new_tokens"] = 3 + 2 * rank  # so one rank ends first
            assert torch.equal(model.generate(**ask), plain.generate(**ask))
        assert all(a is b for a, b in zip(real, model.parameters(), strict=True))


class Buffered(nn.Linear):
    def __init__(self, order="ab"):
        super().__init__(3, 3)
        for name in order:
            self.register_buffer(name, torch.full((2,), float(ord(name) + dist.get_rank())))
        self.register_buffer("mask", torch.full((1,), dist.get_rank()), persistent=False)

    def forward(self, x):
        self.a += dist.get_rank() + 1
        self.mask = torch.cat([self.mask, torch.ones(dist.get_rank() + 1, dtype=torch.long)])
        return super().forward(x)


@scene(EVERY_STAGE)
def buffers_are_matched_by_name_and_caches_stay_own(rank, stage):
    net = Buffered("ba" if rank else "ab")
    model, optimizer = ds_train.prepare(net, stage)
    for _ in range(2):
        model(data(rank)).sum().backward()
        optimizer.step()
    assert (net.a.tolist(), net.b.tolist()) == ([ord("a") + 2 + rank] * 2, [ord("b")] * 2)
    assert net.mask.tolist() == [0] + [1] * (2 + 2 * rank)
    net.b = torch.ones(2 + rank)
    with pytest.raises(DsAccelError, match=r"rank 1 has buffer b of shape \(3,\)"):
        model(data(rank))
    with pytest.raises(ValueError, match="rank 1 has buffer c"):
        ds_train.prepare(Buffered("ac" if rank else "ab"), stage)


@scene(EVERY_STAGE)
def a_buffer_that_one_rank_adds_is_named(rank, stage):
    net = Net()
    model, optimizer = ds_train.prepare(net, stage)
    if rank:
        net.register_buffer("late", torch.ones(1))
    with pytest.raises(DsAccelError, match="buffer late"):
        for _ in range(2):
            model(data(rank)).sum().backward()
            optimizer.step()


@scene((0, 1))
def the_module_and_its_wrapper_pickle(rank, stage):
    model, _ = ds_train.prepare(nn.Linear(3, 3), stage, torch.bfloat16)
    model(data(rank)).sum().backward()
    for original in (model, model.module):
        torch.save(original, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert torch.equal(loaded(data(0)), model(data(0)))
    again, _ = ds_train.prepare(loaded, 3, torch.float32)
    assert again(data(0)).dtype == torch.float32


@scene((0,))
def a_second_model_keeps_the_first_ones_speed_up(rank, stage):
    ds_train.prepare(Net(), stage, torch.bfloat16)
    ds_train.prepare(Net(), stage, torch.bfloat16, fast_bf16=False)
    assert _fast_bf16.WRAPPERS in _overrides._active


@scene(EVERY_STAGE)
def a_dropped_model_is_freed(rank, stage):
    net = Net()
    model, optimizer = ds_train.prepare(net, stage)
    model(data(rank)).sum().backward()
    optimizer.step()
    references = [weakref.ref(net), weakref.ref(net.head.weight)]
    del net, model, optimizer
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@scene(SHARDED)
def whole_tensors_load(rank, stage):
    state = {name: tensor + 1 for name, tensor in Net().state_dict().items()}
    model, _ = ds_train.prepare(Net(), stage)
    model(data(0))
    model.load_state_dict(state)
    torch.testing.assert_close(gathered(model), state)
    assert whole(model.to("cpu")(data(0))).isfinite().all()


class Reaching(Net):
    def forward(self, x):
        return self.stem(x) @ self.blocks[0][0].weight


def _stale_backward(model, optimizer):
    first, second = model(data(0)), model(data(1))
    first.sum().backward()
    optimizer.step()
    second.sum().backward()


def _freeze_on_one_rank(model, _):
    model.head.requires_grad_(dist.get_rank() == 0)
    model(data(0)).sum().backward()


def _skip_backward_on_one_rank(model, _):
    loss = model.train(dist.get_rank() == 0)(data(0)).sum()
    loss.backward()


def _run_other_blocks(model, _):
    with torch.no_grad():
        model.blocks[dist.get_rank()](torch.ones(5))


@scene(SHARDED)
def what_fsdp_cannot_do_is_refused_with_the_way_out(rank, stage):
    def then_forward(change):
        return lambda model, _: (change(model), model(data(0)))

    for action, message in [
        (lambda model, _: copy.deepcopy(model), "copy it before prepare"),
        (lambda model, _: torch.save(model.head, io.BytesIO()), "ds_train.export"),
        (lambda m, _: m(data(0)).sum().backward(create_graph=True), "create_graph.*stage 1"),
        (then_forward(lambda m: setattr(m, "head", nn.Linear(5, 2))), "head.weight was added"),
        (then_forward(lambda m: setattr(m.head.bias, "data", m.head.bias * 2)), r"\.data\.copy_"),
        (then_forward(lambda model: model.bfloat16()), r"prepare\(dtype="),
        (_stale_backward, r"call backward\(\) first"),
        (_freeze_on_one_rank, "freeze the same"),
        (_skip_backward_on_one_rank, "must call backward"),
        (_run_other_blocks, "units="),
    ]:
        with pytest.raises(DsAccelError, match=message):
            action(*ds_train.prepare(Net(), stage))
    with pytest.raises(DsAccelError, match="outside that block"):
        ds_train.prepare(Reaching(), stage)[0](data(0))

    net = Net()
    net.head.bfloat16().requires_grad_(False)
    model, _ = ds_train.prepare(net, stage)
    model.requires_grad_(True)
    with pytest.raises(DsAccelError, match=r"head\.bias in torch\.bfloat16"):
        model(data(0))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Embedding(4, 4, sparse=True)), "0 with sparse=True"),
        (nn.Embedding(4, 4, max_norm=1), "max_norm"),
        (nn.ModuleDict({"a": nn.Linear(1, 1)}), "bare ModuleDict"),
        (nn.ParameterList([torch.ones(2), torch.ones(2).bfloat16()]), r"1 in torch\.bfloat16"),
    ],
)
def test_models_that_cannot_be_sharded_are_refused_up_front(model, message):
    with pytest.raises(ValueError, match=message):
        ds_train.prepare(model, 2)
    assert not dist.is_initialized()


def play_all(rank):
    outcomes = {}
    for (name, stage), function in SCENES.items():
        try:
            outcomes[name, stage] = function(rank, stage)
        except (Exception, pytest.fail.Exception):
            outcomes[name, stage] = traceback.format_exc()
    return outcomes


@functools.cache
def outcomes():
    return run_ranks(play_all, 2, timeout=20, DS_CPU_FAST_BF16="1")


@pytest.mark.parametrize(("name", "stage"), SCENES)
def test_scene(name, stage):
    for by_scene in outcomes():
        assert by_scene[name, stage] is None, by_scene[name, stage]
