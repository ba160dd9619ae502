"""The modules that DeepSpeed's Adam classes load, called as those classes call them."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch

from ds_accel import ops
from ds_cpu._library import best_variant
from ds_deepspeed._adam import CpuAdamModule, FusedAdamModule
from support.adam import assert_identical

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
PAIRS = [(F32, F32), (BF16, F32), (BF16, BF16), (F16, F32), (F16, F16)]
LR, BETAS, EPS, DECAY = 0.1, (0.8, 0.9), 1e-3, 0.25


@pytest.fixture(autouse=True)
def _native():
    with ops.pin("adam", f"cpu-{best_variant()}"), ops.pin("bare_adam", f"cpu-{best_variant()}"):
        yield


def start(dtype=F32, state=F32, shape=(37, 11)):
    param, grad, first = torch.randn(3, *shape)
    return [param.to(dtype), grad.to(dtype), first.to(state), (torch.rand(shape) + 0.1).to(state)]


def by_torch(tensors, step, adamw, scale=1.0):
    param, grad, first, second = (tensor.double() for tensor in tensors)
    param.grad = grad * scale
    optimizer = (torch.optim.AdamW if adamw else torch.optim.Adam)([param], LR, BETAS, EPS, DECAY)
    optimizer.state[param].update(step=torch.tensor(step - 1.0), exp_avg=first, exp_avg_sq=second)
    optimizer.step()
    return [param, grad, first, second]


def assert_rounded_once(ours, exact):
    for tensor, wanted in zip(ours, exact, strict=True):
        eps = torch.finfo(tensor.dtype).eps
        torch.testing.assert_close(tensor.double(), wanted.double(), rtol=0.51 * eps, atol=3e-6)


def cpu_call(name, tensors, *more, step=3, adamw=True, corrected=True):
    module = CpuAdamModule()
    module.create_adam(7, 1e-3, 0.9, 0.999, 1e-8, 0, adamw, False)
    getattr(module, name)(7, step, LR, *BETAS, EPS, DECAY, corrected, *tensors, *more)


def fused_call(module, entries, step, adamw=True, corrected=True):
    params, grads, firsts, seconds = map(list, zip(*entries, strict=True))
    lists = [grads, params, firsts, seconds]
    module.multi_tensor_adam(65536, None, lists, LR, *BETAS, EPS, step, adamw, corrected, DECAY)


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("adamw", [True, False])
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_every_dtype_pair(pair, adamw, corrected):
    tensors = start(*pair)
    expected = by_torch(tensors, 3 if corrected else 10**6, adamw)
    fused = copy.deepcopy(tensors)
    cpu_call("adam_update", tensors, adamw=adamw, corrected=corrected)
    fused_call(FusedAdamModule(), [fused], 3, adamw, corrected)
    assert_rounded_once(tensors, expected)
    assert_identical(fused, tensors)


def test_fused_adam_follows_its_tensors_as_they_change_and_when_copied():
    module, entries = FusedAdamModule(), [start(shape=(n,)) for n in (5, 0, 70)]
    for step, chosen in [(1, [0, 1, 2]), (2, [0, 1, 2]), (9, [0, 2]), (4, [2]), (5, [0, 1, 2])]:
        entries[2][0] = entries[2][0].clone()
        expected = [by_torch(entries[i], step, True) for i in chosen]
        fused_call(module, [entries[i] for i in chosen], step)
        for index, wanted in zip(chosen, expected, strict=True):
            assert_rounded_once(entries[index], wanted)
    assert not copy.deepcopy(module)._planned


def test_scaling_and_copying_in_pieces_give_the_bits_of_one_plain_call():
    whole = start(shape=(1000,))
    scaled, pieces, rounded = copy.deepcopy(whole), copy.deepcopy(whole), whole[0].bfloat16()
    cpu_call("adam_update", [whole[0], whole[1] * 0.3, *whole[2:]])
    cpu_call("adam_update_scaled", scaled, 0.3)
    block = CpuAdamModule().adam_block_numel()
    for *piece, out in zip(*(t.split(block) for t in [*pieces, rounded]), strict=True):
        cpu_call("adam_update_scaled_copy", piece, 0.3, out)
    assert_identical(scaled, whole)
    assert_identical([*pieces, rounded], [*whole, whole[0].bfloat16()])


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("adamw", [True, False])
def test_rollback_restores_weights_and_moments(adamw, corrected):
    before = start()
    tensors = copy.deepcopy(before)
    for name in ("adam_update", "adam_rollback"):
        cpu_call(name, tensors, adamw=adamw, corrected=corrected)
    torch.testing.assert_close(tensors, before, rtol=0, atol=2e-6)


def test_strided_tensors_are_updated_and_autograd_is_told():
    tensors = start()
    tensors[0], tensors[2] = torch.randn(11, 37).t(), torch.randn(37, 22)[:, ::2]
    expected = by_torch(tensors, 3, True)
    loss = tensors[0].requires_grad_().square().sum()
    cpu_call("adam_update", tensors)
    assert_rounded_once(tensors, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("adam_update", 1, torch.zeros(5), "gradient of parameter 0 has shape"),
        ("adam_update", 1, torch.zeros(37, 11, dtype=BF16), "is torch.bfloat16, not"),
        ("adam_update", 3, torch.zeros(1).expand(37, 11), "share memory"),
        ("adam_rollback", 1, torch.full((37, 11), torch.inf), "cannot be undone"),
    ],
)
def test_bad_input_changes_nothing(name, position, value, message):
    tensors = start()
    tensors[position] = value
    before = copy.deepcopy(tensors)
    with pytest.raises((TypeError, ValueError), match=message):
        cpu_call(name, tensors)
    assert_identical(tensors, before)


def test_an_unknown_optimizer_is_refused():
    with pytest.raises(ValueError, match="never created"):
        CpuAdamModule().adam_update(0, 1, LR, *BETAS, EPS, DECAY, True, *start())


def test_calls_that_we_lack_reach_deepspeeds_module_with_the_optimizers_so_far(monkeypatch):
    created = []
    stock = SimpleNamespace(create_adam=lambda *a: created.append(a[0]), zenflow_adam_create=len)
    builders = SimpleNamespace(CPUAdamBuilder=lambda: SimpleNamespace(load=lambda: stock))
    monkeypatch.setitem(sys.modules, "deepspeed.ops.op_builder.cpu", builders)
    module = CpuAdamModule()
    module.create_adam(4, LR, *BETAS, EPS, DECAY, True, False)
    assert not created and module.zenflow_adam_create is len
    module.create_adam(5, LR, *BETAS, EPS, DECAY, True, False)
    assert created == [4, 5]
