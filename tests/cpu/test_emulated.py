"""Variants and processors that this machine lacks, under qemu-user."""

import itertools
import platform

import pytest
import torch

import ds_cpu_plugin
from ds_accel import ops
from ds_accel.conformance import cases_of
from ds_cpu import _library
from ds_cpu._kernels.binding import Kernel
from ds_cpu._native import DTYPE_CODES
from ds_train import LeanAdamW
from support.adam import DTYPES, Twins, assert_identical, make_params, set_grads
from support.collectives import OPS, inputs, reduced
from support.emulation import Emulated
from support.plugins import built_in_ops
from support.processes import require_programs
from support.quantized import PRODUCTS


def columns_of(optimizer):
    params = optimizer.param_groups[0]["params"]
    keys = optimizer.state[params[0]]
    state = {f"{key}s": [optimizer.state[param][key] for param in params] for key in keys}
    return {"params": params, "grads": [param.grad for param in params], **state}


def placed_batch(machine, optimizer, optional):
    """Copies of the optimizer's tensors, and the arguments that describe them."""
    columns = {k: list(map(machine.place, v)) for k, v in columns_of(optimizer).items()}
    sizes = [param.numel() for param in columns["params"]]
    return columns, {
        "count": len(sizes),
        "starts": machine.place(torch.tensor([0, *itertools.accumulate(sizes)])),
        **dict.fromkeys(("param_dtype", "grad_dtype"), DTYPE_CODES[columns["params"][0].dtype]),
        optional: None,
        **{name: machine.table(column) for name, column in columns.items()},
    }


def check_adam(machine, variant, dtype):
    shapes, settings = [(1,), (3,), (4,), (67,), (20_001,)], {"lr": 0.01, "weight_decay": 0.1}
    twins = Twins(make_params(shapes, dtype), amsgrad=True, **settings)
    twins.run(2)
    set_grads(twins.params)
    columns, batch = placed_batch(machine, twins.ours, "masters")
    squares = machine.place(torch.zeros(1, dtype=torch.float64))
    config = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "l2": 0.1, "decay": 0}
    of_grads = {name: batch[name] for name in ("count", "starts", "grads", "grad_dtype")}
    machine.enter(variant, "adam_sum_squares", result=squares, **of_grads)
    machine.enter(variant, "adam_update", grad_factor=1, **config, **batch)

    twins.step()
    twins.check()  # so the bits compared below are also right by float64
    exact = sum(float(param.grad.double().square().sum()) for param in twins.params)
    assert float(squares) == pytest.approx(exact, rel=1e-6)
    assert_identical(columns, columns_of(twins.ours))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_lean_adamw_on_arm_gives_this_machines_bits(arm, dtype):
    params = make_params([(4097,), (20_001,)], dtype)
    optimizer = LeanAdamW(params)
    with ops.pin("lean_adamw", "cpu-baseline"):
        for step in range(3):
            set_grads(params, 1e-3)
            params[1].grad[::7] *= 1e-6
            params[1].grad[:100] = 0
            if step == 2:
                columns, batch = placed_batch(arm, optimizer, "remainders")
            optimizer.step()
    config = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "l2": 0, "decay": 0.01}
    arm.enter("neon", "lean_adamw", grad_factor=1, **config, **batch)
    assert_identical(columns, columns_of(optimizer))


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
    assert machine.call(refused, "reduce", check=False) == 3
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


# The optimizers take tables of tensors, and are checked above.
OTHERS = [op for op in ds_cpu_plugin.OPS if op not in ("adam", "lean_adamw")]


def check_cases(machine, monkeypatch, op, variant, dtype):
    declared = built_in_ops()[op]
    kernel = Kernel(declared, machine.native(variant))
    monkeypatch.setattr(declared, "select", lambda *request: (f"cpu-{variant}", kernel))
    for case in cases_of(declared).values():
        case(torch.device("cpu"), dtype)
    assert machine.used.any()


@pytest.mark.parametrize("dtype", [*DTYPES[:2], pytest.param(DTYPES[2], marks=pytest.mark.soak)])
@pytest.mark.parametrize("op", OTHERS)
def test_the_other_kernels_conform_on_arm(arm, monkeypatch, op, dtype):
    check_cases(arm, monkeypatch, op, "neon", dtype)


@pytest.mark.parametrize("op", ["quantize[int8]", "quantize[int4]", "embedding[int8]", *PRODUCTS])
def test_quantized_kernels_on_arm_without_dot_products(arm, monkeypatch, op):
    assert arm.call("neon-dot", "reduce", check=False) == 3
    check_cases(arm, monkeypatch, op, "neon", torch.float32)


@pytest.mark.parametrize("op", PRODUCTS)
def test_quantized_kernels_on_arm_with_dot_products(arm, monkeypatch, op):
    newer = ["cortex-a76" if part == "cortex-a53" else part for part in arm.command]
    monkeypatch.setattr(arm, "command", newer)
    assert arm.call("neon-dot", "absent", check=False) == 4  # so it was not refused
    check_cases(arm, monkeypatch, op, "neon-dot", torch.bfloat16)
