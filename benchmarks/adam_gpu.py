"""One Adam step on the selected GPU, beside torch's fused AdamW; and offload, and packbits."""

from __future__ import annotations

import argparse
import sys
from functools import partial

import torch

import ds_accel
import ds_train
from adam import SETTINGS, WORKLOADS, our_step, parameters, peer_step, report, torch_fused
from ds_accel import ops
from harness import race

TARGETS = {"A": 1.0, "B": 1.5, "C": None, "lean": None}
CALLS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    accelerator = ds_accel.get_accelerator()
    device = accelerator.device()
    if device.type == "cpu":
        sys.exit("no GPU is selected; `ds-accel devices` says why")
    kernel = ops.selected_kernel("adam", device, torch.float32)
    print(f"{accelerator.device_description()}, torch {torch.__version__}, {kernel}")
    timed = partial(race, rounds=options.rounds, calls=CALLS, finish=accelerator.synchronize)

    for name, (sizes, dtype, _) in WORKLOADS.items():
        contenders = {
            "ds-accel": our_step(parameters(sizes, dtype, device), name),
            "torch fused": peer_step(torch_fused, parameters(sizes, dtype, device)),
        }
        report(name, timed(contenders), TARGETS[name])

    source = torch.randn(2**27, device=device)
    target, bits = torch.empty_like(source), ops.packbits(source)
    times = timed(
        {
            "copy": partial(target.copy_, source),
            "packbits": partial(ops.packbits, source),
            "unpackbits": partial(ops.unpackbits, bits, len(source)),
        }
    )
    for name, seconds in times.items():
        moved = source.nbytes + (source.nbytes if name == "copy" else bits.nbytes)
        print(f"{name}: {moved / seconds / 1e12:.2f} TB/s")

    def offloaded(bucket_size: int) -> ds_train.CPUAdam:
        params = parameters([2**24] * 16, torch.bfloat16, device)
        return ds_train.CPUAdam(params, max_grad_norm=1.0, bucket_size=bucket_size, **SETTINGS)

    contenders = {"in buckets": offloaded(2**24).step, "in one piece": offloaded(2**28).step}
    for name, seconds in timed(contenders, rounds=5, calls=1).items():
        print(f"offloaded step of 2^28 bf16, {name}: {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
