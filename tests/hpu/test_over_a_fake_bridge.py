"""The real plugin over a fake `habana_frameworks`. Nothing here has met a Gaudi."""

import os
import sys

import pytest
import torch

import ds_accel
import ds_infer
import ds_train
from ds_accel import FallbackWarning, conformance, ops
from ds_accel.optim import FusedAdam, FusedAdamW
from ds_hpu import _plugin
from support.language_models import decoder
from support.processes import ROOT
from support.ranks import run_ranks


def with_bridge(rank, name):
    sys.path.insert(0, str(ROOT / "tests/fixtures/fake_habana"))
    with ops.pin("adam", "hpu-adamw", simulate=True):
        globals()[name](os.environ["PT_HPU_LAZY_MODE"] == "1")
    return "held"


def conforms(lazy):
    with pytest.warns(FallbackWarning) as warned:
        results = conformance.check("hpu", simulate=True).results
    assert {"AMSGrad" in str(w.message) or "tanh GELU" in str(w.message) for w in warned} == {True}
    assert {result.subject for result in results if result.status == "declined"} == {
        f"attention_{way} hpu-fused float16" for way in ("forward", "backward")
    }
    # The fake registers no device with torch, which the honest-probe check rightly notices.
    (failed,) = [result for result in results if result.status not in ("passed", "declined")]
    assert failed.check == "honest probe"
    assert sum("hpu-adamw" in result.subject for result in results) >= 45
    assert sum("hpu-fused" in result.subject for result in results) >= 120


def difference(ours, theirs, dtype, grad, steps=1, **settings):
    """Our movement less torch's in float64, as a share of torch's."""
    param, exact = torch.zeros(4, dtype=dtype), torch.zeros(4, dtype=torch.float64)
    start = 1.0 if settings.get("weight_decay") else 0.0
    optimizers = ours([param.fill_(start)], **settings), theirs([exact.fill_(start)], **settings)
    param.grad = torch.full_like(param, grad)
    exact.grad = param.grad.double()
    for optimizer in optimizers * steps:
        optimizer.step()
    weight = optimizers[0].state[param].get("master", param)
    return float(((weight - exact) / (exact - start)).abs().max())


def has_none_of_the_three_faults(lazy):
    adam, adamw = (FusedAdam, torch.optim.Adam), (FusedAdamW, torch.optim.AdamW)
    assert difference(*adam, torch.float32, 1e-6) < (2e-5 if lazy else 3e-4)
    assert difference(*adam, torch.float32, 1e-12, steps=30) < (2e-5 if lazy else 0.022)
    assert difference(*adam, torch.float32, 0.0, lr=0.1, weight_decay=0.1) < 1e-4
    assert difference(*adamw, torch.bfloat16, 0.0, steps=20, weight_decay=0.5) < 1e-3
    assert difference(*adamw, torch.bfloat16, 1.0, steps=20, weight_decay=0.0) < 1e-4


def marks_steps_and_bounds_recompiles(lazy):
    from habana_frameworks.torch import calls

    params = [torch.ones(2), torch.ones(3)]
    optimizer = FusedAdamW(params)
    optimizer.step()  # no gradients, and the op refuses empty lists
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(3 if lazy else 3000):
        optimizer.step()
    if lazy:
        assert [call == "mark_step" for call in calls] == [True, False, True] * 3
    else:
        assert len(calls) == 3000 and len(set(calls)) <= 81


def accelerator_keeps_to_the_bridges_limits(lazy):
    hpu = ds_accel.get_accelerator("hpu")
    assert not (hpu.is_synchronized_device() or hpu.use_host_timers())
    assert hpu.resolves_data_dependency() and hpu.handles_memory_backpressure()
    assert hpu.compiles_each_shape() and hpu.bucket(100) == 128
    assert not (hpu.supports_async_host_copies() or hpu.supports_reduce_avg())
    hpu.check_model(torch.nn.Linear(1, 1))
    hpu.synchronize(3)
    hpu.empty_cache()
    hpu.set_rng_state(hpu.get_rng_state(3), 3)
    assert (hpu.memory_allocated(), hpu.max_memory_allocated(), hpu.available_memory()) == (
        10,
        20,
        86,
    )
    assert hpu.supports_graphs() == lazy
    if lazy:
        assert type(hpu.create_graph()).__name__ == "HPUGraph"
    assert hpu.communication_backend_name() in torch.distributed.Backend.backend_list
    assert hpu.get_compile_backend() == "hpu_backend" in hpu.compile_backends()
    env = {"HABANA_VISIBLE_MODULES": "4,5", "HABANA_VISIBLE_DEVICES": "all"}
    hpu.set_visible_devices_envs(env, [1])
    assert env == {"HABANA_VISIBLE_MODULES": "5", "HABANA_VISIBLE_DEVICES": "all"}


@pytest.mark.parametrize("lazy", ["0", "1"])
@pytest.mark.parametrize(
    "check",
    [
        conforms,
        has_none_of_the_three_faults,
        marks_steps_and_bounds_recompiles,
        accelerator_keeps_to_the_bridges_limits,
    ],
)
def test_in_both_modes(check, lazy):
    env = {"PT_HPU_LAZY_MODE": lazy, "PT_HPU_WEIGHT_SHARING": "0"}
    assert run_ranks(with_bridge, 1, check.__name__, backend=None, **env) == ["held"]


def wrapped_parameters_are_refused(lazy):
    for place in (ds_train.prepare, ds_infer.accelerate):
        with pytest.raises(ds_accel.UnsupportedError, match="PT_HPU_WEIGHT_SHARING=0"):
            place(decoder())


def test_lazy_modes_weight_sharing_is_refused():
    env = {"PT_HPU_LAZY_MODE": "1", "DS_ACCEL_DEVICE": "hpu"}
    run_ranks(with_bridge, 1, wrapped_parameters_are_refused.__name__, backend=None, **env)


def test_without_the_bridge_the_probe_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(_plugin, "_DRIVER_FOLDER", tmp_path)
    assert _plugin._probe() == ds_accel.Probe.absent("habana_frameworks is not installed")
    (tmp_path / "0000:19:00.0").touch()
    assert _plugin._probe().state == "broken"
