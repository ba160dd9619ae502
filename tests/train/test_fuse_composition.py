"""A fused model among everything else that users do to models."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import ds_infer
import ds_train
from ds_accel import DsAccelError, FallbackWarning
from support.fusing import (
    FUSABLE,
    FUSED_STEPS,
    assert_matches,
    padded,
    plain,
    results,
    steps_of,
    twins,
)
from support.language_models import check_stepwise, decoder, error, words
from support.models import gathered
from support.ranks import run_ranks

UNBIASED = {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": True}


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_lora(family, fuse_first):
    exact = with_lora(decoder(family)).train().double()
    ours = with_lora(ds_train.fuse(decoder(family))) if fuse_first else with_lora(decoder(family))
    ours = ours.train() if fuse_first else ds_train.fuse(ours).train()
    assert steps_of(ours(**padded()).loss) >= FUSED_STEPS
    assert_matches(results(ours, padded()), results(exact, padded()))


def test_frozen_weights_cost_no_gradient():
    model, work = twins(**UNBIASED)[0], []
    for is_frozen in (False, True):
        model.requires_grad_(not is_frozen)
        loss = model(
            inputs_embeds=torch.randn(1, 9, 42, requires_grad=True), labels=words(1, 9)
        ).loss
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        work.append(counter.get_total_flops())
    in_layers = sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    assert work[0] - work[1] == 2 * (9 * in_layers + 8 * model.lm_head.weight.numel())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    ours, exact = twins("qwen3")
    ours.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    batch = padded() | {"use_cache": False}
    assert_matches(results(ours, batch), results(exact, batch))


def test_backward_twice_and_accumulation():
    ours, exact = twins(**UNBIASED)
    for model in (ours, exact):
        loss = model(**plain()).loss * 3 + model(**padded()).loss
        loss.backward(retain_graph=True)
        loss.backward()
    assert_matches(*({n: p.grad for n, p in each.named_parameters()} for each in (ours, exact)))


def test_compiling_keeps_one_graph():
    ours, exact = twins("qwen3", **UNBIASED, num_hidden_layers=1, layer_types=["full_attention"])
    ours.compile(backend="aot_eager", fullgraph=True)
    batch = plain() | {"use_cache": False}
    assert_matches(results(ours, batch), results(exact, batch))
    assert error(ours(**batch).logits.detach(), exact(**batch).logits.detach()) < 1e-5


@pytest.mark.parametrize("family", FUSABLE)
def test_logits_and_generation(family):
    ours, exact = (model.eval() for model in twins(family))
    check_stepwise(ours, exact)
    for options in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
        texts = [m.generate(words(2, 7), max_new_tokens=5, **options) for m in (ours, exact)]
        assert torch.equal(*texts)


def test_logits_beside_labels_are_made_when_read():
    ours, exact = twins("gemma3_text")
    grads = []
    for model in (ours, exact):
        output = model(**plain())
        extra = torch.logsumexp(output.logits, -1).mean() + (2 * output["logits"][:, -1]).sum() / 99
        (output.loss + extra).backward()
        grads.append({name: param.grad for name, param in model.named_parameters()})
    assert_matches(*grads)
    logits = ours(**plain(), return_dict=False)[1]
    assert logits.shape == output.logits.shape and error(logits.detach(), output.logits.data) < 1e-5
    with torch.no_grad():
        assert type(ours(**plain()).logits) is torch.Tensor


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["torch", "ours"])
def test_logits_read_after_the_step_are_refused(kind, fused):
    model = twins()[0]
    if kind == "torch":
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    else:
        optimizer = (ds_train.LeanAdamW if fused else ds_train.CPUAdam)(model.parameters())
    output = model(**plain())
    output.loss.backward()
    optimizer.step()
    with pytest.raises(DsAccelError, match="read them before the step"):
        output.logits.argmax(-1)


def doubled(module, args, output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


@pytest.mark.filterwarnings("ignore::ds_accel.FallbackWarning")
@pytest.mark.parametrize("family", ["qwen3", "phi3", "gemma3_text"])
def test_a_hook_on_any_module_is_honoured(family):
    ours, exact = twins(family)
    for name, _ in ours.named_modules():
        if name.startswith(("model.layers.1", "model.norm", "lm_head")):
            hooks = [m.get_submodule(name).register_forward_hook(doubled) for m in (ours, exact)]
            assert_matches(results(ours, plain(1, 9)), results(exact, plain(1, 9)), 1e-4)
            for hook in hooks:
                hook.remove()


def test_replaced_code_is_honoured(monkeypatch):
    ours, exact = twins(**UNBIASED)
    for model in (ours, exact):
        first, second = model.model.layers
        first.mlp.act_fn = nn.Tanh()
        second.mlp.down_proj = nn.Sequential(second.mlp.down_proj, nn.Tanh())
        second.input_layernorm.forward = torch.sin
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    assert_matches(results(ours, plain()), results(exact, plain()), 1e-4)
    with pytest.warns(FallbackWarning, match="replaced: model.layers.0.self_attn and 6 more"):
        ds_train.fuse(exact)


def test_a_loss_of_the_users_own_gets_logits_and_a_warning():
    ours, exact = twins()
    ours.loss_function = exact.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.warns(FallbackWarning, match="its own loss_function"):
        assert_matches(results(ours, plain()), results(exact, plain()))


def test_copies_are_fused_and_independent_and_nothing_outlives_the_model():
    ours, exact = twins()
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    gc.disable()
    try:
        weight, ours = weakref.ref(ours.lm_head.weight), None
        assert weight() is None
    finally:
        gc.enable()
    for model in copies:
        assert steps_of(model(**plain()).loss) >= FUSED_STEPS
        assert_matches(results(model, plain()), results(exact, plain()))


def test_shallow_copies_never_compute_with_the_original():
    ours, served = twins()[0], ds_infer.accelerate(decoder())
    for module in (ours, served.model):
        with pytest.raises(DsAccelError, match=r"use copy\.deepcopy"):
            copy.copy(module)(words(1, 3))
    with pytest.raises(DsAccelError, match="DataParallel cannot run"):
        served.model._replicate_for_data_parallel()
    with pytest.warns(FallbackWarning, match="replicas are not fused"):
        replica = ours.model.norm._replicate_for_data_parallel()
    replica.weight = torch.zeros(42)
    assert not replica(torch.ones(42)).any()


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_the_logits_never_lose_a_gradient_silently():
    output = twins()[0](**plain())
    with pytest.raises(DsAccelError, match=r"pass it output\.logits\[\.\.\.\]"):
        checkpoint(torch.sum, output.logits, use_reentrant=True)
    with pytest.raises(DsAccelError, match="retain_grad would miss it"):
        output.logits.retain_grad()
    with torch.inference_mode():
        output.logits.argmax(-1)
    assert checkpoint(torch.sum, output.logits[...], use_reentrant=True).requires_grad


def test_a_fused_model_can_be_served():
    ours, exact = twins()
    check_stepwise(ds_infer.accelerate(ours.eval()), exact.eval())


def trained(rank, is_fused, stage=0, lora=False, **options):
    model = decoder(**UNBIASED).train()
    model = with_lora(model) if lora else model
    model = ds_train.fuse(model) if is_fused else model
    model, optimizer = ds_train.prepare(model, stage, lr=1e-3, eps=1e-3, **options)
    for step in range(2):
        ids = words(dist.get_world_size(), 9 + step)[rank : rank + 1]
        output = model(ids, labels=ids)
        assert (steps_of(output.loss) >= FUSED_STEPS) == is_fused
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def every_stage(rank, folder):
    lean = {"optimizer": ds_train.LeanAdamW, "dtype": torch.bfloat16}
    for options in ({"lora": True}, {"offload": True}, lean, {}):
        expected = gathered(trained(rank, False, **options))
        for stage in range(4):
            model = trained(rank, True, stage, **options)
            assert_matches(gathered(model), expected, 5e-3 if options is lean else 1e-5)
    ds_train.export(folder, model)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    ids = words(1, 6)
    assert torch.equal(*(m.eval().generate(ids, max_new_tokens=3) for m in (model, stock)))
    output = model(ids, labels=ids)
    with pytest.raises(DsAccelError, match="the head is sharded"):
        output.logits.argmax(-1)
    output.loss.backward()


def alone_with_a_hook(rank):
    model = ds_train.prepare(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)))[0]
    model(torch.ones(3)).sum().backward()
    plain_grads = [param.grad.clone() for param in model.parameters()]
    assert model.module[0].weight.grad.untyped_storage().nbytes() == 15 * 4  # so not in a bucket

    def doubling(state, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer() * 2)
        return future

    model.zero_grad()
    model.register_comm_hook(None, doubling)
    model(torch.ones(3)).sum().backward()
    torch.testing.assert_close([param.grad / 2 for param in model.parameters()], plain_grads)


def test_one_rank_has_no_buckets_until_a_hook_needs_them():
    run_ranks(alone_with_a_hook, 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_stage_then_export(ranks, tmp_path):
    run_ranks(every_stage, ranks, tmp_path / "out")


def test_only_the_loss_is_kept_out_of_captured_graphs():
    twins()
    for name in ("losses", "losses_backward", "norm"):
        tags = getattr(torch.ops.ds_train, name).default.tags
        assert (torch.Tag.cudagraph_unsafe in tags) == (name != "norm")
