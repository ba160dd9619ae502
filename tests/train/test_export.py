"""Exports, opened by transformers, peft and safetensors."""

import os
import resource
import signal

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_train
from ds_accel import DsAccelError
from ds_accel._cli import main
from ds_train._export.folder import Draft
from support.adam import assert_identical
from support.models import Awkward, gathered
from support.pretrained import byte_tokenizer, save_tiny_model, tiny_llama
from support.processes import ROOT
from support.ranks import run_ranks

TOKENS = torch.arange(3, 15).view(2, 6)


def trained(model, stage, dtype=None):
    model, optimizer = ds_train.prepare(model, stage, dtype, lr=0.05)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    return model.eval(), optimizer


def export_each_kind(rank, root):
    results = {}
    for stage in range(4):
        net = tiny_llama()
        net.model.layers[0] = torch.compile(net.model.layers[0], backend=lambda graph, _: graph)
        model, optimizer = trained(net if stage == 3 else tiny_llama(), stage, torch.bfloat16)
        results[stage] = {n.replace("._orig_mod", ""): w for n, w in gathered(model).items()}
        ds_train.export(root / f"stage {stage}", model, byte_tokenizer())
    ds_train.save_checkpoint(root / "whole run", model, optimizer)
    with pytest.raises(DsAccelError, match=r"ds_train\.export"):
        model.save_pretrained(root / "shards")

    config = LoraConfig(r=2, modules_to_save=["model.norm"], task_type="CAUSAL_LM")
    base = AutoModelForCausalLM.from_pretrained(root / "base")
    model, optimizer = trained(get_peft_model(base, config), 3)
    results["adapter"] = model(TOKENS).logits.detach()
    ds_train.export(root / "adapter", model)
    ds_train.save_checkpoint(root / "adapter run", model, optimizer, exclude_frozen=True)

    model, _ = ds_train.prepare(Awkward(), 3)
    ds_train.export(root / "plain", model)
    return results, gathered(model)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    save_tiny_model(root / "base")
    return root, *run_ranks(export_each_kind, 2, root)[0]


def opened(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    return model


@pytest.mark.parametrize("stage", range(4))
def test_transformers_opens_it(exported, stage):
    root, results, _ = exported
    model = opened(folder := root / f"stage {stage}")
    assert_identical(gathered(model), results[stage])
    assert model.config.architectures == ["LlamaForCausalLM"] and model.dtype == torch.bfloat16
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    assert AutoTokenizer.from_pretrained(folder).chat_template


def test_peft_opens_an_adapter_and_torch_any_other_model(exported):
    root, results, weights = exported
    adapted = PeftModel.from_pretrained(opened(root / "base"), root / "adapter")
    assert torch.equal(adapted(TOKENS).logits, results["adapter"])
    assert not torch.equal(opened(root / "base")(TOKENS).logits, results["adapter"])
    assert os.listdir(root / "plain") == ["model.safetensors"]
    (plain := Awkward()).load_state_dict(load_file(root / "plain/model.safetensors"))
    assert_identical(gathered(plain), weights)
    assert not (root / "shards").exists()


@pytest.mark.parametrize(("run", "same"), [("whole run", "stage 3"), ("adapter run", "adapter")])
def test_the_command_writes_the_same_files_from_a_checkpoint(exported, tmp_path, run, same):
    root = exported[0]
    assert main(["export", str(root / run), str(tmp_path / "out")]) == 0
    files = list((tmp_path / "out").iterdir())
    assert len(files) >= 2
    for file in files:
        if file.name != "adapter_config.json":  # it lists a set, in any order
            assert file.read_bytes() == (root / same / file.name).read_bytes()


def test_the_command_on_a_released_checkpoint_and_on_none(tmp_path, capsys):
    released = ROOT / "tests/fixtures/checkpoint-format-1-wrapped"
    assert main(["export", str(released), str(tmp_path / "out")]) == 0
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert sorted(tensors) == ["0.bias", "0.weight", "1.bias", "1.weight"]
    assert tensors["0.weight"].unique().tolist() == [pytest.approx(0.5)]
    assert main(["export", str(tmp_path), str(tmp_path / "other")]) == 1
    assert "there is no checkpoint" in capsys.readouterr().err
    base = save_tiny_model(tmp_path / "base")
    assert main(["export", str(released), str(tmp_path / "other"), "--model", str(base)]) == 1
    assert "the model has no 0.bias" in capsys.readouterr().err


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def fail_to_export(rank, root, how):
    model, _ = ds_train.prepare(Awkward(), 3)
    if how == "kill":
        Draft.commit = lambda *_: os.killpg(0, signal.SIGKILL)
    elif rank == 0:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    with pytest.raises(DsAccelError, match=r"nothing was exported.*too large"):
        ds_train.export(root / "out", model)
    return True


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("how", ["kill", "full disk"])
def test_a_failed_export_leaves_the_folder_as_it_was(tmp_path, how, exists):
    out = tmp_path / "out"
    if exists:
        ds_train.export(out, torch.nn.Linear(1, 1))
        (out / "notes.txt").write_text("mine")
    before = exists and contents(out)
    results = run_ranks(fail_to_export, 2, tmp_path, how, dying=[0, 1])
    assert results == [None if how == "kill" else True] * 2
    assert (out.exists() and contents(out)) == before
    ds_train.export(out, Awkward())
    assert os.listdir(tmp_path) == ["out"]
    assert sorted(os.listdir(out)) == ["model.safetensors", "notes.txt"][: 1 + exists]


def test_refusals(tmp_path):
    adapted = get_peft_model(tiny_llama(), LoraConfig(r=2))
    ds_train.export(tmp_path / "adapter", adapted)
    adapted.base_model.model.model.norm.requires_grad_(True)
    prompt = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    (tmp_path / "file").touch()
    for folder, model, message in [
        (save_tiny_model(tmp_path / "base"), tiny_llama(), "not from an earlier export"),
        (tmp_path / "adapter", tiny_llama(), "adapter_model.safetensors is not from"),
        (tmp_path / "file", tiny_llama(), "not a folder"),
        (tmp_path / "new", adapted, r"norm\.weight is trained"),
        (tmp_path / "new", get_peft_model(tiny_llama(), prompt), "not a prompt"),
        (tmp_path / "new", torch.nn.Linear(1, 1, device="meta"), "meta device"),
    ]:
        with pytest.raises(DsAccelError, match=message):
            ds_train.export(folder, model)
    assert sorted(os.listdir(tmp_path)) == ["adapter", "base", "file"]
