"""Variants and processors that this machine lacks, under qemu-user."""

import itertools
import platform
from importlib import import_module

import numpy as np
import pytest
import torch

from ds_accel._dispatch import OPS as ALL_OPS
from ds_accel.conformance._runner import _CASES
from ds_accel.ops import AdamConfig
from ds_cpu import _library
from ds_cpu._adam import Batch, pack_config
from ds_cpu._native import DTYPE_CODES
from ds_cpu_plugin import _OP_MODULES
from support.adam import DTYPES, Twins, assert_identical, make_params, set_grads
from support.collectives import OPS, inputs, reduced
from support.emulation import Emulated
from support.processes import require_programs


def check_adam(machine, variant, dtype):
    sizes = [1, 3, 4, 67, 20_001]
    settings = {"lr": 0.01, "weight_decay": 0.1}
    twins = Twins(make_params([(size,) for size in sizes], dtype), amsgrad=True, **settings)
    twins.run(2)
    set_grads(twins.params)
    columns = {
        "params": [machine.place(param) for param in twins.params],
        "grads": [machine.place(param.grad) for param in twins.params],
    }
    keys = list(twins.ours.state[twins.params[0]])
    for key in keys:
        columns[f"{key}s"] = [machine.place(twins.ours.state[p][key]) for p in twins.params]
    batch = Batch(
        count=len(sizes),
        starts=machine.address(machine.place(torch.tensor([0, *itertools.accumulate(sizes)]))),
        param_dtype=DTYPE_CODES[dtype],
        grad_dtype=DTYPE_CODES[dtype],
        **{name: machine.table(column) for name, column in columns.items()},
    )
    batch, squares = machine.place(batch), machine.place(torch.zeros(1, dtype=torch.float64))
    config = machine.place(pack_config(AdamConfig(**settings), 1.0))
    machine.call(variant, "ds_adam_sum_squares", batch, squares, 1)
    machine.call(variant, "ds_adam_update", batch, config, 1)

    twins.step()
    twins.check()  # so the bits compared below are also right by float64
    exact = sum(float(param.grad.double().square().sum()) for param in twins.params)
    assert float(squares) == pytest.approx(exact, rel=1e-6)
    assert_identical(columns["params"], twins.params)
    for key in keys:
        assert_identical(columns[f"{key}s"], [twins.ours.state[p][key] for p in twins.params])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", ["neon", "baseline"])
def test_adam_on_arm(arm, variant, dtype):
    check_adam(arm, variant, dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 processors")
@pytest.mark.parametrize(
    ("processor", "best", "refused"),
    [("Nehalem", "baseline", "avx2"), ("Haswell", "avx2", "avx512")],
)
def test_older_processors_get_only_what_they_can_run(tmp_path, processor, best, refused):
    require_programs("qemu-x86_64")
    machine = Emulated(tmp_path, "cc", ["qemu-x86_64", "-cpu", processor], _library.PATH)
    assert machine.call(refused, "ds_abi", check=False) == 3
    check_adam(machine, best, torch.float16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 3])
def test_reductions_on_arm(arm, dtype, size):
    rows = inputs(size, 1037, dtype)
    sources = arm.table([arm.place(row) for row in rows])
    for code, op in enumerate(OPS):
        output = arm.place(torch.zeros_like(rows[0]))
        arm.call("neon", "reduce", output, sources, size, DTYPE_CODES[dtype], code, len(output))
        assert_identical(output, reduced(rows, op))


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_on_arm(arm, dtype):
    values = arm.place(torch.cat([torch.tensor([-0.0, torch.nan]), torch.randn(1001)]).to(dtype))
    bits, signs = arm.place(torch.zeros(126, dtype=torch.uint8)), arm.place(values * 0)
    for packing, floats in [(1, values), (0, signs)]:
        arm.call("neon", "ds_bits", packing, floats, bits, DTYPE_CODES[dtype], len(values), 1)
    assert bits.tolist() == np.packbits(values.float().numpy() >= 0).tolist()
    assert_identical(signs, (values >= 0).to(dtype) * 2 - 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", sorted(set(_OP_MODULES) - {"adam", "packbits", "unpackbits"}))
def test_the_other_kernels_conform_on_arm(arm, monkeypatch, op, dtype):
    kernel = arm.kernel(import_module(f"ds_cpu.{_OP_MODULES[op]}"), op, "neon")
    monkeypatch.setattr(ALL_OPS[op], "select", lambda *request: ("cpu-neon", kernel))
    for case in _CASES[op].values():
        case(torch.device("cpu"), dtype)
    assert arm.used.any()
