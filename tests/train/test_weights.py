"""prepare(weights=...), against from_pretrained."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

import ds_train
from support.pretrained import tiny_llama
from support.ranks import run_ranks

TOKENS = torch.arange(3, 15).view(2, 6)
SMALL = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    llama = tiny_llama()
    llama.generation_config.eos_token_id = [2, 7]
    llama.save_pretrained(root / "llama")
    llama.bfloat16().save_pretrained(root / "in pieces", max_shard_size="5KB")
    # Its experts are stored one by one, and joined in memory.
    experts = transformers.MixtralConfig(**SMALL, **HEADS, num_local_experts=11)
    transformers.MixtralForCausalLM(experts).save_pretrained(root / "mixtral")
    gemma = transformers.Gemma3TextConfig(**SMALL, **HEADS, head_dim=8)
    transformers.Gemma3ForCausalLM(gemma).save_pretrained(root / "gemma")
    # Stored without its head, so its keys lack a prefix.
    gpt2 = transformers.GPT2Config(vocab_size=31, n_embd=16, n_layer=2, n_head=2, eos_token_id=1)
    transformers.GPT2Model(gpt2).save_pretrained(root / "gpt2")
    return root


def on_meta(folder, kind=transformers.AutoModelForCausalLM):
    with torch.device("meta"):
        return kind.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32
        )


def load_each(rank, root):
    for folder in sorted(root.iterdir()):
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for stage in (0, 3):
            model, optimizer = ds_train.prepare(on_meta(folder), stage, weights=folder)
            assert torch.equal(model.eval()(TOKENS).logits, plain(TOKENS).logits), folder.name
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()

    folder = root / "llama"
    plain = tiny_llama()
    model, _ = ds_train.prepare(tiny_llama(seed=1), 2, weights=folder / "model.safetensors")
    assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == [2, 7]

    adapted = get_peft_model(on_meta(folder), LoraConfig(r=2, modules_to_save=["norm", "lm_head"]))
    model, _ = ds_train.prepare(adapted, 3, weights=str(folder))
    assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.full_tensor().any() for n, p in model.named_parameters() if "lora_B" in n)

    classifier = on_meta(folder, transformers.AutoModelForSequenceClassification)
    with pytest.raises(ValueError, match=r"they lack score\.weight"):
        ds_train.prepare(classifier, 3, weights=folder)
    classifier.score = nn.Linear(24, 2, bias=False)
    nn.init.constant_(classifier.score.weight, 0.5)
    model, _ = ds_train.prepare(classifier, 3, weights=folder)
    expected = 0.5 * plain.model(TOKENS).last_hidden_state[:, -1].sum(-1)
    torch.testing.assert_close(model(TOKENS).logits[:, 0], expected)

    from_scratch, _ = ds_train.prepare(on_meta(folder), 3)
    return from_scratch(TOKENS).logits.isfinite().all()


def test_real_architectures_give_the_logits_of_from_pretrained(saved):
    assert run_ranks(load_each, 3, saved) == [True] * 3


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 1), nn.BatchNorm1d(1)
        self.tied = nn.Linear(3, 1, bias=False)
        self.tied.weight = self.layer.weight
        self.register_buffer("scale", torch.full((1,), 2.0), persistent=False)

    def forward(self, x):
        return self.norm(self.layer(x) + self.tied(x)) * self.scale


def load_plain_models(rank, folder):
    torch.manual_seed(0)
    plain, path = Masked(), folder / f"{rank}.safetensors"
    plain(torch.randn(4, 3))
    good = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
    with torch.device("meta"):
        model = Masked()

    def fill(module):
        if isinstance(module, Masked):
            module.scale.fill_(2)

    without_bias = {name: tensor for name, tensor in good.items() if name != "layer.bias"}
    for state, message in [
        (without_bias, r"they lack layer\.bias"),
        (good | {"more": torch.ones(1)}, "the model has no more"),
        (good | {"norm.bias": torch.ones(2)}, r"norm\.bias has shape \(2,\), not \(1,\)"),
        (good | {"norm.bias": torch.ones(1, dtype=torch.int8)}, r"norm\.bias is torch\.int8"),
        (good | {"tied.weight": torch.ones(1, 3)}, "differ, but the model ties them"),
        (good if rank == 0 else without_bias, r"1\.safetensors do not fit"),
    ]:
        save_file(state, path)
        with pytest.raises(ValueError, match=message):
            ds_train.prepare(model, 3, weights=path, init=fill)
    save_file(good, path)
    with pytest.raises(ValueError, match=r"scale is a non-persistent buffer.*init="):
        ds_train.prepare(model, 3, weights=path)
    (cut := folder / f"cut{rank}.safetensors").write_bytes(path.read_bytes()[:-1])
    for where, message in [(cut, "not a whole"), (folder, "has no model"), ("./no", "no file")]:
        with pytest.raises(ValueError, match=message):
            ds_train.prepare(model, 3, weights=where, init=fill)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))

    save_file({name: t for name, t in load_file(path).items() if name != "layer.weight"}, cut)
    model, _ = ds_train.prepare(model, 3, weights=cut, init=fill)
    return torch.equal(model.eval()(torch.ones(2, 3)), plain.eval()(torch.ones(2, 3)))


def test_what_does_not_fit_is_named_on_every_rank_and_changes_nothing(tmp_path):
    assert run_ranks(load_plain_models, 2, tmp_path) == [True] * 2


def load_from_the_hub(rank, name):
    model, _ = ds_train.prepare(on_meta(name), 3, weights=name)
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return torch.equal(model.eval()(TOKENS).logits, plain(TOKENS).logits)


@pytest.mark.soak
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_hub_name(name):
    assert run_ranks(load_from_the_hub, 2, name) == [True] * 2
