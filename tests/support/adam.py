"""Our Adam beside its oracle: torch.optim in float64."""

import copy
import ctypes
import mmap
import os

import pytest
import torch

from ds_accel import ops
from ds_accel.optim import FusedAdam

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [(1,), (), (7,), (16,), (3, 11), (130,), (0,), (2, 0), (40_001,)]


def make_params(shapes=SIZES, dtype=torch.float32, device="cpu"):
    return [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]


def set_grads(params, scale=1.0):
    for param in params:
        param.grad = torch.randn_like(param) * scale


def wide(tensor):
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def snapshot(optimizer):
    params = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    return params, copy.deepcopy(optimizer.state_dict()["state"])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class Twins:
    """Steps our optimizer and the oracle on the same gradients."""

    def __init__(self, params, ours=FusedAdam, theirs=torch.optim.Adam, clip=None, **settings):
        self.params, self.clip = params, clip
        self.exact = [wide(param).requires_grad_() for param in params]
        self.ours = ours(params, max_grad_norm=clip, **settings)
        self.oracle = theirs(self.exact, **settings)

    def step(self):
        for param, exact in zip(self.params, self.exact, strict=True):
            exact.grad = None if param.grad is None else wide(param.grad)
        if self.clip:
            self.norm = torch.nn.utils.clip_grad_norm_(self.exact, self.clip)
        self.oracle.step()
        self.ours.step()

    def run(self, steps=4, scale=1.0):
        for _ in range(steps):
            set_grads(self.params, scale)
            self.step()
        self.check()

    def check(self):
        for param, exact in zip(self.params, self.exact, strict=True):
            state = self.ours.state.get(param, {})
            weight = state.get("master", param)
            torch.testing.assert_close(wide(weight), exact.detach(), rtol=3e-6, atol=1e-6)
            assert torch.equal(weight.to(param), param)
            for key, expected in self.oracle.state.get(exact, {}).items():
                size = float(expected.abs().max()) if expected.numel() else 0
                torch.testing.assert_close(
                    wide(state[key]), wide(expected), rtol=1e-5, atol=2e-6 * size
                )


def huge_zeros(count, tail):
    """Zeros whose head is one small block mapped again and again; only the tail is real."""
    block, head = 2**24, (count - tail) * 4
    region = mmap.mmap(-1, count * 4, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor = torch.frombuffer(region, dtype=torch.float32)
    file, fixed = os.memfd_create("block"), 0x10
    os.ftruncate(file, block)
    for address in range(tensor.data_ptr(), tensor.data_ptr() + head, block):
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | fixed
        arguments = map(ctypes.c_long, (address, block, 3, flags, file, 0))
        assert ctypes.CDLL(None).mmap(*arguments) != -1
    os.close(file)
    return tensor


def check_huge_step():
    """One step on more than 2^31 elements."""
    tail = 1003
    param, grad, first, second = (huge_zeros(2**31 + tail, tail) for _ in range(4))
    grad[-tail:] = 2
    tensors = ops.AdamTensors([param], [grad], [first], [second], [torch.zeros(())])
    outcome = ops.adam(tensors, ops.AdamConfig(lr=0.25), max_grad_norm=1e9)
    assert float(outcome.grad_norm) == pytest.approx(2 * tail**0.5)
    torch.testing.assert_close(param[-tail:], torch.full((tail,), -0.25))
    assert not param[: 2**22].any()
