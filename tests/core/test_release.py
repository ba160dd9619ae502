"""Programs, plugins and pickles from release 0.1.0 keep working, and give the same bits."""

import json
import pickle
import pkgutil
import platform

import pytest
import torch
from transformers import DynamicCache

from ds_accel import DsAccelError, ops
from support import release, release_inference
from support.language_models import gpt2
from support.processes import ROOT

FOLDER = ROOT / "tests/fixtures/release-0.1.0"


def recorded(name):
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()]


def test_every_name_still_takes_the_calls_that_it_took():
    for path, before in recorded("names"):
        now = release.parameters(pkgutil.resolve_name(path))
        if before is None:
            continue
        positional = [entry for entry in before if entry[1] != "KEYWORD_ONLY"]
        kept = [entry for entry in now if entry[0] in {name for name, *_ in before}]
        assert sorted(kept) == sorted(before), path
        fixed = [entry for entry in positional if entry[1] != "VAR_KEYWORD"]
        assert now[: len(fixed)] == fixed, path
        assert all(entry[2] or "VAR" in entry[1] for entry in now if entry not in kept), path


def test_the_json_listing_keeps_its_rows_and_their_order():
    before = recorded("listing")
    assert [row for row in release.listing() if row in before] == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="recorded on x86")
def test_the_ops_give_the_same_bits():
    with release.on_baseline_kernels():
        assert release.op_checksums() == dict(recorded("ops"))


def test_the_optimizers_give_the_same_bits(native_kernel):
    found = {name: release.advance(each, range(9)) for name, each in release.optimizers().items()}
    assert found == dict(recorded("optimizers"))


def test_pickled_optimizers_go_on_exactly(native_kernel):
    optimizers, (config, scalars, planned) = pickle.loads(
        (FOLDER / "optimizers.pickle").read_bytes()
    )
    found = {name: release.advance(each, range(4, 9)) for name, each in optimizers.items()}
    assert found == dict(recorded("optimizers"))
    assert (config, scalars) == (ops.AdamConfig(lr=0.5), ops.AdamScalars(*range(10)))
    tensors = ops.AdamTensors(*([release.values(3, seed=1).abs()] for _ in range(4)), [])
    planned.step(tensors._replace(steps=[step := release.values(seed=0).zero_()]), config)
    assert step == 1


@torch.no_grad()
def test_a_pickled_accelerated_model_and_its_cache_go_on():
    with (FOLDER / "inference.pickle").open("rb") as file:
        model, layers = release_inference.read(file)
    ids, cache = release_inference.PROMPT, DynamicCache()
    cache.layers[:] = layers
    found = model(ids[:, -1:], cache=cache).logits
    torch.testing.assert_close(found, gpt2(layers=1)(ids).logits[:, -1:])
    with pytest.raises(DsAccelError, match="inference only"):
        model.train()
