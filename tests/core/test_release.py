"""What earlier releases computed and pickled gives the same results today."""

import collections
import json
import pickle
import platform
import sys
import types

import pytest
import torch
from transformers import DynamicCache

import ds_infer
from ds_accel import DsAccelError, ops
from ds_accel._cli import main
from ds_models.formats.modules import Layout, QuantizedLinear
from support import release, release_inference, release_pickles
from support.language_models import gpt2
from support.processes import ROOT
from support.ranks import run_ranks

FOLDER = ROOT / "tests/fixtures/release-0.1.0"


def upgraded(path, folder):
    assert main(["upgrade", str(path), str(folder / path.name)]) == 0
    return folder / path.name


def recorded(name):
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="recorded on x86")
def test_the_ops_give_the_same_bits():
    with release.on_baseline_kernels():
        ours, theirs = release.op_checksums(), dict(recorded("ops"))
    # `linear` adds its terms in another order than that release did.
    assert all(ours[op] == theirs[op] for op in theirs if not op.startswith("linear "))


def test_the_optimizers_give_the_same_bits(native_kernel):
    found = {name: release.advance(each, range(9)) for name, each in release.optimizers().items()}
    assert found == dict(recorded("optimizers"))


def test_pickled_optimizers_go_on_exactly(native_kernel, tmp_path):
    optimizers, (config, scalars, planned) = pickle.loads(
        upgraded(FOLDER / "optimizers.pickle", tmp_path).read_bytes()
    )
    found = {name: release.advance(each, range(4, 9)) for name, each in optimizers.items()}
    assert found == dict(recorded("optimizers"))
    assert (config, scalars) == (ops.AdamConfig(lr=0.5), ops.AdamScalars(*range(10)))
    tensors = ops.AdamTensors(*([release.values(3, seed=1).abs()] for _ in range(4)), [])
    planned.step(tensors._replace(steps=[step := release.values(seed=0).zero_()]), config)
    assert step == 1


@torch.no_grad()
def test_a_pickled_accelerated_model_and_its_cache_go_on(tmp_path):
    with upgraded(FOLDER / "inference.pickle", tmp_path).open("rb") as file:
        model, layers = release_inference.read(file)
    ids, cache = release_inference.PROMPT, DynamicCache()
    cache.layers[:] = layers
    found = model(ids[:, -1:], cache=cache).logits
    torch.testing.assert_close(found, gpt2(layers=1)(ids).logits[:, -1:])
    with pytest.raises(DsAccelError, match="inference only"):
        model.train()


def resume_pickles(rank, files):
    for name, file in files.items():
        (model, optimizer), expected = torch.load(file, weights_only=False, mmap=True)
        found = release_pickles.go_on(model, optimizer)
        # A quantized model is served by the kernels of this processor.
        torch.testing.assert_close(
            found, expected, rtol=1e-3, atol=1e-3, msg=lambda m, n=name: n + m
        )
        model.load_state_dict(model.state_dict())


def test_what_the_second_release_pickled_goes_on(tmp_path):
    paths = sorted((FOLDER.parent / "release-0.2.0").glob("*.pt"))
    assert {path.stem for path in paths} >= release_pickles.SUBJECTS.keys()
    files = {path.stem: upgraded(path, tmp_path) for path in paths if "state" not in path.stem}
    run_ranks(resume_pickles, 1, files)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_its_quantized_state_dicts_load_unchanged(format):
    state, expected = torch.load(FOLDER.parent / f"release-0.2.0/{format} state.pt")
    model = ds_infer.accelerate(release_pickles.small("mixtral", seed=1), quantize=format)
    model.load_state_dict(state)
    torch.testing.assert_close(release_pickles.go_on(model, None), expected, rtol=1e-3, atol=1e-3)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


@pytest.mark.parametrize("protocol", [*range(6), "legacy"])
def test_upgrading_runs_no_code_and_changes_only_our_names(tmp_path, monkeypatch, protocol):
    former = types.ModuleType("ds_infer._quantized")
    former.Layout = collections.namedtuple(
        "Layout", "outputs inputs experts", module=former.__name__
    )
    former.Other = collections.namedtuple("QuantizedLinear", "", module=former.__name__)
    former.QuantizedLinear = former.Other
    texts, tensor = [former.__name__, "Layout", "é" * 70_000], torch.arange(5.0)
    with monkeypatch.context() as patch, (old := tmp_path / "old").open("wb") as file:
        patch.setitem(sys.modules, former.__name__, former)
        content = former.Layout((1,), 2, ()), former.Other, texts, tensor
        if protocol == "legacy":
            torch.save(content, file, _use_new_zipfile_serialization=False)
        else:
            for each in (content, Trap()):
                pickle.dump(each, file, protocol)
    (folder := tmp_path / "new").mkdir()
    with upgraded(old, folder).open("rb") as file:
        found = torch.load(file, weights_only=False) if protocol == "legacy" else pickle.load(file)
    assert found[:3] == (Layout((1,), 2), QuantizedLinear, texts) and found[3].equal(tensor)


def test_what_cannot_be_upgraded_is_named_and_nothing_is_written(tmp_path, capsys):
    (cut := tmp_path / "cut").write_bytes((FOLDER / "optimizers.pickle").read_bytes()[:-9])
    for old, new, message in [
        (cut, "new", "not a whole file"),
        (ROOT / "README.md", "new", "not a whole file"),
        (tmp_path / "absent", "new", "No such file"),
        (FOLDER, "new", "open as they are"),
        (FOLDER / "optimizers.pickle", "cut", "exists"),
    ]:
        assert main(["upgrade", str(old), str(tmp_path / new)]) == 1
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [cut]
