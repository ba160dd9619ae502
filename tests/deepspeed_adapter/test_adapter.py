"""The adapter's members: on the CPU, on the example device, and over fake drivers."""

import copy
import pickle
import sys

import pytest
import torch

from support import acme
from support.processes import ROOT
from support.ranks import run_ranks
from support.under_deepspeed import import_deepspeed, run_deepspeed_ranks

FACTS = [
    "is_synchronized_device",
    "use_host_timers",
    "resolves_data_dependency",
    "handles_memory_backpressure",
]


def facts_of(adapter):
    return [getattr(adapter, fact)() for fact in FACTS]


def check_constructors(adapter):
    dtypes = {"BFloat16": torch.bfloat16, "Byte": torch.uint8, "Double": torch.float64}
    dtypes |= {"Float": torch.float32, "Half": torch.half, "Int": torch.int32, "Long": torch.long}
    for name, dtype in dtypes.items():
        make = getattr(adapter, f"{name}Tensor")
        assert make([1, 2]).dtype == dtype
        assert (make([1, 2]).tolist(), make(3).tolist(), make().tolist()) == ([1, 2], 3, [])
        assert make(2, 3).shape == (2, 3) and make(torch.ones(2)).tolist() == [1, 1]
    assert adapter.FloatTensor(torch.Size([2, 3])).shape == (2, 3)
    assert adapter.FloatTensor(1.5).item() == 1.5


def on_the_cpu(rank):
    deepspeed = import_deepspeed(rank)
    from deepspeed.ops import op_builder
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    import ds_deepspeed
    from ds_accel import DeviceError
    from ds_cpu import _fast_bf16, _overrides

    ds_deepspeed.install()  # again, harmlessly
    adapter = deepspeed.get_accelerator()
    assert ds_deepspeed.is_active() and isinstance(
        adapter, deepspeed.accelerator.DeepSpeedAccelerator
    )
    assert _fast_bf16.WRAPPERS in _overrides._active
    assert (adapter._name, adapter.device_name(1), facts_of(adapter)) == ("cpu", "cpu", [True] * 4)
    check_constructors(adapter)

    assert pickle.loads(pickle.dumps(adapter)) is copy.deepcopy(adapter) is adapter
    tensor = torch.ones(3)
    assert adapter.pin_memory(tensor) is tensor and not adapter.is_pinned(tensor)
    assert adapter.pin_empty(2, 3, dtype=torch.half).shape == (2, 3)
    assert 0 < adapter.memory_stats()["allocated_bytes.all.current"] < adapter.total_memory()
    state, drawn = adapter.get_rng_state(), torch.rand(1)
    adapter.default_generator(0).set_state(state)
    assert torch.rand(1) == drawn
    with adapter.stream(adapter.Stream(device=0)):
        adapter.current_stream().wait_event(adapter.Event(enable_timing=True))
    with torch.profiler.profile() as profile:
        adapter.range_push("outer", domain="d", category="c")
        adapter.range_pop(domain="d")
    assert "outer" in [event.name for event in profile.events()]
    with pytest.raises(DeviceError, match="graphs"):
        adapter.create_graph()
    assert any("DS_ACCEL_DEEPSPEED".startswith(prefix) for prefix in adapter.export_envs())

    for name in ("CPULionBuilder", "CPUAdagradBuilder", "AsyncIOBuilder", "ReflowCPUAdamBuilder"):
        assert getattr(op_builder, name) is getattr(op_builder.cpu, name)
    for optimizer in (FusedAdam, DeepSpeedCPUAdam):
        param = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        param.grad = torch.ones_like(param)
        optimizer([param], lr=0.25).step()
        assert param.tolist() == [0.75] * 3
    return True


def test_on_the_cpu():
    assert run_ranks(on_the_cpu, 1, backend=None, DS_CPU_FAST_BF16="1", PATH="") == [True]


