"""`finetune`, `evaluate` and `export --merge` on real architectures, beside transformers."""

import json
import os

import pytest
import torch
import transformers
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ds_accel._cli import main
from support.finetuning import CHATS, job, loss_by_transformers, refusal, report, write
from support.pretrained import WORDS, byte_tokenizer, save_tiny_model
from support.ranks import run_program

SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
HYBRID = {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA_4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 2.0,
    "sliding_window": 8,
}
GEMMA_4 |= {"vocab_size_per_layer_input": WORDS, "hidden_size_per_layer_input": 8}
GEMMA_4 |= {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
GEMMA_4 |= {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
FAMILIES = {  # settings, and whether the loss is fused and the examples are packed
    "gpt2": ({"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, True, True),
    "bloom": ({}, True, False),
    "granite": ({"logits_scaling": 3.0}, True, True),
    "cohere": ({"logit_scale": 0.5}, False, True),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, True, True),
    "gpt_oss": ({"num_local_experts": 4, "sliding_window": 8, **EXPERTS}, True, True),
    "qwen3_moe": ({"num_experts": 4, "moe_intermediate_size": 16, **EXPERTS}, True, True),
    "qwen3_5": (HYBRID, True, True),
    "gemma4": (GEMMA_4, True, True),
    "gemma3": ({"head_dim": 8, "sliding_window": 8}, True, True),
    "mistral3": ({"head_dim": 8, "model_type": "mistral"}, True, True),
}
TOWERS = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    "gemma3": TOWER | {"image_size": 32, "patch_size": 2},
    "gemma4": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    "mistral3": TOWER | {"image_size": 32, "patch_size": 2, "model_type": "pixtral"},
}
HELD_OUT = ["--eval-data", "data.jsonl", "--steps", 3, "--lr", 0.01]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data.jsonl", CHATS[:4])


def save(family):
    """Returns the class that opens it."""
    settings, kind = SIZES | FAMILIES[family][0], AutoModelForCausalLM
    if family in TOWERS:
        settings = {"text_config": settings, "vision_config": dict(TOWERS[family])}
        kind = AutoModelForImageTextToText
    kind.from_config(AutoConfig.for_model(family, **settings)).save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    if family in TOWERS:
        write("base/preprocessor_config.json", [{"do_resize": False}])
    return kind


def loss_of(model, tolerance=2e-4):
    return pytest.approx(loss_by_transformers(model, CHATS[:4])[0].item(), abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_has_the_losses_and_the_architecture_of_its_base(capsys, family):
    kind, (_, fuses, packs) = save(family), FAMILIES[family]
    result = report(capsys, job("base", *HELD_OUT))
    assert (result["fused"] != "no", result["batches"].startswith("packed")) == (fuses, packs)
    base, tuned = kind.from_pretrained("base"), kind.from_pretrained("out")
    first, *_, last = result["held_out_loss"].values()
    assert (first, last) == (loss_of(base), loss_of(tuned)) and last < first - 0.1
    assert tuned.config.architectures == base.config.architectures
    for name, value in base.state_dict().items():
        assert torch.equal(value, tuned.state_dict()[name]) or not (
            "vis" in name or "modal" in name
        )
    assert main(["export", "out", "again"]) == 0
    assert sorted(os.listdir("again")) == sorted(os.listdir("base"))


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "qwen3_moe", "qwen3_5", "gemma4", "lfm2"])
def test_an_adapter_reloads_merges_and_trains_further(capsys, family):
    kind = save(family)
    trained = report(capsys, job("base", *HELD_OUT, "--lora", 2))["held_out_loss"]
    tensors = load_file("out/adapter_model.safetensors")
    assert all(t.any() for t in tensors.values()) and not any("vis" in name for name in tensors)
    assert any("experts" in name for name in tensors) == (
        family in ("gpt_oss", "qwen3_moe", "gemma4")
    )
    assert trained["3"] == loss_of(PeftModel.from_pretrained(kind.from_pretrained("base"), "out"))
    auto = AutoPeftModel if family == "qwen3_5" else AutoPeftModelForCausalLM
    # It may add a random row to the embedding, for a token that the tokenizer's class brings.
    assert trained["3"] == loss_of(auto.from_pretrained("out"), tolerance=0.02)
    assert main(["export", "--merge", "out", "merged"]) == 0
    assert trained["3"] == loss_of(kind.from_pretrained("merged"))
    assert sorted(os.listdir("merged")) == sorted(os.listdir("base"))
    further = report(capsys, job("out", *HELD_OUT, out="further"))["held_out_loss"]
    assert further["0"] == pytest.approx(trained["3"], abs=1e-4) and further["3"] < further["0"]
    scored = report(capsys, ["evaluate", "--model", "further", "--data", "data.jsonl"])
    assert scored["loss"] == pytest.approx(further["3"], abs=1e-4) and scored["examples"] == 4


def test_experts_and_an_idle_rank_at_stage_3(capsys):
    save("gpt_oss")
    settings = [*HELD_OUT[2:], "--eval-data", write("one.jsonl", CHATS[:1]), "--eval-every", 1]
    alone = report(capsys, job("base", *settings, "--lora", 2, out="alone"))["held_out_loss"]
    sharded = run_program(
        2, "ds-accel", *job("base", *settings, "--lora", 2, "--stage", 3, "--json")
    )
    assert json.loads(sharded.stdout)["held_out_loss"] == pytest.approx(alone, abs=1e-3)


def test_lora_options_and_what_merging_refuses(capsys):
    save_tiny_model("base")
    lora = [
        "--lora",
        2,
        "--lora-alpha",
        3,
        "--lora-dropout",
        0.25,
        "--lora-targets",
        "q_proj,up_proj",
    ]
    last = report(capsys, job("base", *HELD_OUT, *lora))["held_out_loss"]["3"]
    config = LoraConfig.from_pretrained("out")
    assert (config.lora_alpha, config.lora_dropout) == (3, 0.25)
    assert config.target_modules == {"q_proj", "up_proj"}
    assert main(["export", "--merge", "out/checkpoint", "merged"]) == 0
    assert last == loss_of("merged")
    for arguments, message in [
        (["export", "--merge", "out", "merged"], "give --overwrite"),
        (["export", "--merge", "merged", "more"], "is not an adapter"),
        (["export", "--merge", "out", "base"], "not from an earlier export"),
        (job("out", "--lora", 2, out="more"), "leave out --lora"),
    ]:
        assert message in refusal(capsys, arguments)


def test_merging_into_bf16_keeps_updates_smaller_than_its_rounding():
    save_tiny_model("base", hidden_size=64, intermediate_size=256)
    base = AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16)
    base.save_pretrained("base")
    before = base.model.layers[0].mlp.up_proj.weight.detach().double()
    model = get_peft_model(base, LoraConfig(r=1, lora_alpha=1, target_modules=["up_proj"]))
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data.fill_(0.01)
    model.save_pretrained("adapter")
    assert main(["export", "--merge", "adapter", "merged"]) == 0
    after = load_file("merged/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert after.dtype == torch.bfloat16
    assert (after - before)[before.abs() > 0.07].mean() == pytest.approx(1e-4, rel=0.1)


@pytest.mark.parametrize("lora", [[], ["--lora", 8]])
def test_a_base_model_stops_at_the_token_that_ends_its_turns(capsys, lora):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(save_tiny_model("base", eos_token_id=0, initializer_range=0.3))
    turns = {"system": "Be brief", "user": "Who?", "assistant": "Me."}
    chat = [{"role": role, "content": text} for role, text in turns.items()]
    write("data.jsonl", [{"messages": chat}])
    report(capsys, job("base", "--steps", 40, "--lr", 0.01, "--batch-size", 1, *lora))
    said = report(
        capsys, ["generate", "--model", "out", "--chat", "--prompt", "Who?", "--system", "Be brief"]
    )
    assert said["new_tokens"] == tokenizer("Me.<end>").input_ids
    if lora:
        assert main(["export", "--merge", "out", "merged"]) == 0
    generate = transformers.pipeline("text-generation", "merged" if lora else "out")
    assert generate(chat[:2], do_sample=False)[0]["generated_text"] == chat


def test_an_adapter_on_a_tied_head_merges_into_an_untied_model():
    save_tiny_model("base")
    config = LoraConfig(r=2, init_lora_weights=False, target_modules=["lm_head", "q_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)
    model.save_pretrained("adapter", save_embedding_layers=False)
    assert main(["export", "--merge", "adapter", "merged"]) == 0
    assert loss_by_transformers(model, CHATS[:4])[0].item() == loss_of("merged")
