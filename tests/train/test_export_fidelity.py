"""An export opens as the model that was trained: each peft variant at each stage, and experts."""

import json
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ds_train
from ds_accel import DsAccelError
from ds_accel._cli import main
from support.pretrained import TEMPLATE, WORDS, byte_tokenizer, save_tiny_model, tiny_llama
from support.ranks import run_ranks

TOKENS = torch.arange(3, 15).view(2, 6)
VARIANTS = {
    "lora": {},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "fast pissa": {"init_lora_weights": "pissa_niter_4"},
    "olora": {"init_lora_weights": "olora"},
    "tokens": {"trainable_token_indices": [4, 5]},
    "saved ends": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "tied head": {"target_modules": ["q_proj", "lm_head"]},
}
GRID = [(variant, stage) for variant in VARIANTS for stage in range(4)]
EXPERTS = ("mixtral", "qwen3_moe")


def trained(model, stage):
    model, optimizer = ds_train.prepare(model, stage, lr=0.02)
    for _ in range(2):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model, optimizer, model.eval()(input_ids=TOKENS).logits


def export_all(rank, root):
    warnings.simplefilter("ignore")
    results = {}
    for variant, stage in GRID:
        settings = {"r": 2, "task_type": "CAUSAL_LM", **VARIANTS[variant]}
        base = AutoModelForCausalLM.from_pretrained(root / "base")
        adapted = get_peft_model(base, LoraConfig(**settings))
        _, _, logits = trained(adapted, stage)
        results[variant, stage] = found = {"logits": logits}
        for kind, model in {
            "adapter": lambda m: m,
            "merged": lambda m: m.merge_and_unload(),
        }.items():
            try:
                ds_train.export(root / f"{kind} {variant} {stage}", model(adapted))
            except DsAccelError as error:
                found[kind] = str(error)
    for family in EXPERTS:
        base = AutoModelForCausalLM.from_pretrained(root / family)
        model, optimizer, results[family] = trained(base, 3)
        ds_train.export(root / f"tuned {family}", model)
        ds_train.save_checkpoint(root / f"run {family}", model, optimizer)
    return results


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    save_tiny_model(root / "base")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "head_dim": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    for family in EXPERTS:
        experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "vocab_size": WORDS}
        config = AutoConfig.for_model(family, **sizes, **experts)
        AutoModelForCausalLM.from_config(config).save_pretrained(root / family)
    return root, run_ranks(export_all, 2, root)[0]


def assert_computes(model, logits):
    torch.testing.assert_close(model(input_ids=TOKENS).logits, logits, atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("variant", "stage"), GRID)
def test_an_adapter_reloads_and_merges_exactly_or_is_refused(exported, tmp_path, variant, stage):
    root, found = exported[0], exported[1][variant, stage]
    adapter, merged = (root / f"{kind} {variant} {stage}" for kind in ("adapter", "merged"))
    if variant == "fast pissa":
        assert "pissa_niter_4" in found["adapter"] and not adapter.exists()
    else:
        base = AutoModelForCausalLM.from_pretrained(root / "base")
        assert_computes(PeftModel.from_pretrained(base, adapter), found["logits"])
        assert main(["export", "--merge", str(adapter), str(tmp_path / "out")]) == 0
        assert_computes(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), found["logits"])
    if "merged" in found:
        assert "ds-accel export --merge" in found["merged"] and not merged.exists()
        assert variant != "fast pissa" and variant != "lora"
        return
    assert_computes(AutoModelForCausalLM.from_pretrained(merged), found["logits"])
    is_tied = json.loads((merged / "config.json").read_text())["tie_word_embeddings"]
    assert is_tied == ("lm_head.weight" not in load_file(merged / "model.safetensors"))


@pytest.mark.parametrize("family", EXPERTS)
def test_experts_have_the_names_of_their_base(exported, tmp_path, family):
    root, results = exported
    assert main(["export", str(root / f"run {family}"), str(tmp_path / "out")]) == 0
    names = load_file(root / family / "model.safetensors").keys()
    assert any("experts.2." in name for name in names)
    for folder in (root / f"tuned {family}", tmp_path / "out"):
        assert load_file(folder / "model.safetensors").keys() == names
        assert_computes(AutoModelForCausalLM.from_pretrained(folder), results[family])


def test_no_stale_template_is_left_and_the_users_files_are(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text("{}")
    for template in ({"default": TEMPLATE, "tool_use": "old"}, TEMPLATE, None):
        ds_train.export(tmp_path, tiny_llama(), byte_tokenizer(template))
        assert AutoTokenizer.from_pretrained(tmp_path).chat_template == template
    assert (tmp_path / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda model: model.model.layers.pop(1), "layers.1.input_layernorm.weight is absent"),
        (lambda model: setattr(model, "lm_head", torch.nn.Linear(24, WORDS)), "lm_head.bias is"),
    ],
)
def test_a_model_that_its_config_does_not_describe_is_refused(tmp_path, edit, said):
    (model := tiny_llama()).value_head = torch.nn.Linear(24, 1)
    ds_train.export(tmp_path, model)
    edit(model)
    with pytest.raises(DsAccelError, match=said):
        ds_train.export(tmp_path, model)


def test_a_weight_that_was_trained_and_then_frozen_is_not_lost(tmp_path):
    adapted = get_peft_model(tiny_llama(), LoraConfig())
    adapted.base_model.model.model.norm.requires_grad_()
    try:
        model, optimizer = ds_train.prepare(adapted)
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        with pytest.raises(DsAccelError, match=r"norm\.weight is trained"):
            ds_train.export(tmp_path, model.requires_grad_(False))
        ds_train.export(tmp_path, model.merge_and_unload())
    finally:
        torch.distributed.destroy_process_group()
