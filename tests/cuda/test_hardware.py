"""The CUDA plugin on a real GPU. Without one, these skip."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import ds_accel
import ds_infer
import ds_train
from ds_accel import conformance, ops
from ds_accel.optim import FusedAdamW
from support import fusing
from support.adam import DTYPES, SIZES, Twins, assert_identical, make_params, set_grads, snapshot
from support.language_models import FAMILIES, bloom, check_stepwise, decoder, gpt2, words
from support.models import Awkward, batch, gathered, groups_of, loss_of
from support.processes import run_cli
from support.quantized import FORMATS, pinned, with_weights_of
from support.ranks import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


@pytest.fixture
def cuda():
    with ops.pin("adam", "cuda-triton"):
        yield ds_accel.get_accelerator("cuda")


def test_conformance():
    results = conformance.assert_conforms("cuda").results
    assert {(result.status, result.where) for result in results} == {("passed", "hardware")}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "clip": 1.0, "weight_decay": 0.125}])
def test_matches_float64(cuda, dtype, options):
    params = make_params([*SIZES, (2**20,), *[(4096,)] * 200], dtype, "cuda")
    Twins(params, FusedAdamW, torch.optim.AdamW, lr=0.01, **options).run()


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("kind", [ds_train.LeanAdamW, ds_train.CPULeanAdamW])
def test_lean_adamw_agrees_with_the_cpu(cuda, dtype, kind):
    on_host = make_params([(4097,), (2**20,)], dtype)
    on_device = [param.detach().cuda() for param in on_host]
    optimizers = ds_train.LeanAdamW(on_host), kind(on_device)
    with ops.pin("lean_adamw", "cuda-triton") if kind is ds_train.LeanAdamW else nullcontext():
        for _ in range(4):
            set_grads(on_host)
            for ours, theirs in zip(on_device, on_host, strict=True):
                ours.grad = theirs.grad.cuda()
            optimizers[1].step()
            with ops.pin("lean_adamw", "reference"):
                optimizers[0].step()
    torch.testing.assert_close(on_device, on_host, check_device=False)


def test_huge_gradients_and_a_model_split_with_the_host():
    Twins(make_params(device="cuda") + make_params(), clip=1.0, lr=0.01).run(scale=1e25)


def test_a_step_is_a_few_launches_and_never_synchronizes(cuda):
    params = make_params([(100,)] * 300, torch.bfloat16, "cuda")
    optimizer = FusedAdamW(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0)
    for _ in range(2):
        set_grads(params)
        optimizer.step()
    old_grads = [param.grad for param in params]
    set_grads(params)
    assert params[0].grad.data_ptr() != old_grads[0].data_ptr()
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        cuda.synchronize()
    launches = [
        e.name for e in profile.events() if e.device_type.name == "CUDA" and "#" not in e.name
    ]
    assert "update" in launches and len(launches) <= 7


def test_grad_scaler_with_fp16(cuda):
    param = torch.ones(9, dtype=torch.float16, device="cuda", requires_grad=True)
    optimizer, scaler, skips = FusedAdamW([param], 0.25, weight_decay=0), torch.amp.GradScaler(), []
    for _ in range(2):  # the first scale, 65536, overflows fp16
        optimizer.zero_grad()
        scaler.scale(param.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        skips.append(optimizer.step_skipped)
    assert (skips, param.unique().item()) == ([True, False], 0.75)


def test_a_step_replays_in_a_graph(cuda):
    twins = Twins(make_params([(5000,), (7,)], torch.bfloat16, "cuda"), clip=1.0)
    twins.run(1)
    set_grads(twins.params)
    graph = cuda.create_graph()
    with cuda.profiler_range("capture"), cuda.capture_graph(graph):
        twins.ours.step()
    twins.ours.step = lambda: cuda.replay_graph(graph)
    for _ in range(3):
        for param in twins.params:
            param.grad.normal_()
        twins.step()
    twins.check()


def test_counts_beyond_two_to_the_31(cuda):
    if cuda.available_memory() < 50 * 2**30:
        pytest.skip("needs 50 GiB")
    param = torch.zeros(2**31 + 4099, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    param.grad = torch.zeros_like(param)
    param.grad[-4099:] = 2
    optimizer = FusedAdamW([param], lr=0.25, max_grad_norm=1e9)
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(2 * 4099**0.5)
    assert (param[-4099:] == -0.25).all() and not param[:-4099].any()
    signs = ops.unpackbits(ops.packbits(param), len(param), torch.bfloat16)
    assert (signs[-4099:] == -1).all() and (signs[:-4099] == 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_offload_keeps_state_on_the_host(dtype, monkeypatch):
    monkeypatch.setenv("DS_ACCEL_DEVICE", "cuda")

    def offloaded(params, **settings):
        return ds_train.CPUAdam(params, bucket_size=100_000, **settings)

    twins = Twins(make_params([*SIZES, (2**20,)], dtype, "cuda"), offloaded, clip=1.0, lr=0.01)
    twins.run()
    assert all(t.is_cpu for state in twins.ours.state.values() for t in state.values())
    before = snapshot(twins.ours)
    twins.ours.load_state_dict(twins.ours.state_dict())
    assert_identical(snapshot(twins.ours), before)


def train_and_resume(rank, folder):
    results = []
    for stage in range(4):
        for offload in (False, True):
            for steps in (range(2), range(2, 4)):
                torch.manual_seed(steps[0])
                model = Awkward()
                pair = ds_train.prepare(
                    model,
                    stage,
                    None,
                    offload,
                    params=groups_of(model),
                    eps=1e-3,
                    max_grad_norm=0.2,
                )
                if steps[0]:
                    ds_train.load_checkpoint(folder, *pair)
                for step in steps:
                    loss_of(pair[0], batch(step)).backward()
                    pair[1].step()
                    pair[1].zero_grad()
                ds_train.save_checkpoint(folder, *pair)
            results.append(gathered(pair[0]))
    return torch.distributed.get_backend(), results


def test_every_stage_trains_and_resumes_as_on_the_cpu(tmp_path):
    options = {"backend": None, "NCCL_SOCKET_IFNAME": "lo"}
    ((backend, on_gpu),) = run_ranks(
        train_and_resume, 1, tmp_path, DS_ACCEL_DEVICE="cuda", **options
    )
    ((_, on_cpu),) = run_ranks(train_and_resume, 1, tmp_path, **options)
    assert backend == "nccl"
    torch.testing.assert_close(on_gpu, on_cpu)


@pytest.mark.parametrize("family", fusing.FUSABLE)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
def test_fused_training(family, dtype, tolerance):
    (ours, exact), inputs = fusing.twins(family, dtype), fusing.padded()
    with fusing.pinned("cuda-triton", fusing.TRAINING_OPS):
        actual = fusing.results(ours.cuda(), {key: x.cuda() for key, x in inputs.items()})
    fusing.assert_matches(actual, fusing.results(exact, inputs), tolerance)


@pytest.mark.parametrize("family", fusing.FUSABLE)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
def test_packed_training(family, dtype, tolerance):
    ours, exact = fusing.twins(family, dtype)
    inputs = {key: x.cuda() if key != "use_cache" else x for key, x in fusing.packed().items()}
    with fusing.pinned("cuda-triton", fusing.VARLEN_OPS):
        actual = fusing.results(ours.cuda(), inputs)
    fusing.assert_matches(actual, fusing.results(exact, fusing.unpacked()), tolerance)


def test_the_train_command():
    arguments = [
        "train",
        "--device",
        "cuda",
        "--stage",
        "3",
        "--dtype",
        "bf16",
        "--task",
        "image",
        "--steps",
        "150",
    ]
    output = run_cli(*arguments, NCCL_SOCKET_IFNAME="lo").stdout
    assert "cuda-triton" in output
    assert float(output.rpartition("accuracy ")[2].partition("%")[0]) >= 97


@pytest.mark.parametrize("build", [bloom, gpt2, *(partial(decoder, name) for name in FAMILIES)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_inference(monkeypatch, build, dtype, tolerance):
    monkeypatch.setenv("DS_ACCEL_DEVICE", "cuda")
    with ops.pin("paged_attention", "cuda-triton"):
        check_stepwise(ds_infer.accelerate(build(), dtype=dtype), build(), tolerance)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_decoding_in_a_captured_graph(monkeypatch, family):
    monkeypatch.setenv("DS_ACCEL_DEVICE", "cuda")
    ours, ids = ds_infer.accelerate(decoder(family), capture_graph=True), words(1, 300)
    with ops.pin("paged_attention", "cuda-triton"):
        found = ours.generate(ids.cuda(), max_new_tokens=120)  # the cache moves
    assert found.tolist() == decoder(family).generate(ids, max_new_tokens=120).tolist()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe"])
def test_quantized_inference(monkeypatch, family, format):
    monkeypatch.setenv("DS_ACCEL_DEVICE", "cuda")
    ours = ds_infer.accelerate(decoder(family), capture_graph=True, quantize=format)
    theirs, ids = with_weights_of(ours, decoder(family)), words(1, 30)
    with pinned("cuda-triton"):
        check_stepwise(ours, theirs, 2e-3)
        found = ours.generate(ids.cuda(), max_new_tokens=8)
    assert found.tolist() == theirs.generate(ids, max_new_tokens=8).tolist()
