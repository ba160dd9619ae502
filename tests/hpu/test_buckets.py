"""Padding to buckets, on the host's own kernels: the same results, from fewer shapes."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import ds_accel
from ds_accel import conformance
from ds_infer import Engine
from ds_infer._engine.scheduler import MAX_RUNNING
from ds_train._data.packing import IGNORED, micro_batches, sequence_of
from ds_train._fuse.linear_cross_entropy import LinearCrossEntropy, losses_and_hits
from support.finetuning import CHATS, job, report, write
from support.language_models import bloom, decoder, gpt2
from support.pretrained import WORDS, byte_tokenizer

BUCKETS = {0, *(first << power for first in (1, 3) for power in range(14))}


@pytest.fixture
def compiling(monkeypatch, threads):
    """Says whether the host compiles each shape, and returns its accelerator."""
    threads(1)
    host = ds_accel.get_accelerator()

    def declare(compiles=True):
        monkeypatch.setattr(type(host), "compiles_each_shape", lambda _: compiles)
        return host

    return declare


def test_a_size_goes_to_the_next_bucket(compiling):
    bucket = compiling().bucket
    for size in range(5000):
        assert bucket(size) == bucket(size, 7) == min(each for each in BUCKETS if each >= size)
        assert bucket(size) <= 1.5 * size


@pytest.mark.parametrize(
    ("compiles", "bucket", "finding"),
    [
        (False, lambda size: size + size % 2, "cost nothing"),
        (True, lambda size: size, "4097 buckets"),
        (True, lambda size: size // 64 * 64, "a size of 1 has a bucket of 0"),
        (True, lambda size: 2 * size, "padded again"),
    ],
)
def test_wrong_buckets_do_not_conform(compiling, monkeypatch, compiles, bucket, finding):
    host, check = compiling(compiles), conformance._accelerator.CASES["buckets"]
    check(host, host.device())
    monkeypatch.setattr(type(host), "bucket", staticmethod(bucket))
    with pytest.raises(conformance._results.ContractError, match=finding):
        check(host, host.device())


def served(model, prompts):
    """The replies, all that the cache and the states hold in the end, and the steps' shapes."""
    engine = Engine(model, step_tokens=200, cache_tokens=2400)
    runner, shapes = engine._runner, set()
    stores = [*runner._pages.values(), *(p for pools in runner._states.values() for p in pools)]
    for store in stores:
        store.fill_(0.5)
    body = runner._body
    runner._body = lambda *shape: shapes.add(shape) or body(*shape)
    requests = [
        engine.request(prompt, max_new_tokens=2 + n % 23, logprobs=1, ignore_eos=True)
        for n, prompt in enumerate(prompts)
    ]
    list(engine.run(requests))
    return [(r.result().tokens, r.result().logprobs) for r in requests], stores, shapes


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text", "lfm2", "gemma4_text", "gpt2"])
def test_the_engine_gives_and_stores_the_same_bits(compiling, name):
    """Enough prompts to fill a step with sequences. Some are split, and share blocks."""
    draw, build = random.Random(0), gpt2 if name == "gpt2" else lambda: decoder(name)
    prompts = [[draw.randrange(6, 99) for _ in range(draw.randint(1, 4))] for _ in range(70)]
    prompts += [[7, 8, 9] * count for count in (70, 45, 11, 23)]
    expected, expected_stores, before = served(build(), prompts)
    compiling()
    replies, stores, after = served(build(), prompts)
    assert replies == expected
    assert all(map(torch.equal, stores, expected_stores))
    assert {size for shape in after for size in shape} <= BUCKETS and len(after) < len(before)
    if name == "llama":  # the padding comes on top of as many sequences as may run
        assert max(sequences for _, _, sequences, _ in after) > MAX_RUNNING


def test_rotations_that_change_with_the_length(compiling):
    def replies():
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}
        model = decoder(max_position_embeddings=20, rope_parameters=rope)
        return served(model, [list(range(6, end)) for end in (9, 25, 41, 59, 30)])[0]

    expected = replies()
    compiling()
    assert replies() == expected


