"""`fuse(model, matmul="int8")`, beside transformers in float64."""

import copy
import pickle

import peft
import pytest
import torch
import torch.distributed as dist

import ds_infer
import ds_train
from ds_accel import DsAccelError, ops
from ds_accel._cli import main
from ds_models.ops import int8_matmul
from ds_train._fuse import functions
from support.finetuning import CHATS, job, report, write
from support.fusing import assert_matches, packed, plain, results, steps_of, together, unpacked
from support.language_models import decoder, error, gpt2, words
from support.pretrained import save_tiny_model
from support.ranks import run_ranks

KERNEL = ops.selected_kernel("int8_matmul", "cpu", torch.float32)


def twins(family="llama", **options):
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    model = (gpt2(**dropouts) if family == "gpt2" else decoder(family, **options)).train()
    exact = copy.deepcopy(model).double()
    return ds_train.fuse(model, matmul="int8"), exact


@pytest.fixture
def products(monkeypatch):
    """The shape of each result."""
    shapes = []

    def watched(a, b):
        shapes.append((len(a), b.shape[1]))
        return int8_matmul.int8_matmul(a, b)

    monkeypatch.setattr(functions, "int8_matmul", watched)
    return shapes


@pytest.mark.parametrize("family", ["qwen2", "phi3", "qwen3_5_moe_text", "gemma4_text", "gpt2"])
def test_the_gradients_are_exact_where_nothing_is_rounded(family, products):
    ours, exact = twins(family)
    with ops.pin("int8_matmul", "reference"):
        assert_matches(results(ours, packed()), results(exact, unpacked()), 1e-3)
    assert products


@pytest.mark.parametrize("mode", ["fp32", "bf16", "autocast"])
def test_every_product_of_a_layer_is_in_integers_and_the_gradients_are_close(mode, products):
    ours, exact = twins()
    ours.to(torch.bfloat16 if mode == "bf16" else torch.float32)
    assert KERNEL.startswith("cpu-")
    with ops.pin("int8_matmul", KERNEL), torch.autocast("cpu", enabled=mode == "autocast"):
        found = results(ours, plain())
    assert len(products) == 3 * 7 * ours.config.num_hidden_layers
    assert 1e-3 < error(together(found), together(results(exact, plain()))) < 0.15


def test_evaluating_and_serving_use_the_float_weights(products):
    ours, exact = twins()
    with torch.no_grad():
        assert error(ours(words(2, 9)).logits, exact(words(2, 9)).logits) < 1e-5
    assert error(ds_infer.accelerate(ours)(words(2, 9)).logits, exact(words(2, 9)).logits) < 1e-5
    assert not products


def test_copies_and_checkpointing_give_the_same_gradients():
    ours, _ = twins("qwen3_moe")
    expected = results(ours, plain())
    for model, is_reentrant in (
        (copy.deepcopy(ours), True),
        (pickle.loads(pickle.dumps(ours)), False),
    ):
        model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
        assert_matches(results(model, plain()), expected)


@pytest.mark.parametrize("fuses_first", [True, False])
def test_an_adapters_own_products_stay_floats(fuses_first, products):
    model = twins()[0] if fuses_first else decoder()
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear"))
    model = model if fuses_first else ds_train.fuse(model, matmul="int8")
    model(**plain()).loss.backward()
    assert {rows for rows, _ in products} == {3 * 71} and 3 not in {n for _, n in products}


def test_compiling_gives_the_same_gradients():
    ours, _ = twins(num_hidden_layers=1)
    expected = results(ours, plain())
    ours.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    assert_matches(results(ours, plain()), expected)


def _train_at_each_stage(rank):
    losses = []
    for stage in range(4):
        model, optimizer = ds_train.prepare(twins()[0], stage, optimizer=torch.optim.SGD, lr=0.01)
        batch = {name: rows[rank : rank + 1] for name, rows in plain(2, 9).items()}
        for _ in range(2):
            loss = model(**batch).loss
            assert "Int8Linear" in steps_of(loss)
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item())
    return losses


def test_every_stage_trains_alike():
    for losses in run_ranks(_train_at_each_stage, 2):
        assert losses == pytest.approx([losses[0]] * 4, rel=1e-3)


def test_refusals_change_nothing():
    model = decoder()
    with pytest.raises(ValueError, match="not 'int4'"):
        ds_train.fuse(model, matmul="int4")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DsAccelError, match="no kernel"):
        patch.setattr(type(int8_matmul.INT8_MATMUL), "has_kernel", lambda *_: False)
        ds_train.fuse(model, matmul="int8")
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_command(tmp_path, monkeypatch, capsys, products):
    monkeypatch.chdir(tmp_path)
    write("data.jsonl", CHATS[:4]), save_tiny_model("base")
    arguments = job("base", "--eval-data", "data.jsonl", "--lr", 0.003, "--steps", 3)
    plainly = report(capsys, arguments)
    assert not products
    rounded = report(capsys, [*arguments, "--matmul", "int8", "--out", "rounded"])
    assert products and rounded["matmul"] == "int8"
    assert rounded["held_out_loss"] == pytest.approx(plainly["held_out_loss"], rel=0.01)
    with pytest.raises(SystemExit):
        main([*arguments, "--matmul", "int8", "--no-fuse"])
    assert "not both" in capsys.readouterr().err


def test_fusing_again_without_it_turns_it_off(products):
    ours, exact = twins("qwen3_moe")
    assert_matches(results(ds_train.fuse(ours), plain()), results(exact, plain()))
    assert not products
