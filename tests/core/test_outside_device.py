"""The whole product on the example device: no float64, no AVG, and no host tensors in its ops."""

import copy
import os
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ds_accel
import ds_infer
import ds_train
from ds_accel import FallbackWarning, conformance, distributed
from ds_accel.optim import FusedAdam
from ds_train._zero.sharded import communication
from support import acme, fusing, manual
from support.language_models import check_stepwise, decoder, words
from support.models import gathered
from support.ranks import assert_passed, run_ranks


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(67, 67), nn.Tanh(), nn.Linear(67, 67), nn.Linear(67, 3))
    model[2].weight = model[0].weight
    return model


def inputs(step):
    return torch.randn(4, 67, generator=torch.Generator().manual_seed(step))


def exactly_trained(kind=torch.optim.AdamW):
    model = network().double()
    optimizer = kind(model.parameters(), lr=1e-2, eps=1e-3)
    for step in range(3):
        model(inputs(step).double()).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters())


def check_training(model, optimizer, expected, tolerance=1e-5, alone=False):
    for step in range(3):
        mine = inputs(step) if alone else inputs(step).chunk(dist.get_world_size())[dist.get_rank()]
        model(mine.to("acme")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    actual = dict(getattr(model, "module", model).named_parameters())
    assert {param.device.type for param in actual.values()} == {"acme"}
    fusing.assert_matches(
        {name: param.detach() for name, param in actual.items()}, expected, tolerance
    )


SETTINGS = {"lr": 1e-2, "eps": 1e-3, "max_grad_norm": 0.1}


def prepare():
    expected = {name: param.detach() for name, param in exactly_trained().items()}
    options = {**SETTINGS, "find_unused_parameters": False}  # that needs pinned memory
    for stage in (0, 1):
        for offload in (False, True):
            check_training(*ds_train.prepare(network(), stage, None, offload, **options), expected)
        lean = ds_train.prepare(network(), stage, optimizer=ds_train.LeanAdamW, **options)
        check_training(*lean, expected, 1e-2)


def checkpoints():
    options = {**SETTINGS, "find_unused_parameters": False, "optimizer": ds_train.LeanAdamW}
    saved, resumed = (ds_train.prepare(network(), 1, **options) for _ in range(2))

    def step(model, optimizer):
        model(inputs(dist.get_rank()).to("acme")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return [param.tolist() for param in model.parameters()]

    step(*saved)
    ds_train.save_checkpoint("checkpoint", *saved)
    ds_train.load_checkpoint("checkpoint", *resumed)
    assert step(*resumed) == step(*saved)


def fused_adam():
    model = nn.Sequential(*network().to("acme"))
    model[2].weight = model[0].weight
    expected = {name: p.detach() for name, p in exactly_trained(torch.optim.Adam).items()}
    check_training(model, FusedAdam(model.parameters(), **SETTINGS), expected, alone=True)


def averages():
    for dtype in (torch.float32, torch.float16):
        values = torch.tensor([60000, 2.0 * dist.get_rank()], dtype=dtype, device="acme")
        distributed.inference_all_reduce(values, distributed.ReduceOp.AVG)
        assert values.tolist() == [60000, 1]


def inference():
    plain = decoder(tie_word_embeddings=True)
    model = ds_infer.accelerate(copy.deepcopy(plain))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.device.type == "acme"
    check_stepwise(model, plain)
    ids = words(1, 5)
    texts = model.generate(ids.to("acme"), max_new_tokens=3), plain.generate(ids, max_new_tokens=3)
    assert texts[0].tolist() == texts[1].tolist()


def the_manuals_examples():
    with mock.patch.object(distributed, "init_process_group"):
        for page in ("docs/collectives.md", "docs/optimizers.md"):
            for block in manual.blocks(page, "python"):
                exec(block.text, {})


def one_bit_messages_are_whole_words():
    backend, values = ds_train.CompressedBackend(), torch.ones(21, device="acme")
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        backend.compressed_allreduce(values, *backend.error_buffers(values))
    sent = exchange.call_args.args[1]
    assert sent.dtype == torch.int32 and backend.bytes_sent == sent.nbytes
    assert values.tolist() == pytest.approx([1] * 21)


CHECKS = [prepare, checkpoints, fused_adam, averages, inference]
CHECKS += [the_manuals_examples, one_bit_messages_are_whole_words]


def on_acme(rank, path):
    acme.enter(path, rank)
    os.chdir(path)
    warnings.simplefilter("ignore", FallbackWarning)  # it has no kernels
    errors = {}
    for check in CHECKS:
        try:
            errors[check.__name__] = check()
        except Exception:
            errors[check.__name__] = traceback.format_exc()
    return errors


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_ranks(on_acme, 2, acme.install(tmp_path_factory.mktemp("acme")), backend=None)


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_on_two_ranks(outcomes, name):
    assert_passed(outcomes, name)


def sharded_without_avg(rank):
    """The Python backend cannot run FSDP, so the host stands in, with a backend that lacks AVG."""
    kind, ops = type(ds_accel.get_accelerator()), []
    record = communication._Recorded.__call__

    def noting(self, *args, **kwargs):
        ops.append(kwargs.get("op"))
        return record(self, *args, **kwargs)

    kind.supports_reduce_avg, communication._Recorded.__call__ = lambda self: False, noting
    model, optimizer = ds_train.prepare(network(), 3, **SETTINGS)
    for step in range(3):
        model(inputs(step).chunk(2)[rank]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert {str(op) for op in ops if op is not None} == {str(dist.ReduceOp.SUM)}
    expected = {name: param.detach() for name, param in exactly_trained().items()}
    fusing.assert_matches({name: gathered(model)[name] for name in expected}, expected, 1e-5)


def test_stage_3_adds_and_divides_where_there_is_no_avg():
    run_ranks(sharded_without_avg, 2)


def false_claims(rank, path):
    acme.enter(path)
    return conformance.check("acme").problems()


def test_check_finds_false_claims_of_float64_and_of_avg(tmp_path):
    claims = """
honest = load
def load():
    import torch
    claims = {"supports_reduce_avg": lambda self: True}
    claims["supported_dtypes"] = lambda self: [torch.float32, torch.float64]
    return type("Boastful", (honest(),), claims)
"""
    (problems,) = run_ranks(false_claims, 1, acme.install(tmp_path, claims), backend=None)
    failed = {problem.split(": ")[2] for problem in problems}
    assert (
        {"basics", "collectives", "adam"}
        <= failed
        <= {"basics", "collectives", "adam", "lean_adamw"}
    )
    assert any("adam: training steps" in problem for problem in problems)