def on_the_example_device(rank, path):
    acme.enter(path)
    adapter = import_deepspeed(rank).get_accelerator()
    assert adapter.FloatTensor([1, 2]).device.type == "acme" and not adapter.is_fp64_supported()
    env = {"ACME_CARDS": "4,5,6"}
    adapter.set_visible_devices_envs(env, [0, 2])
    backends = [adapter.get_compile_backend()]
    adapter.set_compile_backend("aot_eager")
    with pytest.raises(ValueError, match="not a compile backend"):
        adapter.set_compile_backend("none")
    return adapter.visible_devices_envs(), env, [*backends, adapter.get_compile_backend()]


def test_on_the_example_device(tmp_path):
    ((names, env, backends),) = run_ranks(
        on_the_example_device, 1, acme.install(tmp_path), backend=None
    )
    assert "ACME_CARDS" not in names  # the launcher would delete it
    assert (env["ACME_CARDS"], backends) == ("4,6", ["eager", "aot_eager"])


def over_a_fake_gaudi_bridge(rank):
    sys.path.insert(0, str(ROOT / "tests/fixtures/fake_habana"))
    adapter = import_deepspeed(rank).get_accelerator()
    adapter.set_device(torch.device(adapter.device_name(0)))  # as ZeRO-3 does
    env = {"HABANA_VISIBLE_MODULES": "4,5"}
    env.pop(adapter.visible_devices_envs()[0], None)  # as the launcher does, given --num_gpus 2
    adapter.set_visible_devices_envs(env, [0, 1])
    adapter.set_visible_devices_envs(unset := {}, [0, 1])
    return env["HABANA_VISIBLE_MODULES"], "HABANA_VISIBLE_MODULES" in unset


def test_over_a_fake_gaudi_bridge():
    results = run_ranks(over_a_fake_gaudi_bridge, 1, backend=None, DS_ACCEL_DEVICE="hpu")
    assert results == [("4,5", False)]


def fp16_at_stage_0(rank):
    deepspeed, model = import_deepspeed(rank), torch.nn.Linear(4, 1)
    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW"}, "fp16": {"enabled": True}}
    with pytest.raises(ValueError, match="a loss scale that it never applied"):
        deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    assert model.weight.dtype == torch.float32
    config["fp16"]["loss_scale"] = 1
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]
    engine.backward(engine(torch.ones(1, 4).half()).sum())
    engine.step()
    return float(engine.get_global_grad_norm())


def test_fp16_at_stage_0_is_refused_unless_it_is_unscaled():
    assert run_deepspeed_ranks(fp16_at_stage_0, 1) == [pytest.approx(5**0.5, rel=1e-3)]


def over_a_fake_cuda_driver(rank):
    chosen = [0]
    torch.cuda.device_count, torch.cuda.current_device = lambda: 2, lambda: chosen[-1]
    torch.cuda.set_device = chosen.append
    torch.cuda.get_device_capability = lambda device=None: (8, 0)
    deepspeed = import_deepspeed(rank)
    adapter, builders = deepspeed.get_accelerator(), deepspeed.ops.op_builder
    adapter.set_device("cuda:1")
    env = {"CUDA_VISIBLE_DEVICES": "4,5"}  # with a hostfile, --include host:5 names an id
    adapter.set_visible_devices_envs(env, [5])
    assert env == {"CUDA_VISIBLE_DEVICES": "5"}
    assert facts_of(adapter) == [False] * 4
    assert (adapter.device_name(), adapter.current_device_name()) == ("cuda", "cuda:1")
    assert (adapter.Stream, adapter.Event) == (torch.cuda.Stream, torch.cuda.Event)
    assert adapter.communication_backend_name() == "nccl" and "NCCL" in adapter.export_envs()
    assert adapter.is_graph_capture_supported() and callable(adapter.communication_backend_version)
    assert adapter.create_op_builder("ShareMemCommBuilder") is None
    return builders.FusedAdamBuilder.__module__, builders.FusedLambBuilder.__module__


def test_over_a_fake_cuda_driver():
    (homes,) = run_ranks(over_a_fake_cuda_driver, 1, backend=None, DS_ACCEL_DEVICE="cuda")
    assert homes == ("ds_deepspeed._builders", "deepspeed.ops.op_builder.fused_lamb")
