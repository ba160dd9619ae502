"""A quantized model as a folder: saving it, opening it, and refusing one that is damaged."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ds_infer
import ds_models
import ds_train
from ds_accel import DsAccelError
from support.language_models import FAMILIES, decoder, error, gpt2, words
from support.processes import run_python
from support.quantized import decoded, pinned

FROZEN = Path(__file__).parents[1] / "fixtures/quantized-format-1"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(family="llama", format="int4", **options):
    (gpt2() if family == "gpt2" else decoder(family, **options)).save_pretrained("base")
    ds_models.load("base", quantize=format).save_pretrained("saved")
    return ds_models.load("base", quantize=format)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_each_family_opens_as_it_was_saved(family):
    options = {"tie_word_embeddings": len(family) % 2 == 1}
    model = saved(family, "int8" if family == "phi3" else "int4", **options)
    for opened in (ds_models.load("saved"), AutoModelForCausalLM.from_pretrained("saved")):
        torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(opened(words(2, 9)).logits, model(words(2, 9)).logits)
        assert opened.get_memory_footprint() == model.get_memory_footprint()


def test_codes_are_mapped_and_aligned_and_can_be_saved_over_their_own_file():
    expected = ds_infer.accelerate(saved(), dtype=torch.bfloat16)(words(1, 9)).logits
    model = ds_infer.accelerate(ds_models.load("saved", torch.bfloat16))
    address = model.model.layers[0].mlp.up_proj.weight_codes.data_ptr()
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if "saved/" in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
    assert address % 64 == 0 and any(start <= address < end for start, end in spans)
    model.save_pretrained("saved")
    ds_train.export("exported", model)
    for each in (model, *(ds_infer.accelerate(ds_models.load(f)) for f in ("saved", "exported"))):
        assert torch.equal(each(words(1, 9)).logits, expected)


def test_format_1_opens_as_the_manual_describes_it():
    """The oracle is a float model with the weights that the manual's formulas give."""
    tensors, model = load_file(FROZEN / "model.safetensors"), ds_models.load(FROZEN)
    floats = {
        name: decoded(tensors[f"{name}_codes"], tensors[f"{name}_scales"], *value.tolist())
        if f"{name}_codes" in tensors
        else value
        for name, value in tensors.items()
        if not name.endswith(("_codes", "_scales"))
    }
    exact = AutoModelForCausalLM.from_config(model.config)
    assert exact.load_state_dict(floats, strict=False).missing_keys == ["lm_head.weight"]
    assert {m.format for m in model.model.layers.modules() if hasattr(m, "format")} == {
        "int4",
        "int8",
    }
    with pinned("reference"):
        assert error(model(words(2, 9)).logits, exact(words(2, 9)).logits) < 1e-5


def test_transformers_opens_it_only_once_ds_models_is_imported():
    done = run_python(f"""
        import pytest
        from transformers import AutoModelForCausalLM
        with pytest.raises(RuntimeError):
            AutoModelForCausalLM.from_pretrained({str(FROZEN)!r})
        import ds_models
        print(type(AutoModelForCausalLM.from_pretrained({str(FROZEN)!r}).lm_head).__name__)
    """)
    assert done.stdout.split()[-1] == "QuantizedLinear", done.stderr


def _edit(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        for name, value in changes.items():
            (config if name in config else config["quantization_config"])[name] = value
        (folder / "config.json").write_text(json.dumps(config))

    return edit


def _rewrite(change):
    return lambda folder: (f := folder / "model.safetensors").write_bytes(change(f.read_bytes()))


@pytest.mark.parametrize("load", [ds_models.load, AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_edit(version=2), "version 2.*upgrade ds-accel"),
        (_edit(format="int3"), "config.json is damaged"),
        (_edit(num_hidden_layers=1), "(the model has no|15 quantized matrices)"),
        (_edit(tie_word_embeddings=False), "(they lack lm_head|15 quantized matrices)"),
        (_edit(modules=None), "config.json is damaged"),
        (_edit(vocab_size=212), r"has shape \(211, 42\), not \(212, 42\)"),
        (_rewrite(lambda data: data[:-9]), "model.safetensors is not a whole"),
        (_rewrite(lambda b: b[:9000] + bytes([b[9000] ^ 4]) + b[9001:]), "safetensors is damaged"),
    ],
)
def test_damage_is_refused_by_name(load, damage, message):
    damage(shutil.copytree(FROZEN, Path("copy")))
    with pytest.raises(DsAccelError, match=f"copy.*{message}"):
        load("copy")


def test_what_cannot_be_done_with_it_is_refused():
    model = saved()
    with pytest.raises(DsAccelError, match="cannot be loaded as int8"):
        ds_models.load("saved", quantize="int8")
    with pytest.raises(DsAccelError, match="only whole"):
        model.model.save_pretrained("other")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(DsAccelError, match="is an adapter's"):
        model.save_pretrained("other")
    assert not Path("other").exists()
