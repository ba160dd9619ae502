"""`ds-accel finetune` as a whole: its losses, its resuming, and who owns `--out`."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ds_accel._cli import main
from ds_cpu._accelerator import CpuAccelerator
from ds_cpu._library import best_variant
from ds_train import load_checkpoint, save_checkpoint
from ds_train._cli import footprint, loop
from ds_train._files import locked
from support.finetuning import CHATS, job, loss_by_transformers, refusal, report, write
from support.pretrained import TEMPLATE, byte_tokenizer, save_tiny_model, tiny_llama
from support.processes import ROOT, run_cli


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data.jsonl", CHATS)


def metrics(out="out"):
    with open(f"{out}/metrics.jsonl") as file:
        return list(map(json.loads, file))


def weights(out="out"):
    return load_file(f"{out}/model.safetensors")


@pytest.mark.parametrize("more", [[], ["--no-fuse", "--accumulate", 3, "--max-grad-norm", 0]])
def test_packed_steps_match_transformers_and_torchs_adamw(base, capsys, more):
    settings = ["--steps", 3, "--lr", 0.003, "--batch-size", len(CHATS), "--warmup", 2]
    result = report(capsys, job(base, *settings, "--eval-data", "data.jsonl", *more))
    assert result["fused"] == ("no" if more else f"with cpu-{best_variant()} kernels")
    assert result["batches"].startswith("packed") and result["kernel"] == f"cpu-{best_variant()}"
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters())
    for logged, rate in zip(metrics()[1:], [0.003 * 0.775 / 2, 0.003 * 0.325, 0.0003], strict=True):
        (loss := loss_by_transformers(model, CHATS)[0]).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9 if more else 1.0)
        found = [logged[key] for key in ("loss", "grad_norm", "lr")]
        assert found == pytest.approx([loss.item(), norm.item(), rate], rel=1e-4) and norm > 1
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    loss, accuracy = loss_by_transformers(model, CHATS)
    assert result["held_out_loss"]["3"] == pytest.approx(loss.item(), abs=1e-4)
    assert result["held_out_accuracy"] == pytest.approx(accuracy) and accuracy
    assert sorted(os.listdir("out")) == sorted([*os.listdir(base), "checkpoint", "metrics.jsonl"])


def test_the_best_weights_are_exported_after_a_resume_too(base, capsys, monkeypatch):
    write("held.jsonl", [{"text": "It is time that we said what it is."}])
    settings = ["--eval-data", "held.jsonl", "--steps", 40, "--lr", 0.02, "--eval-every", 4]
    last = report(capsys, job(base, *settings, "--keep", "last", out="last"))["held_out_loss"]
    best = min(last, key=last.get)
    assert 0 < int(best) <= 28 and last[best] < last["40"] - 0.1

    def interrupt(run, step, real=loop._Run._step):
        if step == 35:
            signal.raise_signal(signal.SIGINT)
        real(run, step)

    with monkeypatch.context() as patch:
        patch.setattr(loop._Run, "_step", interrupt)
        with pytest.raises(SystemExit, match="130"):
            main(job(base, *settings))
    assert "saved step 35" in capsys.readouterr().err
    assert main(job(base, *settings, "--resume", "out", out="moved")) == 0
    shutil.rmtree("moved/checkpoint")
    assert main(job(base, *settings)) == 0
    said = capsys.readouterr()
    assert f"{last['0']:.3f} before, {last[best]:.3f} after" in said.out and "\r" not in said.err
    assert [line["step"] for line in metrics()] == list(range(41))
    for out, step in [("out", best), ("moved", best), ("last", "40")]:
        scored = report(capsys, ["evaluate", "--model", out, "--data", "held.jsonl"])
        assert scored["loss"] == pytest.approx(last[step], abs=1e-4)


def test_a_killed_run_on_two_ranks_resumes_to_the_same_weights(base, capsys):
    settings = ["--steps", 16, "--lr", 0.003, "--save-every", 2, "--batch-size", 5]
    straight = report(capsys, job(base, *settings, out="straight"))
    sharded = job(base, *settings, "--ranks", 2, "--stage", 3, "--eval-every", 2)
    command = [sys.executable, "-m", "ds_accel", *sharded]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        next(line for line in launcher.stdout if line.startswith("step     4"))
        launcher.send_signal(signal.SIGKILL)
    assert not os.path.exists("out/model.safetensors")
    assert main([*job(base, *settings, "--accumulate", 2), "--json"]) == 0
    output = capsys.readouterr()
    assert "resuming from step" in output.err
    assert json.loads(output.out)["held_out_loss"]["16"] == pytest.approx(
        straight["held_out_loss"]["16"], abs=1e-4
    )
    torch.testing.assert_close(weights(), weights("straight"), atol=2e-4, rtol=0)


def test_bf16_weights_get_the_fast_defaults_and_small_updates_count(capsys):
    tiny_llama(hidden_size=64, intermediate_size=128).bfloat16().save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    moved = {}
    for flags, setup in [
        ("", "lean-adamw, bf16"),
        ("--optimizer adamw --stage 2 --offload", " adamw, bf16"),
        ("--dtype fp32", " adamw, fp32"),
    ]:
        result = report(
            capsys, job("base", "--steps", 4, "--overwrite", "--lr", 2e-5, *flags.split())
        )
        shutil.rmtree("out/checkpoint")
        before, after = (
            torch.cat([*map(torch.flatten, weights(f).values())]) for f in ("base", "out")
        )
        moved[flags] = (after.double() - before.double())[before.abs() > 0.05]
        assert setup in result["setup"]
    exact = moved.pop("--dtype fp32")
    for change in moved.values():  # rounding to nearest would move none of these weights
        assert change @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)


def test_a_finished_model_is_replaced_only_on_request(base, capsys):
    write("other.jsonl", CHATS[:5])
    tiny_llama(seed=1).save_pretrained(save_tiny_model("other"))
    report(capsys, job(base, "--steps", 2))
    first = weights()
    for arguments, message in [
        (job(base, "--steps", 2, data="other.jsonl"), "other --data"),
        (job(base, "--steps", 2, "--system", "Be kind"), "other --data"),
        (job(base, "--steps", 2, "--eval-data", "other.jsonl"), "other --data"),
        (job(base, "--steps", 2, "--seed", 1), "with --seed 0"),
        (job(base, "--steps", 2, "--lr", 1), "raise --steps"),
        (job("other", "--steps", 3), "made with --model"),
        (job(base, "--steps", 2, "--save", "elsewhere"), "holds a finished model"),
        (job(base, "--lora", 2), "holds a finished model"),
    ]:
        assert message in (said := refusal(capsys, arguments)) and "--overwrite" in said
    with locked("out", exclusive=True, patience=0):
        assert "another run is using" in refusal(capsys, job(base, "--steps", 3))
    torch.testing.assert_close(weights(), first, atol=0, rtol=0)
    assert report(capsys, job(base, "--steps", 1, "--lora", 2, "--overwrite"))["exported_step"] == 1
    assert not {"model.safetensors", "config.json"} & {*os.listdir("out")} and len(metrics()) == 2


def test_resuming_survives_a_new_day_and_a_move_but_not_other_weights(capsys, monkeypatch):
    clock = "{{ strftime_now('%d %H:%M:%S') }}"
    byte_tokenizer(clock + TEMPLATE).save_pretrained(save_tiny_model("base"))
    report(capsys, job("base", "--steps", 1))
    time.sleep(1)
    os.rename("base", "moved")
    assert list(report(capsys, job("moved", "--steps", 2))["held_out_loss"]) == ["0", "1", "2"]
    tiny_llama(seed=1).save_pretrained("moved")
    assert "the weights of --model have changed" in refusal(capsys, job("moved", "--steps", 3))


@pytest.mark.parametrize(("run", "more"), [("whole", []), ("lora", ["--lora", 2])])
def test_a_released_checkpoint_exports_and_resumes(capsys, run, more):
    shutil.copytree(ROOT / "tests/fixtures/finetune-0.2.0", ".", dirs_exist_ok=True)
    assert main(["export", run, "again"]) == 0
    (name,) = (file for file in os.listdir(run) if file.endswith(".safetensors"))
    torch.testing.assert_close(load_file(f"again/{name}"), load_file(f"{run}/{name}"))
    before = loss_by_transformers("again", CHATS)[0]
    settings = ["--lr", 0.01, *more]
    other = job("base", "--steps", 4, *settings, data=write("other.jsonl", CHATS), out=run)
    assert "other --data" in refusal(capsys, other)
    for steps in (4, 6):
        result = report(capsys, job("base", "--steps", steps, *settings, out=run))
        assert {"0", "1", "2", str(steps)} <= result["held_out_loss"].keys()
    assert loss_by_transformers(run, CHATS)[0] < before and metrics(run)[0]["step"] == 3


def test_a_checkpoint_without_training_blocks_nothing(base, capsys):
    extra = {"step": 0, "run": {"max_length": 9, "seed": 5}}
    save_checkpoint("out/checkpoint", torch.nn.Linear(2, 2), None, extra)
    report(capsys, job(base, "--steps", 1))
    assert load_checkpoint("out/checkpoint", tiny_llama())["step"] == 1


def test_skipped_steps_are_counted_and_a_run_of_them_fails(capsys):
    model = tiny_llama(tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[byte_tokenizer().convert_tokens_to_ids("~")] = (
        torch.inf
    )
    model.save_pretrained(save_tiny_model("base"))
    write("data.jsonl", [{"text": "a~b"}, {"text": "cd"}])
    settings = ["--eval-data", write("held.jsonl", CHATS), "--steps", 4, "--max-grad-norm", 0]
    assert "all 4 steps were skipped" in refusal(capsys, job("base", *settings, "--batch-size", 2))
    assert os.listdir("out") == ["metrics.jsonl"] and metrics()[1]["loss"] is None
    assert report(capsys, job("base", *settings, "--batch-size", 1))["skipped_steps"] == 2


def test_plain_text_long_examples_and_nothing_to_hold_out(base, capsys):
    with open("book.txt", "w") as file:
        file.write("abcdefg\n" * 50)
    result = report(capsys, job(base, "--max-length", 33, "--epochs", 1, data="book.txt", out="a"))
    assert "12 examples with 359 tokens to learn, and 2 held out" in result["data"]
    assert list(result["held_out_loss"])[-1] == "2"
    write("data.jsonl", [{"text": "ab"}, {"text": "cd"}, {"text": "long" * 9}, CHATS[0]])
    assert main(job(base, "--max-length", 9, "--steps", 1, out="b")) == 0
    assert "2 of 4 examples were cut to --max-length 9; 1 of them had" in capsys.readouterr().err
    result = report(capsys, job(base, "--steps", 2, data=write("same.jsonl", CHATS[:1] * 9)))
    assert result["held_out_loss"] == {} and result["data"].endswith("and 0 held out")
    assert "9 examples" in result["data"] and list(result["training_loss"]) == ["2"]


def test_memory_decides_the_micro_batches_and_checkpointing(base, capsys, monkeypatch):
    monkeypatch.setattr(footprint, "_RESERVE", 0)
    monkeypatch.setattr(CpuAccelerator, "memory_allocated", lambda _: 0)
    write("data.jsonl", [{"text": f"{n}" * 200} for n in range(9)])
    found = {}
    for kibibytes in (10**6, 2500, 1050):
        monkeypatch.setattr(CpuAccelerator, "available_memory", lambda _, n=kibibytes: n * 1024)
        result = report(capsys, job(base, "--steps", 2, "--lr", 0.01, out=f"out{kibibytes}"))
        found[result["batches"]] = result["held_out_loss"]["2"]
    roomy, tight, tightest = found
    assert "1,024 tokens" in roomy and "checkpointing" not in roomy + tight
    assert tightest.endswith("200 tokens, with activation checkpointing")
    assert [found[tight], found[tightest]] == pytest.approx([found[roomy]] * 2, abs=1e-4)
    monkeypatch.setattr(CpuAccelerator, "available_memory", lambda _: 950 * 1024)
    advice = refusal(capsys, job(base)).split("it would fit with ")[1].split(", or ")
    assert not os.path.exists("out") and len(advice) > 1
    for number, flags in enumerate(advice):
        report(capsys, job(base, "--steps", 1, *flags.split(), out=f"advised{number}"))


def test_a_disk_that_is_too_small_is_named_before_step_1(base, capsys):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = os.path.getsize(base / "model.safetensors")
    layer = torch.nn.Linear(300, 300)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * size, before[1]))
        assert main(job(base)) == 1
        with pytest.raises(Exception, match="File too large"):
            save_checkpoint("saved", layer, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    said = capsys.readouterr()
    assert said.err.endswith("File too large\n") and "step" not in said.out


def test_what_cannot_be_fine_tuned_gets_one_sentence(base, tmp_path, capsys):
    transformers.BertConfig().save_pretrained("bert")
    byte_tokenizer(None).save_pretrained(save_tiny_model(bare := tmp_path / "bare"))
    (bare / "chat_template.jinja").unlink()
    (save_tiny_model(empty := tmp_path / "empty") / "model.safetensors").unlink()
    for arguments, message in [
        (job("./nowhere"), "no such folder"),
        (job("bert"), "not a causal language model"),
        (job(bare), "line 1: the model has no chat template"),
        (job(empty), "has no model.safetensors"),
        (job(base, out=base), "the folder of --model"),
        (job(base, out=bare), "not from an earlier export of a whole model"),
        (job(base, out="data.jsonl"), "is not a folder"),
        (job(base, out="data.jsonl/out"), "cannot write to --out data.jsonl/out: Not a directory"),
        (job(base, "--max-length", 513), "limit of 512"),
        (job(base, data="missing.csv"), "cannot read missing.csv: No such file"),
        (job(base, "--lora", 2, "--lora-targets", "qproj"), "this model has down_proj, gate_proj"),
    ]:
        assert message in refusal(capsys, arguments)
    assert not os.path.exists("out")


@pytest.mark.soak
def test_the_readmes_job_with_a_kill():
    name, data = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "examples/tickets.csv"
    command = [sys.executable, "-m", "ds_accel", *job(name, "--save-every", 5, data=data)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "training loss" in line)
        process.send_signal(signal.SIGKILL)
    done = run_cli(*job(name, data=data), "--json")
    losses = json.loads(done.stdout)["held_out_loss"]
    assert "resuming from step" in done.stderr and min(losses.values()) < losses["0"] / 3
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16
    prompt = ["--chat", "--prompt", "I was charged twice for my order."]
    assert run_cli("generate", "--model", "out", *prompt).stdout.startswith("team: billing")
