"""The fused compression kernel beside the same in torch ops, on one thread and on all."""

from __future__ import annotations

import torch

from ds_accel import ops
from harness import race

COUNT = 2**24


def by_the_reference(values: torch.Tensor, error: torch.Tensor) -> None:
    with (
        ops.pin("compress_signs", "reference"),
        ops.pin("packbits", "reference"),
        ops.pin("unpackbits", "reference"),
    ):
        ops.compress_signs(values, error)


def in_place(values: torch.Tensor, error: torch.Tensor, scratch: torch.Tensor) -> None:
    """In place wherever torch allows it, and with no guard against non-finite values."""
    error.add_(values)
    scale = torch.linalg.vector_norm(error) / COUNT**0.5
    signs = error >= 0
    # One multiplication gathers the low bits of eight bytes into the top byte.
    (signs.view(torch.int64) * (0x8040201008040201 - 2**64) >> 56).to(torch.uint8)
    error.add_(scratch.copy_(signs), alpha=-2 * float(scale)).add_(scale)


def main() -> None:
    values, ours, theirs, scratch = torch.randn(4, COUNT)
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        contenders = {
            "ds-accel": lambda: ops.compress_signs(values, ours),
            "torch": lambda: by_the_reference(values, theirs),
            "tuned torch": lambda: in_place(values, theirs, scratch),
        }
        times = race(contenders, rounds=21)
        for who, seconds in times.items():
            ratio = seconds / times["ds-accel"]
            print(f"{threads} threads: {who:<12}{seconds * 1e3:6.1f} ms  {ratio:.1f}x")


if __name__ == "__main__":
    main()
