"""`ds-accel quantize`, and the calibration under it."""

import json
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import ds_models
from ds_accel._cli import main
from ds_accel.contracts import op_named
from ds_infer import Engine
from ds_models.calibration import gptq, run, sensitivity
from ds_models.formats.matrices import Quantized
from ds_models.pretrained import Pretrained
from support.finetuning import CHATS, job, refusal, report, write
from support.language_models import FAMILIES, decoder, gpt2, with_a_tower, words
from support.pretrained import byte_tokenizer, save_tiny_model
from support.quantized import decoded


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data.jsonl", CHATS)


def divergence(exact, ours):
    exact, ours = exact.double().log_softmax(-1), ours.double().log_softmax(-1)
    return (exact.exp() * (exact - ours)).sum(-1).mean().item()


def calibrated(family, tokens=1024, format="int4", **options):
    floats = (gpt2() if family == "gpt2" else decoder(family, **options)).eval()
    floats.save_pretrained("base"), byte_tokenizer().save_pretrained("base")
    *seen, unseen = words(33, 32).tolist()
    return floats, run.quantize(Pretrained("base"), format, torch.float32, tokens, seen, [unseen])


@pytest.mark.parametrize(("inputs", "outlier"), [(70, 1), (600, 1), (96, 3e4)])
def test_compensating_lowers_the_error_on_new_inputs(inputs, outlier):
    torch.manual_seed(0)
    x = torch.randn(4000, 12) @ torch.randn(12, inputs) + torch.randn(4000, inputs)
    x[:, 5] *= outlier
    weight, moments = torch.randn(37, inputs), gptq.Moments(inputs)
    for rows in x[:3000].split(1000):
        moments.add(rows)
    codes, scales = op_named("quantize[int4]")(weight)

    def error():
        return (x[3000:].double() @ (decoded(codes, scales, 37, inputs) - weight).T).square().sum()

    plain = error()
    gptq.round_with(moments, weight, Quantized("int4", codes, scales, 37, inputs))
    assert error() < 0.4 * plain


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_each_family_reports_its_true_divergence_and_serves_mixed_formats(family, monkeypatch):
    monkeypatch.setattr(sensitivity, "_GROWTH", 1.4)
    floats, result = calibrated(family, tokens=256)
    unseen = words(33, 32)[-1:]
    with torch.no_grad():
        exact, ours = floats(unseen).logits, result.model(unseen).logits
    assert result.divergence == pytest.approx(divergence(exact, ours), rel=1e-3)
    assert result.agreement == (exact.argmax(-1) == ours.argmax(-1)).double().mean()
    assert result.in_int8 and {result.model.get_submodule(p).format for p in result.in_int8} == {
        "int8"
    }
    result.model.save_pretrained("saved")
    engine = Engine("saved", tokenizer=byte_tokenizer())
    (reply,) = engine.generate(unseen.tolist(), max_new_tokens=1, temperature=0, logprobs=0)
    assert not engine.notes
    assert reply.logprobs[0].logprob == pytest.approx(
        ours[0, -1].log_softmax(0).max().item(), abs=0.1
    )


def test_an_expert_that_saw_few_tokens_is_rounded_plainly():
    for tokens, is_plain in (100, True), (1024, False):
        models = calibrated("qwen3_moe", tokens)[1].model, ds_models.load("base", quantize="int4")
        ours, plain = (model.model.layers[-1].mlp.experts for model in models)
        assert all(
            torch.equal(getattr(ours, n), getattr(plain, n)) == is_plain for n in ours.stored()
        )


def test_the_matrix_that_matters_most_gets_int8(monkeypatch):
    monkeypatch.setattr(sensitivity, "_spare_bits", lambda model: 4 * 53 * 42)
    floats = decoder()
    for name, param in floats.named_parameters():
        if name.endswith(("o_proj.weight", "0.mlp.down_proj.weight")):
            param.data *= 1e-3
    floats.save_pretrained("base")
    (path,) = sensitivity.most_sensitive(ds_models.load("base", quantize="int4"), words(2, 30))
    assert path.startswith("model.layers.1.mlp")


def quantizing(model, *more, out="small"):
    return ["quantize", "--model", model, "--out", out, "--tokens", "1024", *map(str, more)]


def test_the_result_serves_every_command(capsys):
    save_tiny_model("base")
    first = report(capsys, quantizing("base", "--data", "data.jsonl", "--tokens", 8192))
    assert 0 < first["written_tokens"] < 8192 == first["tokens"] and 0 < first["kl"] < 0.1
    assert main(["generate", "--model", "small", "--chat", "--prompt", "Hi", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["quantize"] == "int4"
    scoring = ["evaluate", "--data", "data.jsonl", "--model"]
    before = report(capsys, [*scoring, "small"])["loss"]
    assert before == pytest.approx(report(capsys, [*scoring, "base"])["loss"], rel=0.02)

    tuned = report(capsys, job("small", "--lora", 4, "--lr", 0.01, "--steps", 4))
    assert tuned["weights"] == "int4" and report(capsys, [*scoring, "out"])["loss"] < before
    theirs = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("small"), "out")
    ids = words(1, 9) % 50
    torch.testing.assert_close(
        ds_models.load("out")(ids).logits, theirs(ids).logits, atol=0.01, rtol=0
    )
    assert not Engine("out").notes
    assert "as --base" in refusal(capsys, ["export", "--merge", "out", "merged"])
    assert "without --lora" in refusal(capsys, job("small", out="other"))
    assert "quantized again" in refusal(capsys, quantizing("small", out="other"))
    assert "--overwrite" in refusal(capsys, quantizing("base"))
    assert "would overwrite" in refusal(capsys, quantizing("base", out="base"))

    again = report(capsys, quantizing("out", "--base", "base", "--format", "int8", "--overwrite"))
    assert again["kl"] < 1e-3 and not again["tokens"]
    assert report(capsys, [*scoring, "small"])["loss"] < before


@pytest.mark.parametrize("kind", ["gemma4", "qwen3_5_moe"])
def test_a_vision_model_writes_its_own_text_and_keeps_its_dtype_and_its_tower(kind, capsys):
    original = with_a_tower(kind).half()
    original.save_pretrained("base"), byte_tokenizer().save_pretrained("base")
    found = report(capsys, quantizing("base", "--tokens", 300, "--save-text", "small/text.txt"))
    assert found["written_tokens"] == 300 and Path("small/text.txt").stat().st_size > 300
    ours = ds_models.load("small")
    tower = {k: v for k, v in original.state_dict().items() if ".vis" in k}
    torch.testing.assert_close({k: ours.state_dict()[k] for k in tower}, tower, rtol=0, atol=0)
    assert tower and ours.dtype == torch.float16
    ids = words(1, 9) % 100
    theirs = AutoModelForCausalLM.from_pretrained("small")
    torch.testing.assert_close(theirs(ids).logits, ours(ids).logits)
