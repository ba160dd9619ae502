"""Which models count as a family's: the comparison with their own code, and outside families."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import ds_infer
import ds_train
from ds_accel import PluginWarning
from ds_accel._cli import main
from support.fusing import FUSED_STEPS, assert_matches, plain, results, steps_of, twins
from support.language_models import FAMILIES, bloom, check_stepwise, decoder, error, words
from support.processes import ROOT

GROUP = "ds_models.families"


def add_family(site, name, source):
    site.install(name, f"from ds_models import Family\nFAMILY = {source}", entry=(GROUP, ":FAMILY"))


def test_the_example_family_trains_and_serves_and_is_listed(site, capsys):
    site.install(
        "gemma",
        Path(ROOT, "examples/new_family/gemma_family.py").read_text(),
        entry=(GROUP, ":GEMMA"),
    )
    ours, exact = twins("gemma")
    assert steps_of(ours(**plain()).loss) >= FUSED_STEPS
    assert_matches(results(ours, plain()), results(exact, plain()))
    check_stepwise(ds_infer.accelerate(decoder("gemma")), decoder("gemma"))
    check_stepwise(ds_infer.accelerate(decoder("gemma"), quantize="int8"), decoder("gemma"), 0.05)
    assert main(["models", "--json"]) == 0
    listed = {row["family"]: row for row in json.loads(capsys.readouterr().out)["families"]}
    assert listed.keys() > {"gemma", *FAMILIES} and listed["gemma"]["package"] == "test-gemma"
    assert "experts" in listed["mixtral"]["training"] and "int4" in listed["olmo3"]["serving"]


@pytest.mark.parametrize(
    ("name", "base", "uses"),
    [
        ("gemma", "GemmaModel", [ds_infer.accelerate, ds_train.fuse]),  # an offset in the norms
        ("ernie4_5", "Ernie4_5Model", [ds_infer.accelerate, ds_train.fuse]),  # another rotation
        ("ministral", "MinistralModel", [ds_infer.accelerate]),  # a window that few tokens miss
    ],
)
def test_a_look_alike_is_refused_and_left_as_it_was(site, name, base, uses):
    add_family(site, name, f"Family({name!r}, {base!r})")
    model, state = decoder(name), torch.get_rng_state()
    for use in uses:
        with pytest.raises(ValueError, match=f"is not what the family {name} describes"):
            use(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_faulty_family_harms_no_other(site):
    add_family(site, "broken", "1 / 0")
    add_family(site, "again", "Family('llama', 'LlamaModel', norm_offset=1.0)")
    with pytest.warns(PluginWarning, match="is left out") as said:
        check_stepwise(ds_infer.accelerate(decoder()), decoder())
    assert len(said) == 2


def unrotated(query, key, *_):
    return query, key


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("apply_rotary_pos_emb", unrotated),
        ("apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
        ("rotate_half", modeling_cohere.rotate_half),
    ],
)
def test_patched_code_is_never_ignored(monkeypatch, name, patch):
    served, (fused, exact), ids = ds_infer.accelerate(decoder()), twins(), words(1, 5)
    before = served(ids).logits
    with monkeypatch.context() as patches:
        patches.setattr(modeling_llama, name, patch)
        for use in (lambda: served(ids), lambda: ds_infer.accelerate(decoder().bfloat16())):
            with pytest.raises(ValueError, match="has been patched"):
                use()
        assert error(fused(ids).logits, exact(ids).logits) < 1e-5 < error(before, exact(ids).logits)
        copied = copy.deepcopy(fused)
    assert torch.equal(served(ids).logits, before) and error(copied(ids).logits, before) < 1e-5


def test_patches_that_a_short_pass_would_not_show(monkeypatch):
    own, attend = modeling_llama.apply_rotary_pos_emb, functional.scaled_dot_product_attention
    served, (fused, exact), ids = ds_infer.accelerate(decoder()), twins(), words(1, 5)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="has been patched"):
        patch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *given: own(*given))
        served(ids)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="has been patched"):
        patch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: -attend(*a, **k))
        assert error(fused(ids).logits.detach(), exact(ids).logits.detach()) < 1e-5
        served(ids)
    check_stepwise(ds_infer.accelerate(decoder()), decoder())


@pytest.mark.parametrize("more", [{}, {"attention_mask": torch.ones(1, 4)}])
def test_a_family_without_positions_refuses_packed_sequences(more):
    with pytest.raises(ValueError, match="cannot keep packed sequences apart"):
        ds_train.fuse(bloom())(words(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]), **more)