@pytest.mark.parametrize("packs", [True, False])
def test_micro_batches_keep_their_tokens_their_budget_and_the_context(compiling, packs):
    draw, bucket = random.Random(0), compiling().bucket
    for _ in range(30):
        lengths = [draw.randint(1, draw.choice([9, 70])) for _ in range(draw.randint(1, 20))]
        sequences = [sequence_of([n] * size, range(size)) for n, size in enumerate(lengths)]
        seen = []
        for inputs, targets, positions in micro_batches(sequences, 0, 1, 200, 1, packs, bucket, 70):
            counts = targets != IGNORED
            seen += zip(inputs[counts].tolist(), targets[counts].tolist(), strict=True)
            assert {*inputs.shape} <= BUCKETS | {200 if packs else 70} and inputs.numel() <= 200
            if positions is None:
                assert inputs.shape[1] <= 70
            else:
                assert positions[counts].equal(targets[counts])
                assert positions.max() == targets.max()
        assert sorted(seen) == [(n, at) for n, size in enumerate(lengths) for at in range(size)]


@pytest.mark.parametrize("ignored", [-100, 0])
@pytest.mark.parametrize("count", [0, 1, 13, 19])
def test_rows_that_fill_the_bucket_of_the_loss_count_for_nothing(compiling, count, ignored):
    compiling()
    hidden, weight = torch.randn(20, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    counts, grads = torch.randperm(20) < count, torch.randn(20)
    labels, logits = torch.randint(1, 5, (20,)).where(counts, ignored), hidden @ weight.T
    expected = cross_entropy(logits, labels, ignore_index=ignored, reduction="none")
    operands = hidden.where(counts[:, None], torch.nan), weight, labels, ignored, 0.0
    losses = LinearCrossEntropy.apply(*operands)
    ours, theirs = (torch.autograd.grad(x, (hidden, weight), grads) for x in (losses, expected))
    torch.testing.assert_close((losses, ours), (expected, theirs))
    with torch.no_grad():
        assert losses_and_hits(*operands)[1].equal(((logits.argmax(1) == labels) & counts).float())


MODELS = {
    "recurrent experts": lambda: decoder("qwen3_5_moe_text", vocab_size=WORDS),
    "learned positions": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            **{"vocab_size": WORDS, "n_positions": 100, "n_embd": 16, "n_head": 2, "n_layer": 1},
            **{"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
        )
    ),
    "padded": lambda: (model := bloom(), model.resize_token_embeddings(WORDS, None, False))[0],
}


@pytest.mark.parametrize(
    ("name", "flags"), [*((name, []) for name in MODELS), ("padded", ["--no-fuse"])]
)
def test_finetune_learns_the_same(compiling, capsys, tmp_path, monkeypatch, name, flags):
    monkeypatch.chdir(tmp_path)
    write("data.jsonl", CHATS)
    MODELS[name]().save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    flags = [*flags, "--eval-data", "data.jsonl", "--steps", 3, "--batch-size", 5, "--lr", 0.01]
    expected = report(capsys, job("base", *flags, out="exact"))
    compiling()
    result = report(capsys, job("base", *flags))
    assert result["batches"].startswith("padded" if name == "padded" else "packed")
    assert result["held_out_loss"] == pytest.approx(expected["held_out_loss"], rel=5e-4)
    # Before Adam has blown up the rounding errors of gradients that are all but zero
    first, exact_first = (
        json.loads((tmp_path / at / "metrics.jsonl").read_text().splitlines()[1])
        for at in ("out", "exact")
    )
    assert "grad_norm" in first and first == pytest.approx(exact_first, rel=1e-5)
    start, exact, ours = (
        torch.cat([t.flatten() for _, t in sorted(load_file(f"{at}/model.safetensors").items())])
        for at in ("base", "exact", "out")
    )
    assert (ours - exact).norm() < 5e-3 * (exact - start).norm()
