"""Each CPU kernel as gcc and as other compilers build it, in turns in one process."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import ds_accel
from ds_accel import _dispatch
from ds_accel.contracts import op_named
from ds_accel.optim import FusedAdamW
from ds_cpu import _library, _native
from ds_cpu._kernels.matmul import matmul
from ds_train import LeanAdamW
from harness import AVX2_ONLY

BUILD = Path(__file__).parents[1] / "plugins/ds_cpu/hatch_build.py"
TOKENS, HIDDEN, INNER, HEADS, HEAD_DIM = 256, 1024, 2048, 8, 64
_SECONDS = 0.01  # for each timing

Work = tuple[str, Callable[[], object]]


def halves(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def bound(op: str, *arguments: Any, case: str = "", **named: Any) -> Work:
    return f"{op} {case}".strip(), op_named(op).bind(*arguments, **named)


def optimizers() -> Iterator[Work]:
    for kind, dtype in [(FusedAdamW, "float32"), (FusedAdamW, "bfloat16"), (LeanAdamW, "bfloat16")]:
        param = torch.randn(2**20).to(getattr(torch, dtype)).requires_grad_()
        param.grad = torch.randn_like(param)
        yield f"{kind.__name__} {dtype}", kind([param], max_grad_norm=1.0).step
    values, bits = torch.randn(2**20), torch.randint(256, (2, 2**17), dtype=torch.uint8)
    yield bound("packbits", values)
    yield bound("unpackbits", bits[0], out=torch.empty_like(values))
    yield bound("compress_signs", values, torch.zeros_like(values), len(values))
    yield bound("average_signs", bits, torch.ones(2), out=torch.empty_like(values))


def rowwise() -> Iterator[Work]:
    x, weight, inner = halves(TOKENS, HIDDEN), halves(HIDDEN), halves(3, TOKENS, INNER)
    yield bound("layer_norm", x, weight, weight, 1e-5)
    yield bound("add_rms_norm", x.float(), weight, 1e-5, x=x)
    yield bound("rms_norm_backward", x, x, weight.float(), 1e-5, weight.float())
    yield bound("bias_gelu", x.clone(), weight.abs())
    yield bound("gated_activation", inner[0], inner[1])
    yield bound("gated_backward", *inner)
    yield bound("sigmoid_gate", torch.zeros_like(x), x)
    table = torch.randn(1, TOKENS, HEAD_DIM)
    yield bound("rotate_heads", x.view(1, TOKENS, -1, HEAD_DIM), table, table)
    slices = torch.zeros(TOKENS, dtype=torch.int64), 0, 0.0, torch.zeros(TOKENS) + 9
    yield bound("cross_entropy_forward", inner[0], *slices, torch.zeros(TOKENS))
    yield bound("cross_entropy_backward", inner[1].clone(), *slices, torch.ones(TOKENS))
    yield bound("top_k_routing", halves(TOKENS, 128), 8, True)


def attention() -> Iterator[Work]:
    query, (key, value) = halves(1, 512, HEADS, HEAD_DIM), halves(2, 1, 512, 2, HEAD_DIM)
    yield (forward := bound("attention_forward", query, key, value, 0.1))
    yield bound("attention_backward", query, query, key, value, *forward[1](), 0.1)  # type: ignore[misc]
    cache, slots = halves(2, 64, 2, 32, HEAD_DIM), torch.arange(512).int()
    rotation = {"rotary_dim": HEAD_DIM, "rotation": torch.randn(2, 512, HEAD_DIM)}
    yield bound("rotate_and_store", query[0], key[0], value[0], *cache, slots, **rotation)
    for count in (1, 128):
        places = slots[None, :64], torch.tensor([0, count]).int(), torch.tensor([2048]).int()
        yield bound("paged_attention", query[0, :count], *cache, *places, 0.1, case=f"x{count}")


def recurrent() -> Iterator[Work]:
    qkv, gates, rates = halves(TOKENS, 1536), halves(2, TOKENS, 4), torch.randn(2, 4) - 2
    starts, none = torch.tensor([0, TOKENS]).int(), torch.full((TOKENS,), -1).int()
    taps, rule = (halves(1536, 4), None, True, starts), (qkv, *gates, *rates, 4, 128, 128, starts)
    yield bound("causal_conv", qkv, *taps, none[:1], none, torch.zeros(1, 4, 1536))
    yield bound("causal_conv_backward", qkv, qkv, *taps)
    yield bound("gated_delta_rule", *rule, none[:1], none, torch.zeros(1, 4, 128, 128))
    yield bound("gated_delta_rule_backward", halves(TOKENS, 4, 128), *rule)


def products() -> Iterator[Work]:
    x, weight = halves(TOKENS, HIDDEN), halves(INNER, HIDDEN)
    for rows in (1, 8, TOKENS):
        yield bound("linear", x[:rows], weight, case=f"x{rows}")
    yield bound("linear", x.float(), weight.float(), case=f"x{TOKENS} float32")
    yield "matmul", lambda: matmul(_native.threaded(_library.best_variant()), x, weight.T, None)
    yield bound("int8_matmul", x, weight, False, True, rows=TOKENS, columns=INNER)
    routes = torch.randint(4, (TOKENS, 2)).int(), torch.rand(TOKENS, 2)
    yield bound("gated_experts", x, halves(4, 512, HIDDEN), halves(4, HIDDEN, 256), *routes)
    for format in ("int8", "int4"):
        yield (quantize := bound(f"quantize[{format}]", weight))
        stored: Any = quantize[1]()
        for rows in (1, 8, TOKENS):
            yield bound(f"linear[{format}]", x[:rows], *stored, outputs=INNER, case=f"x{rows}")
        yield bound(f"linear_backward[{format}]", halves(TOKENS, INNER), *stored, x.float())


def use(library: Path) -> None:
    _library.PATH = library
    _library.library.cache_clear()
    _native._borrow_threads.cache_clear()
    _dispatch._forget_all()


def seconds(library: Path, run: Callable[[], object]) -> float:
    use(library)
    run(), run()
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < _SECONDS:
        run()
        calls += 1
    return spent / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compilers", nargs="+", default=["clang"], help="commands, beside gcc")
    parser.add_argument("--only", default="", help="time the kernels whose names have this")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--avx2", action="store_true", help="hold ds-accel to AVX2")
    options = parser.parse_args()
    if options.avx2 and not AVX2_ONLY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2_ONLY)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        libraries = {c: Path(folder, f"{n}.so") for n, c in enumerate(["gcc", *options.compilers])}
        for compiler, library in libraries.items():
            subprocess.run(
                [sys.executable, BUILD, library], env=os.environ | {"CC": compiler}, check=True
            )
        print(ds_accel.get_accelerator("cpu").device_description(), _library.best_variant())
        print(
            f"{'':34}{'gcc, us':>9}  then the time as a multiple of that, for", *options.compilers
        )
        ratios = []
        for kind in (optimizers, rowwise, attention, recurrent, products):
            for name, run in (work for work in kind() if options.only in work[0]):
                rounds = torch.tensor(
                    [
                        [seconds(each, run) for each in libraries.values()]
                        for _ in range(options.rounds)
                    ]
                )
                ratios.append((rounds[:, 1:] / rounds[:, :1]).median(0).values.tolist())
                cells = (f"{ratio:7.2f}" for ratio in ratios[-1])
                print(f"{name:34}{rounds[:, 0].median() * 1e6:9.1f}", *cells, flush=True)
    for summary in (statistics.geometric_mean, max):
        print(f"{summary.__name__:43}", *(f"{summary(c):7.2f}" for c in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
