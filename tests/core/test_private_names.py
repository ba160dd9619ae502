"""Private names of torch and transformers: what happens without each."""

import contextlib
import pkgutil
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import ds_cpu._internals
import ds_deepspeed._internals
import ds_infer
import ds_train
import ds_xpu._internals
from ds_accel import UnsupportedError
from ds_train import _internals
from ds_train._internals import fsdp
from support.language_models import bloom
from support.processes import ROOT, run_python
from support.ranks import run_ranks

WITHOUT = """
    import pkgutil, sys, types, torch, torch.distributed.tensor
    resolve = pkgutil.resolve_name
    hidden = []
    def without_private_names(path):  # types made in C cannot lose an attribute
        if path.startswith("torch") and path not in KEPT:
            hidden.append(path)
            raise AttributeError(path)
        return resolve(path)
    pkgutil.resolve_name = without_private_names
"""


def test_results_are_the_same_with_every_name_that_has_a_fallback_removed():
    kept = (
        *ds_cpu._internals.FOR_SHARED_MEMORY,
        *_internals.FOR_EVERY_STAGE,
        "torch.utils._pytree",
    )
    source = f"""
    KEPT = {(*kept, *_internals.FOR_STAGES_0_AND_1)}
    {WITHOUT}
    import warnings, pytest, ds_accel, ds_train, ds_deepspeed._internals
    from ds_accel import distributed, tensors
    from support import release
    from support.adam import Twins, make_params
    with pytest.warns(ds_accel.FallbackWarning, match="one thread"):
        print(*(release.advance(each, range(9)) for each in release.optimizers().values()))
    twins = Twins(make_params([(6, 6)]), lr=0.1)
    for change in (torch.Tensor.t, torch.Tensor.clone):
        twins.run(2)
        for param in (*twins.params, *twins.exact):
            param.data = change(param.data)
    for grad in (torch._efficientzerotensor((6, 6)), torch._neg_view(torch.ones(6, 6))):
        twins.params[0].grad = grad
        twins.step()
    twins.check()

    del torch._foreach_add_, torch._foreach_norm, torch.library.Library._destroy
    tensors.add_one(counts := [torch.zeros(())])
    assert counts == ds_train._internals.norms(counts, torch.float32) == [1]
    cpu = ds_accel.get_accelerator("cpu")
    assert cpu.fast_bf16() and cpu.fast_fp32()
    assert torch.ones(64, 2048).mm(torch.ones(2048, 64)).eq(2048).all()
    cpu.fast_bf16(False)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model, optimizer = ds_train.prepare(model, dtype=torch.bfloat16)
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    assert model.module[1].running_mean.dtype == torch.float32
    for _ in range(2):
        distributed.inference_all_reduce(values := torch.ones(3))
        torch.distributed.all_reduce(values, async_op=True).wait()
    assert values.eq(1).all() and ds_deepspeed._internals.is_profiling()
    print(len(set(hidden)))
    """
    forced = {"DS_CPU_FAST_BF16": "1", "DS_CPU_FAST_FP32": "1"}
    done = run_python(source, PYTHONPATH=":".join(sys.path), **forced)
    recorded = (ROOT / "tests/fixtures/release-0.1.0/optimizers.jsonl").read_text()
    *checksums, count = done.stdout.split()
    assert checksums == re.findall(r"\d+(?=\])", recorded) and int(count) >= 14


def test_a_module_with_only_its_public_methods_shows_the_same_tensors():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    public = SimpleNamespace(**{n: getattr(module, n) for n in dir(nn.Module) if n[0] != "_"})
    for read in (_internals.own_parameters, _internals.own_buffers, _internals.non_persistent):
        assert list(read(public)) == list(read(module)) != []
    for refused in (
        lambda: _internals.remove_hooks(public, int),
        lambda: _internals.is_joining(public),
    ):
        with pytest.raises(UnsupportedError, match="needs torch"):
            refused()


@contextlib.contextmanager
def removed(path):
    """Types made in C cannot lose an attribute, so the name is hidden from those who look."""
    resolve = pkgutil.resolve_name

    def hiding(name):
        return getattr(object(), "gone") if name == path else resolve(name)  # noqa: B009

    with mock.patch.object(pkgutil, "resolve_name", hiding):
        yield


def refusal(name, stage):
    model = nn.Linear(2, 2)
    with pytest.raises(UnsupportedError, match=f"needs .*{name}, which torch 2"):
        ds_train.prepare(model, stage=stage, dtype=torch.bfloat16)
    assert type(model) is nn.Linear and model.weight.dtype == torch.float32


def training_without(rank, folder):
    for path in (*_internals.FOR_EVERY_STAGE, *_internals.FOR_STAGES_0_AND_1, *fsdp.NAMES):
        with removed(path):
            refusal(re.split("[.:]", path)[-1], stage=2 if path in fsdp.NAMES else 1)
    real = fsdp.Unit.__init__
    for owner, paths in fsdp.ATTRIBUTES.items():
        for path in paths:
            *inner, name = path.split(".")

            def without(unit, *arguments, way=(owner, *inner), name=name):
                real(unit, *arguments)
                holder = SimpleNamespace(**vars(unit), _first=unit._params[0])
                for step in way:
                    holder = getattr(holder, step)
                gone = property(lambda _: getattr(object(), name))
                holder.__class__ = type("Newer", (type(holder),), {name: gone})

            with mock.patch.object(fsdp.Unit, "__init__", without):
                refusal(name, stage=3)
    for path in ds_cpu._internals.FOR_SHARED_MEMORY:
        with removed(path), pytest.raises(UnsupportedError, match="backend='gloo'"):
            ds_cpu._internals.check_torch(dist.group.WORLD)
    with removed("torch.distributed:ProcessGroup._get_backend"), pytest.raises(UnsupportedError):
        ds_deepspeed._internals.gloo_barrier(dist.group.WORLD, None, False)

    for name in [name for name in sys.modules if name.startswith("ds_train._internals.")]:
        del sys.modules[name]
    ds_train.save_checkpoint(folder, model := nn.Linear(2, 2), torch.optim.SGD(model.parameters()))
    ds_train.export(folder / "out", model)
    return "ds_train._internals.fsdp" in sys.modules


def test_training_names_what_it_lacks_before_any_change_and_checkpoints_need_no_fsdp(tmp_path):
    assert run_ranks(training_without, 1, tmp_path) == [False]


@pytest.mark.parametrize("name", ds_xpu._internals.FOR_FUSED_ADAM)
def test_torchs_fused_adam_is_skipped_without_its_functions(monkeypatch, name):
    monkeypatch.delattr(torch, name)
    with pytest.raises(UnsupportedError, match=name):
        ds_xpu._internals.fused_functions()


def test_transformers_without_its_private_methods(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_get_stopping_criteria")
    with pytest.raises(UnsupportedError, match="_get_stopping_criteria, which transformers 5"):
        ds_infer.accelerate(bloom(), tensor_parallel=True)
    model = bloom()
    del model.base_model.ln_f._forward_hooks
    with pytest.raises(UnsupportedError, match="_forward_hooks"):
        ds_infer.accelerate(model)
    monkeypatch.delattr(transformers.PreTrainedModel, "_init_weights")
    with pytest.raises(UnsupportedError, match="_init_weights"):
        _internals.model_initializer(model)
