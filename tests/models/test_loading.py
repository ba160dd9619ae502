"""`ds_models.load`, against `from_pretrained` and peft."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPTJConfig, GPTJForCausalLM

import ds_infer
import ds_models
import ds_train
from ds_accel import DsAccelError
from support.language_models import decoder, error, gpt2, with_a_tower, words
from support.pretrained import byte_tokenizer, save_tiny_model

IDS = words(2, 7)
UP = "model.layers.1.mlp.up_proj"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def rewrite(path, edit):
    tensors = {name: t.clone() for name, t in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@torch.no_grad()
@pytest.mark.parametrize(
    "build",
    [
        gpt2,
        lambda: decoder("qwen3_moe"),
        lambda: decoder("stablelm", head_dim=7, partial_rotary_factor=0.6),
        lambda: with_a_tower("mistral3"),
    ],
)
def test_it_gives_the_model_that_was_saved(tmp_path, build):
    (saved := build().bfloat16()).save_pretrained(tmp_path, max_shard_size="30KB")
    state = torch.get_rng_state()
    model = ds_models.load(tmp_path)
    assert type(model) is type(saved) and not model.training and torch.get_rng_state().equal(state)
    assert model.name_or_path == str(tmp_path) and all(p.requires_grad for p in model.parameters())
    model.post_init()  # as a model that is built around it would
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(saved.parameters()))
    assert ds_models.load(tmp_path, torch.float32).dtype == torch.float32


@torch.no_grad()
def test_pickled_weights_and_buffers_that_are_now_computed(tmp_path):
    (model := gpt2()).config.save_pretrained(tmp_path)
    old = {f"transformer.h.0.attn.{name}": torch.ones(1) for name in ("bias", "masked_bias")}
    torch.save(model.state_dict() | old, tmp_path / "pytorch_model.bin")
    assert torch.equal(ds_models.load(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{UP}.bias": torch.ones(37)}, f"the model has no {UP}.bias"),
        ({"v_head.weight": torch.ones(1, 24)}, "the model has no v_head.weight"),
        ({f"{UP}.weight": torch.ones(3, 24)}, rf"{UP}.weight has shape \(3, 24\)"),
        ({f"{UP}.weight": torch.ones(37, 24).to(torch.float8_e4m3fn)}, "is torch.float8"),
        ({f"{UP}.weight_scale": torch.ones(())}, f"the model has no {UP}.weight_scale"),
    ],
)
def test_every_stored_tensor_is_accounted_for(tmp_path, change, message, quantize):
    rewrite(save_tiny_model(tmp_path) / "model.safetensors", lambda tensors: tensors.update(change))
    with pytest.raises(DsAccelError, match=message):
        ds_models.load(tmp_path, quantize=quantize)


@pytest.mark.parametrize("scales", [(), (150, 1), (2, 1)], ids=["one", "by row", "by block"])
def test_fp8_weights_are_scaled_for_serving_and_for_training(tmp_path, scales):
    codes, scale = torch.randn(150, 24).to(torch.float8_e4m3fn), torch.rand(scales)
    stored = {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.ones(())}
    path = save_tiny_model(tmp_path, intermediate_size=150) / "model.safetensors"
    rewrite(path, lambda tensors: tensors.update({f"{UP}.{k}": v for k, v in stored.items()}))
    configure(tmp_path, quantization_config={"quant_method": "fp8"})
    by_row = scale.repeat_interleave(128, 0)[:150] if scales == (2, 1) else scale
    model = ds_models.load(tmp_path)
    assert torch.equal(model.get_submodule(UP).weight, codes.float() * by_row)
    ds_train.export(tmp_path / "out", model)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "biases": {"bias": "all"},
    "a tied head": {"target_modules": ["q_proj", "lm_head"]},
    "the embedding": {"target_modules": ["embed_tokens"]},
    "saved parts": {"modules_to_save": ["o_proj", "input_layernorm", "lm_head"]},
    "an added token": {"trainable_token_indices": [259]},
}


@torch.no_grad()
def trained(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))
    for param in model.parameters():
        param += 0.05 * torch.randn_like(param) * param.requires_grad
    return model.eval()


@torch.no_grad()
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged_a_layer_at_a_time(tmp_path, name):
    base = AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path / "base", attention_bias=True)
    )
    tokenizer, ids = byte_tokenizer(), IDS.clone()
    if name == "an added token":
        tokenizer.add_tokens(["<new>"])
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        ids[:, 2] = 259
    for part in (model := trained(base, **ADAPTERS[name]), tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    merged = ds_models.load(tmp_path / "adapter")
    assert type(merged) is type(base) and error(merged(ids).logits, model(ids).logits) < 1e-5
    found = ds_models.load(tmp_path / "adapter", quantize="int4").state_dict()
    expected = ds_infer.accelerate(merged, quantize="int4").state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@torch.no_grad()
def test_an_adapter_on_experts_whose_base_has_moved(tmp_path):
    decoder("mixtral").save_pretrained(tmp_path / "old")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "old", experts_implementation="eager")
    model = trained(
        base, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"]
    )
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "old").rename(new := tmp_path / "new")
    with pytest.raises(DsAccelError, match="no such folder; give --base"):
        ds_models.load(tmp_path / "adapter")
    small = ds_models.load(tmp_path / "adapter", quantize="int8", base=str(new))
    merged = ds_infer.accelerate(ds_models.load(tmp_path / "adapter", base=str(new)))
    assert error(merged(IDS).logits, model(IDS).logits) < 1e-5
    own = small(IDS).logits  # on transformers' code
    assert (
        error(own, model(IDS).logits) < 0.1
        and error(ds_infer.accelerate(small)(IDS).logits, own) < 0.1
    )
    with pytest.raises(DsAccelError, match="takes no base"):
        ds_models.load(new, base=str(new))


def test_an_adapters_tensors_are_accounted_for(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base"))
    trained(base).save_pretrained(tmp_path / "adapter")
    key = "base_model.model.model.layers.0.self_attn.{}_proj.lora_A.weight"
    for message, edit in {
        "k_proj.lora_A": lambda tensors: tensors.update({key.format("k"): torch.ones(2, 24)}),
        "missing adapter keys": lambda tensors: tensors.pop(key.format("q")),
    }.items():
        rewrite(tmp_path / "adapter/adapter_model.safetensors", edit)
        with pytest.raises(DsAccelError, match=message):
            ds_models.load(tmp_path / "adapter")


@torch.no_grad()
def test_an_adapter_gets_the_revision_that_it_names_from_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--local--tiny/refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "v1")):
        (refs / revision).write_text(commit := str(seed) * 40)
        base = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base", seed=seed))
        base.save_pretrained(refs.parent / "snapshots" / commit, max_shard_size="20KB")
        shutil.rmtree(tmp_path / "base")
    model = trained(base, revision="v1")
    model.peft_config["default"].base_model_name_or_path = "local/tiny"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert error(ds_models.load(tmp_path / "adapter")(IDS).logits, model(IDS).logits) < 1e-5


def test_bad_arguments(tmp_path):
    decoder("stablelm").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dtype must be"):
        ds_models.load(tmp_path, "bf16")
    with pytest.raises(ValueError, match="quantize must be"):
        ds_models.load(tmp_path, quantize="int2")
    with pytest.raises(DsAccelError, match=r"stablelm, and only .* can be quantized"):
        ds_models.load(tmp_path, quantize="int8")


@torch.no_grad()
@pytest.mark.parametrize(
    ("config", "words"),
    [
        (peft.LNTuningConfig(target_modules=["input_layernorm"]), None),
        (peft.IA3Config(target_modules=["v_proj", "lm_head"], feedforward_modules=[]), None),
        (peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"]), 272),
        (peft.LoraConfig(layer_replication=[(0, 2), (0, 2)]), None),
    ],
)
def test_less_usual_adapters_merge_exactly_or_are_refused(tmp_path, config, words):
    base = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base"))
    base.resize_token_embeddings(words, mean_resizing=False)
    adapted = peft.get_peft_model(base, config)
    for param in filter(lambda param: param.requires_grad, adapted.parameters()):
        param.add_(torch.randn_like(param) / 10)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=bool(words))
    if getattr(config, "layer_replication", None):
        with pytest.raises(DsAccelError, match="repeats layers"):
            ds_models.load(tmp_path / "adapter")
    else:
        assert error(ds_models.load(tmp_path / "adapter")(IDS).logits, adapted(IDS).logits) < 1e-5


@pytest.mark.parametrize("is_renamed", [False, True])
def test_an_expert_that_is_missing_is_named(tmp_path, is_renamed):
    def edit(tensors):
        for name in [name for name in tensors if ".1.block_sparse_moe.experts.0." in name]:
            if not is_renamed:
                tensors[name] = tensors[name][1:]
            else:
                tensors[name.replace("experts.0", "experts.9")] = tensors.pop(name)

    decoder("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", edit)
    with pytest.raises(DsAccelError, match=r"layers\.1\.block_sparse_moe\.experts\.0\.w"):
        ds_models.load(tmp_path)


def test_computed_tables_are_as_exact_as_in_from_pretrained(tmp_path):
    settings = {"n_embd": 32, "n_head": 2, "n_layer": 1, "rotary_dim": 8, "vocab_size": 8}
    GPTJForCausalLM(GPTJConfig(**settings, bos_token_id=0, eos_token_id=0)).save_pretrained(
        tmp_path
    )
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    ours = ds_models.load(tmp_path, torch.bfloat16)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
