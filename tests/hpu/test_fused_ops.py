"""The kernels for models over a fake `habana_frameworks`. Nothing here has met a Gaudi."""

import contextlib
import io
import json
import math
import os
import random
import sys
import tempfile
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import ds_accel
from ds_accel import FallbackWarning, ops
from ds_accel._cli import main
from ds_accel.conformance._case import cases_of
from ds_accel.contracts import op_named
from ds_hpu import _plugin
from ds_infer import Engine
from ds_models._plugin import PLAIN_OPS
from support.finetuning import CHATS, job, write
from support.language_models import decoder, error
from support.pretrained import WORDS, byte_tokenizer
from support.processes import ROOT
from support.ranks import run_ranks

EXPERTS = "mixture_of_experts.fused_weights"
CALLED = {  # the bridge's ops that each of ours runs on
    "add_rms_norm": {"rms_norm"},
    "rms_norm_backward": {"rms_norm", "rms_norm_backward"},
    "rotate_heads": {"rotary_pos_embedding", "rotary_pos_embedding_backward"},
    "rotate_and_store": {"rms_norm", "rotary_pos_embedding"},
    "attention_forward": {"sdpa_recomp_fwd"},
    "attention_backward": {"sdpa_recomp_bwd"},
    "paged_attention": {"sdpa_recomp_fwd"},
    "gated_experts": {EXPERTS},
}


@contextlib.contextmanager
def as_on_gaudi(buckets=True):
    """Its kernels, no other plugin's for a model's ops, and its buckets. Gives the fake's calls."""
    from habana_frameworks.torch._model_ops import shapes

    with contextlib.ExitStack() as stack:
        for op in CALLED:
            stack.enter_context(ops.pin(op, "hpu-fused", simulate=True))
        for op in {*PLAIN_OPS} - {*CALLED}:
            selector = op_named(op).selector
            stack.callback(selector.forget)
            stack.enter_context(mock.patch.object(selector, "offers", list))
            selector.forget()
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FallbackWarning))
        host = type(ds_accel.get_accelerator())
        stack.enter_context(mock.patch.object(host, "compiles_each_shape", lambda _: buckets))
        shapes.clear()
        yield shapes


def distinct(shapes):
    return {op: len(set(calls)) for op, calls in shapes.items()}


def each_kernel_calls_its_fused_op():
    assert {offer.op for offer in _plugin.ds_ops()} == {"adam", *CALLED}
    for op, called in CALLED.items():
        with as_on_gaudi() as shapes:
            for case in cases_of(op_named(op)).values():
                case(torch.device("cpu"), torch.bfloat16)
        assert shapes.keys() == called


def the_fake_refuses():
    import habana_frameworks.torch  # noqa: F401

    hpu, x, routes = torch.ops.hpu, torch.ones(2, 4, 6, 8), torch.zeros(3, 1, dtype=torch.int64)
    half, mask, m = x.bfloat16(), torch.zeros(2, 1, 6, 6), torch.ones(2, 4, 6, 1)

    def attend(q=x, k=x, mask=None, causal=False, mode="none", lengths=None):
        return hpu.sdpa_recomp_fwd(q, k, k, mask, 0.0, 1.0, causal, True, mode, lengths, "left")

    def attend_backward(m, linv):
        return hpu.sdpa_recomp_bwd(*[half] * 4, None, m, linv, None, True, 0.0, 1.0, "none", half)

    def mix(routes=routes, dtype=torch.float32, activation="silu"):
        rows = torch.ones(3, 8), routes, torch.ones(3, 1, dtype=dtype)
        weights = [torch.ones(4, 8)], [torch.ones(8, 2)]
        return hpu.mixture_of_experts.fused_weights(*rows, *weights, True, activation, 0, 0)

    attend(mask=mask), attend_backward(m.bfloat16(), m), mix()
    for what, call in [
        ("these shapes", lambda: hpu.rms_norm(x, torch.ones(6), 0.1)),
        ("float64", lambda: hpu.rms_norm(x.double(), torch.ones(8), 0.1)),
        ("mixed dtypes", lambda: hpu.rotary_pos_embedding(half, x, x, None, 0, 0)),
        ("partial", lambda: hpu.rotary_pos_embedding(x, mask, mask, None, 0, 0)),
        ("do not broadcast", lambda: attend(k=torch.ones(2, 2, 6, 8))),
        ("strided", lambda: attend(k=x[:, :, :5])),
        ("these dtypes", lambda: attend(x.half(), x.half())),
        ("with is_causal", lambda: attend(mask=mask, causal=True)),
        ("another dtype", lambda: attend(half, half, mask)),
        ("fast softmax", lambda: attend(mode="fast")),
        ("valid_seq_len", lambda: attend(causal=True, lengths=torch.ones(2))),
        ("statistics of these dtypes", lambda: attend_backward(m, m)),
        ("statistics of this shape", lambda: attend_backward(half, x)),
        ("gelu_tanh", lambda: mix(activation="gelu_tanh")),
        ("routes", lambda: mix(routes.int())),
        ("mixed dtypes", lambda: mix(dtype=torch.bfloat16)),
        ("no expert", lambda: mix(routes + 1)),
    ]:
        with pytest.raises(RuntimeError, match=f"does not take.*{what}"):
            call()
    assert attend(mask=mask - math.inf)[0].isnan().all() and attend(causal=True)[1].isnan().all()


