"""One Adam step on the CPU, beside torch's fused AdamW and DeepSpeedCPUAdam."""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

import ds_accel
from ds_accel import ops
from ds_accel.optim import FusedAdamW
from ds_train import LeanAdamW
from harness import AVX2_ONLY, prepare_deepspeed, race, ratio_to_best_peer

SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
WORKLOADS = {  # sizes, dtype, target
    "A": ([2**26], torch.float32, 0.97),
    "B": ([2**26], torch.bfloat16, 1.8),
    "C": ([4096] * 512, torch.float32, 2.0),
    "lean": ([2**26], torch.bfloat16, 1.6),  # B with LeanAdamW
}
LEAN_TARGET_WITHOUT_AVX512 = 1.3
FIRST_USE = """
import time, torch
start = time.perf_counter()
from ds_accel.optim import FusedAdamW
param = torch.ones(4096, requires_grad=True)
param.grad = torch.ones(4096)
optimizer = FusedAdamW([param])
optimizer.step()
optimizer.zero_grad()
print(time.perf_counter() - start)
"""


def parameters(sizes: list[int], dtype: torch.dtype, device: Any = "cpu") -> list[torch.Tensor]:
    torch.manual_seed(0)
    params = [torch.randn(size, device=device).to(dtype).requires_grad_() for size in sizes]
    for param in params:
        param.grad = torch.randn(param.shape, device=device).to(dtype)
    return params


def our_step(params: list[torch.Tensor], workload: str) -> Callable[[], object]:
    clip = None if params[0].dtype == torch.float32 else 1.0
    kind = LeanAdamW if workload == "lean" else FusedAdamW
    return kind(params, max_grad_norm=clip, **SETTINGS).step


def bitsandbytes_step(params: list[torch.Tensor]) -> Callable[[], object]:
    """It keeps no master weights, so it steps the bf16 parameters themselves."""
    from bitsandbytes.optim import AdamW8bit

    optimizer = AdamW8bit(params, **SETTINGS)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def peer_step(make: Callable[..., Any], params: list[torch.Tensor]) -> Callable[[], object]:
    if params[0].dtype == torch.float32:
        return make(params, **SETTINGS).step
    masters = [param.detach().float().requires_grad_() for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = make(masters, **SETTINGS)

    @torch.no_grad()
    def step() -> None:
        for master, param in zip(masters, params, strict=True):
            master.grad.copy_(param.grad)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for master, param in zip(masters, params, strict=True):
            param.copy_(master)

    return step


def torch_fused(params: list[torch.Tensor], **settings: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, fused=True, **settings)


def stand_in_for_a_pass() -> Callable[[], object]:
    """Between steps, training fills the caches with other data, and runs other code."""
    layer, batch = torch.nn.Linear(256, 256), torch.randn(2**15, 256)
    return lambda: layer(batch).tanh().sum().backward()


def race_sparse_use(rounds: int) -> dict[str, float]:
    """Other tensors have gradients in each step, as in a mixture of experts."""
    optimizers = {
        name: make(parameters([8] * 2000, torch.float32), **SETTINGS)
        for name, make in {"ds-accel": FusedAdamW, "torch fused": torch_fused}.items()
    }
    for optimizer in optimizers.values():
        optimizer.step()

    def choose_gradients() -> None:
        for optimizer in optimizers.values():
            optimizer.zero_grad()
            for param in random.sample(optimizer.param_groups[0]["params"], 40):
                param.grad = torch.ones(8)

    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    return race(steps, rounds, settle=choose_gradients)


def report(name: str, times: dict[str, float], target: float | None) -> None:
    cells = "  ".join(f"{who} {seconds * 1e3:.3f} ms" for who, seconds in times.items())
    goal = f" (target {target}x)" if target else ""
    print(f"{name}: {cells}  ratio {ratio_to_best_peer(times):.2f}x{goal}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="hold torch and ds-accel to AVX2")
    options = parser.parse_args()
    if options.avx2 and not AVX2_ONLY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2_ONLY)
    prepare_deepspeed()
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    torch.set_num_threads(options.threads)
    kernel = ops.selected_kernel("adam", "cpu", torch.float32)
    print(
        f"{ds_accel.get_accelerator('cpu').device_description()}, {options.threads} threads, "
        f"torch {torch.__version__}, {kernel}"
    )
    other_work = stand_in_for_a_pass()
    for name in options.workloads:
        sizes, dtype, target = WORKLOADS[name]
        contenders = {
            "ds-accel": our_step(parameters(sizes, dtype), name),
            "torch fused": peer_step(torch_fused, parameters(sizes, dtype)),
            "DeepSpeedCPUAdam": peer_step(DeepSpeedCPUAdam, parameters(sizes, dtype)),
        }
        if name == "lean":
            contenders["bitsandbytes"] = bitsandbytes_step(parameters(sizes, dtype))
            target = target if "avx512" in kernel else LEAN_TARGET_WITHOUT_AVX512
        report(name, race(contenders, options.rounds, settle=other_work), target)
    report("2% of 2,000 small tensors have gradients", race_sparse_use(options.rounds), None)
    first_use = float(subprocess.check_output([sys.executable, "-c", FIRST_USE]))
    print(f"first use: {first_use:.2f} s beyond `import torch` (target under 1 s)")


if __name__ == "__main__":
    main()
