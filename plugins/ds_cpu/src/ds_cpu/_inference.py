"""The native inference kernels. Each packs one structure of inference.h.

A decoded token makes a few hundred of these calls, so they do as little in Python as they can.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from ds_cpu import _library
from ds_cpu._accelerator import computes_bf16
from ds_cpu._native import DTYPE_CODES, function

Kernel = Callable[..., None]

_ROWS, _SPLIT = struct.Struct("9qd").pack, struct.Struct("12q").pack
_SOFTMAX, _ATTEND = struct.Struct("7qd").pack, struct.Struct("11qd").pack
_LINEAR = struct.Struct("8q").pack
_WORTH_THREADS = 16384  # elements
_TOKENS = 128  # DS_TOKENS


def _launcher(name: str, variant: str) -> Callable[[bytes, int, int], None]:
    kernels, native = _library.kernels(variant), function(f"ds_{name}", 4)

    def launch(arguments: bytes, rows: int, width: int) -> None:
        threads = torch.get_num_threads() if rows * width >= _WORTH_THREADS else 1
        native(kernels, arguments, rows, threads)

    return launch


def layer_norm(variant: str) -> Kernel:
    launch = _launcher("add_and_norm", variant)

    def run(x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        (rows, width), dtypes = x.shape, (DTYPE_CODES[out.dtype], DTYPE_CODES[x.dtype])
        scaling = weight.data_ptr(), bias.data_ptr(), out.data_ptr()
        launch(_ROWS(x.data_ptr(), 0, 0, *scaling, *dtypes, width, eps), rows, width)

    return run


def add_layer_norm(variant: str) -> Kernel:
    launch = _launcher("add_and_norm", variant)

    def run(
        x: Tensor,
        x_bias: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
    ) -> None:
        (rows, width), dtype = x.shape, DTYPE_CODES[x.dtype]
        summands = x.data_ptr(), x_bias.data_ptr(), residual.data_ptr()
        scaling = weight.data_ptr(), bias.data_ptr(), out.data_ptr()
        launch(_ROWS(*summands, *scaling, dtype, dtype, width, eps), rows, width)

    return run


def bias_residual(variant: str) -> Kernel:
    launch = _launcher("add_and_norm", variant)

    def run(x: Tensor, bias: Tensor, residual: Tensor) -> None:
        (rows, width), dtype = x.shape, DTYPE_CODES[x.dtype]
        summands = x.data_ptr(), bias.data_ptr(), residual.data_ptr()
        launch(_ROWS(*summands, 0, 0, 0, dtype, dtype, width, 0), rows, width)

    return run


def bias_gelu(variant: str) -> Kernel:
    launch = _launcher("bias_gelu", variant)

    def run(x: Tensor, bias: Tensor) -> None:
        (rows, width), dtype = x.shape, DTYPE_CODES[x.dtype]
        launch(
            _ROWS(x.data_ptr(), bias.data_ptr(), 0, 0, 0, 0, dtype, dtype, width, 0), rows, width
        )

    return run


def split_qkv(variant: str) -> Kernel:
    launch = _launcher("split_qkv", variant)

    def run(
        qkv: Tensor,
        bias: Tensor,
        interleaved: bool,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        start: int,
    ) -> None:
        batch, heads, tokens, width = query.shape
        tensors = (
            qkv.data_ptr(),
            bias.data_ptr(),
            query.data_ptr(),
            keys.data_ptr(),
            values.data_ptr(),
        )
        sizes = heads, tokens, width, keys.shape[2], start
        arguments = _SPLIT(*tensors, DTYPE_CODES[qkv.dtype], interleaved, *sizes)
        launch(arguments, batch * heads * tokens, 3 * width)

    return run


def masked_softmax(variant: str) -> Kernel:
    launch = _launcher("masked_softmax", variant)

    def run(scores: Tensor, scale: float, slopes: Tensor, positions: Tensor) -> None:
        batch, heads, queries, length = scores.shape
        biases = slopes.data_ptr(), positions.data_ptr(), heads, length, scale
        arguments = _SOFTMAX(scores.data_ptr(), DTYPE_CODES[scores.dtype], queries, *biases)
        launch(arguments, batch * heads * queries, length)

    return run


def attend(variant: str) -> Kernel:
    launch = _launcher("attend", variant)

    def run(
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        slopes: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        (batch, heads, capacity, width), length = keys.shape, positions.shape[1]
        tensors = query.data_ptr(), keys.data_ptr(), values.data_ptr(), out.data_ptr()
        biases = slopes.data_ptr(), positions.data_ptr(), heads, length, scale
        arguments = _ATTEND(*tensors, DTYPE_CODES[query.dtype], width, capacity, *biases)
        launch(arguments, batch * heads, length * width)

    return run


def linear(variant: str) -> Kernel:
    kernels, native = _library.kernels(variant), function("ds_linear", 3)
    # With bf16 instructions, torch's product outruns any in fp32 once it is not bound by memory.
    torch_is_faster = variant == _library.runnable_variants()[-1] and computes_bf16()

    def run(x: Tensor, weight: Tensor, out: Tensor) -> None:
        rows, inputs = x.shape
        if torch_is_faster and rows >= 32 and x.dtype == torch.bfloat16:
            torch.mm(x, weight.t(), out=out)
            return
        scratch = x.new_empty(min(_TOKENS, rows + -rows % 32) * inputs, dtype=torch.float32)
        tensors = x.data_ptr(), weight.data_ptr(), out.data_ptr(), scratch.data_ptr()
        arguments = _LINEAR(*tensors, DTYPE_CODES[x.dtype], rows, out.shape[1], inputs)
        native(kernels, arguments, torch.get_num_threads())

    return run