def attention_keeps_its_precision_between_the_passes():
    """Scores near 200 are whole numbers in bf16, so a rounded `m` alone would be far off."""
    query, key, value, grad = torch.randn(4, 1, 1024, 2, 4).bfloat16()
    query[..., 0], key[..., 0] = 200, 1
    leaves = [x.double().transpose(1, 2).requires_grad_() for x in (query, key, value)]
    exact = scaled_dot_product_attention(*leaves, is_causal=True, scale=1.0).transpose(1, 2)
    exact.backward(grad.double())
    with as_on_gaudi() as shapes:
        out, log_sums = op_named("attention_forward")(query, key, value, 1.0)
        found = op_named("attention_backward")(grad, query, key, value, out, log_sums, 1.0)
    assert len(shapes["sdpa_recomp_fwd"][0]) == 3  # no mask, since the causal mode serves
    assert error(out, exact) < 4e-3 and error(found[2], leaves[2].grad.transpose(1, 2)) < 4e-3


def an_expert_that_is_named_twice_counts_twice():
    x, gate_up, down = torch.randn(2, 8), torch.randn(3, 8, 8), torch.randn(3, 8, 4)
    operands = x, gate_up, down, torch.tensor([[1, 1], [0, 2]]).int(), torch.rand(2, 2)
    expected = op_named("gated_experts")(*operands)
    with as_on_gaudi():
        torch.testing.assert_close(op_named("gated_experts")(*operands), expected)


def replies(model, lengths, **options):
    prompts = [[6 + (n + at * at) % 200 for at in range(size)] for n, size in enumerate(lengths)]
    engine = Engine(model, step_tokens=64, cache_tokens=2048, **options)
    requests = [
        engine.request(prompt, max_new_tokens=2 + n % 9, ignore_eos=True)
        for n, prompt in enumerate(prompts)
    ]
    list(engine.run(requests))
    return [request.result().tokens for request in requests]


def the_engine_gives_the_same_tokens():
    lengths = random.Random(0).choices(range(1, 150), k=12)
    for family in ("qwen3_5_moe_text", "gemma4_text"):
        expected = replies(decoder(family), lengths)
        with as_on_gaudi() as shapes:
            assert replies(decoder(family), lengths) == expected
        assert shapes.keys() - {EXPERTS} == {"rms_norm", "rotary_pos_embedding", "sdpa_recomp_fwd"}
        assert (EXPERTS in shapes) == (family != "gemma4_text")
    # A tile at a time, as when the context is long
    with as_on_gaudi(), mock.patch("ds_hpu._paged_attention._MOST_ELEMENTS", 1):
        assert replies(decoder(family), lengths[:2]) == expected[:2]


class Trace(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        shapes = [x.shape for x in (*arguments, result) if isinstance(x, torch.Tensor)]
        self.calls.append((function.__name__, shapes))
        return result


def steps_in_one_bucket_do_the_same_work_and_read_nothing():
    with as_on_gaudi():
        engine, traces = Engine(decoder("qwen3_moe"), cache_tokens=512), []
        for first, lengths in enumerate([(44, 1, 1, 1, 1), (30, 2, 2, 1, 4), (7,) * 6]):
            for size in lengths:
                engine.submit(engine.request([first + 6] * size, max_new_tokens=3))
            with Trace() as trace:
                while not engine.is_idle:
                    engine.step()
            traces.append(trace.calls)  # the first binds the steps
    assert traces[1] == traces[2]
    names = {name for name, _ in traces[1]}
    assert "sdpa_recomp_fwd" in names
    assert not names & {"tolist", "item", "__bool__", "__int__", "__index__", "nonzero", "unique"}


def finetuned(out):
    flags = "--eval-data", "data.jsonl", "--steps", 8, "--batch-size", 3, "--lr", 0.003, "--json"
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main(job("base", *flags, out=out)) == 0
    weights = load_file(f"{out}/model.safetensors")
    return json.loads(said.getvalue()), torch.cat([weights[k].flatten() for k in sorted(weights)])


def finetune_learns_the_same_from_fewer_shapes():
    os.chdir(tempfile.mkdtemp(dir=os.environ["TEST_FOLDER"]))
    write("data.jsonl", CHATS)
    (model := decoder("qwen3", vocab_size=WORDS)).save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    start = torch.cat([value.flatten() for _, value in sorted(model.state_dict().items())])
    expected, exact = finetuned("unpinned")
    with as_on_gaudi(buckets=False) as shapes:
        finetuned("unbucketed")
        before = distinct(shapes)
    with as_on_gaudi() as shapes, ops.pin("adam", "hpu-adamw", simulate=True):
        result, ours = finetuned("out")
    assert result["fused"] == "with hpu-fused kernels"
    assert result["held_out_loss"] == pytest.approx(expected["held_out_loss"], abs=1e-4)
    assert error(ours - start, exact - start) < 0.01
    assert shapes.keys() == set().union(*CALLED.values()) - {EXPERTS}
    assert distinct(shapes)["sdpa_recomp_bwd"] <= 3 < 6 <= before["sdpa_recomp_bwd"]


CHECKS = [
    each_kernel_calls_its_fused_op,
    the_fake_refuses,
    attention_keeps_its_precision_between_the_passes,
    an_expert_that_is_named_twice_counts_twice,
    the_engine_gives_the_same_tokens,
    steps_in_one_bucket_do_the_same_work_and_read_nothing,
    finetune_learns_the_same_from_fewer_shapes,
]


def with_bridge(rank, name):
    sys.path.insert(0, str(ROOT / "tests/fixtures/fake_habana"))
    globals()[name]()
    return "held"


@pytest.mark.parametrize("lazy", ["0", "1"])
@pytest.mark.parametrize("check", CHECKS)
def test_in_both_modes(check, lazy):
    env = {"PT_HPU_LAZY_MODE": lazy, "PT_HPU_WEIGHT_SHARING": "0"}
    assert run_ranks(with_bridge, 1, check.__name__, backend=None, **env) == ["held"]
