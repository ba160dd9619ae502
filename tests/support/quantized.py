"""An independent reading of the formats in docs/quantization.md, and models made with it."""

import contextlib
import copy

import numpy as np
import torch
from scipy.linalg import hadamard

from ds_accel import ops

FORMATS = ("int8", "int4")
_PRODUCTS = ("linear", "add_linear", "linear_backward", "gated_experts")
PRODUCTS = [f"{op}[{format}]" for op in _PRODUCTS for format in FORMATS]


@contextlib.contextmanager
def pinned(kernel, **options):
    with contextlib.ExitStack() as pins:
        for op in PRODUCTS:
            pins.enter_context(ops.pin(op, kernel, **options))
        yield


def decoded(codes, scales, outputs, inputs):
    codes, words = codes.cpu().numpy(), scales.cpu().numpy().view(np.uint16).astype(np.int64)
    row, group, k = np.ogrid[:outputs, : codes.shape[1], :32]
    word = words[row // 16, group, row % 16]
    if codes.shape[2] == 8:
        code, zero = codes[row // 16, group, k // 4, row % 16, k % 4], 128.0
        scale = (1 + word % 128 / 128) * 2.0 ** (word // 128 - 127)
    else:
        code = codes[row // 16, group, k % 16 // 4, row % 16, k % 4] >> (k // 16 * 4) & 15
        scale, zero = (1 + word // 64 % 16 / 16) * 2.0 ** (word // 1024 - 40), word % 64 / 4
    weights = scale * (code - zero) @ hadamard(32)
    return torch.tensor(weights.reshape(outputs, -1)[:, :inputs])


def with_weights_of(quantized, plain):
    """A copy of the plain model, whose float matrices have the quantized one's values."""
    plain = copy.deepcopy(plain)
    for path, module in quantized.named_modules():
        for name in getattr(module, "layouts", ()):
            parts = []
            for matrix in module.matrices(name):
                codes, scales = matrix.codes, matrix.scales
                if codes.ndim == 5:
                    codes, scales = codes[None], scales[None]
                sizes = matrix.outputs, matrix.inputs
                each = [decoded(*pair, *sizes) for pair in zip(codes, scales, strict=True)]
                parts.append(torch.stack(each))
            target, rows = plain.get_submodule(path), torch.cat(parts, 1)
            rows = rows.mT if type(target).__name__ == "Conv1D" else rows
            getattr(target, name).data.copy_(rows.view_as(getattr(target, name)))
    return plain
