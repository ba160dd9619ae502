"""Launches the ops that take each row by itself. `linear` is left to torch, which has cuBLAS."""

from __future__ import annotations

from typing import Any

from triton import cdiv

from ds_cuda._kernels import activation, bits, cross_entropy, rms_norm, rowwise, training
from ds_cuda._kernels.bare_adam import bare_adam as adam_kernel
from ds_cuda._launch import BLOCK, Given, by_name, launch, whole_rows

BYTES_PER_PROGRAM = 512
_NORM_PROGRAMS = 1024  # enough to fill any GPU; each writes a row of partial sums
_NORM_ROWS = 4  # the fewest for each program


def _in_blocks(kernel: Any, a: Given, size: int, **others: Any) -> None:
    launch(kernel, (a.rows, cdiv(size, BLOCK)), a, BLOCK=BLOCK, **others)


@by_name("layer_norm")
def layer_norm(a: Given) -> None:
    shape = whole_rows(a.hidden_size)
    launch(rowwise.layer_norm, (a.rows,), a, x_bias=None, residual=None, X_DTYPE=a.x.dtype, **shape)


@by_name("add_layer_norm")
def add_layer_norm(a: Given) -> None:
    launch(rowwise.layer_norm, (a.rows,), a, X_DTYPE=a.dtype, **whole_rows(a.hidden_size))


@by_name("bias_gelu")
def bias_gelu(a: Given) -> None:
    _in_blocks(rowwise.bias_gelu, a, a.hidden_size)


@by_name("add_rms_norm")
def add_rms_norm(a: Given) -> None:
    launch(rms_norm.add_rms_norm, (a.rows,), a, **whole_rows(a.hidden_size))


@by_name("rms_norm_backward")
def rms_norm_backward(a: Given) -> None:
    programs = min(_NORM_PROGRAMS, cdiv(a.rows, _NORM_ROWS))
    a.partials = None if a.grad_weight is None else a.weight.new_empty(programs, a.hidden_size)
    launch(training.rms_norm_backward, (programs,), a, **whole_rows(a.hidden_size))
    if a.partials is not None:
        a.grad_weight.add_(a.partials.sum(0))


@by_name("gated_activation")
def gated_activation(a: Given) -> None:
    _in_blocks(activation.gated_activation, a, a.inner_size)


@by_name("sigmoid_gate")
def sigmoid_gate(a: Given) -> None:
    _in_blocks(activation.sigmoid_gate, a, a.size, BY_ROW=a.gates == 1)


@by_name("gated_backward")
def gated_backward(a: Given) -> None:
    _in_blocks(training.gated_backward, a, a.inner_size)


@by_name("rotate_heads")
def rotate_heads(a: Given) -> None:
    a.rows, a.width = a.batch * a.tokens, a.heads * a.head_dim
    _in_blocks(training.rotate_heads, a, a.width, tokens=a.tables * a.tokens)


@by_name("cross_entropy_forward")
def cross_entropy_forward(a: Given) -> None:
    launch(cross_entropy.cross_entropy_forward, (a.rows,), a, CAPPED=a.softcap > 0, BLOCK=BLOCK)


@by_name("cross_entropy_backward")
def cross_entropy_backward(a: Given) -> None:
    _in_blocks(cross_entropy.cross_entropy_backward, a, a.columns, CAPPED=a.softcap > 0)


@by_name("packbits")
def packbits(a: Given) -> None:
    grid = (cdiv(len(a.out), BYTES_PER_PROGRAM),)
    launch(bits.packbits, grid, a, values=a.source, bits=a.out, BYTES=BYTES_PER_PROGRAM)


@by_name("unpackbits")
def unpackbits(a: Given) -> None:
    grid = (cdiv(len(a.source), BYTES_PER_PROGRAM),)
    launch(bits.unpackbits, grid, a, values=a.out, bits=a.source, BYTES=BYTES_PER_PROGRAM)


@by_name("bare_adam")
def bare_adam(a: Given) -> None:
    numbers = {name: float(value) for name, value in a.scalars._asdict().items()}
    launch(adam_kernel, (cdiv(a.count, BLOCK),), a, **numbers, BLOCK=BLOCK)
