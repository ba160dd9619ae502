"""Binding an op's operands to an entry point.

An entry point has its op's name, and a field gets the operand, size or dtype of the same name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ds_accel.contracts import Op, op_named
from ds_cpu import _library
from ds_cpu._accelerator import computes_bf16
from ds_cpu._kernels.adam import NativeAdam, NativeLeanAdamW
from ds_cpu._native import DTYPE_CODES, Bound, Native, threaded

_Fields = dict[str, Any]
_OPTIMIZERS = {"adam": NativeAdam, "lean_adamw": NativeLeanAdamW}


def _masks(given: _Fields) -> _Fields:
    mask, first_keys = given.get("mask"), given.get("first_keys")
    return {"mask": mask, "masks": 1 if mask is None else len(mask), "first_keys": first_keys}


def _recurrent(given: _Fields) -> _Fields:
    dtypes = {f"{n}_dtype": DTYPE_CODES[given[n].dtype] for n in ("a_log", "dt_bias") if n in given}
    return {"sequences": len(given["starts"]) - 1, "slots": given.get("slots", 0), **dtypes}


def _matmul(
    a: Any, b: Any, out: Any, scales: Any, transpose_a: bool = False, transpose_b: bool = False
) -> _Fields:
    return {
        **{"a": a, "b": b, "out": out, "scales": scales, "out_dtype": DTYPE_CODES[out.dtype]},
        **{"rows": len(out), "depth": a.shape[not transpose_a], "columns": out.shape[1]},
        **{"transpose_a": transpose_a, "transpose_b": transpose_b},
    }


# The fields that are named otherwise, or that follow from the operands
_OTHER_FIELDS: dict[str, Callable[[_Fields], _Fields]] = {
    "packbits": lambda a: {"values": a["source"], "bits": a["out"], "packing": True},
    "unpackbits": lambda a: {"values": a["out"], "bits": a["source"], "packing": False},
    "compress_signs": lambda a: {"scales": a["scale"], "rows": 1, "row_bytes": len(a["bits"])},
    "average_signs": lambda a: {"values": a["out"], "scales": a["weights"], "count": 0},
    "bare_adam": lambda a: {
        **a["scalars"]._asdict(),
        "bias_correction2_rsqrt": a["scalars"].unbias2,
        "state_dtype": DTYPE_CODES[a["state_dtype"]],
    },
    "layer_norm": lambda a: {"x_dtype": DTYPE_CODES[a["x"].dtype]},
    "add_layer_norm": lambda a: {"x_dtype": a["dtype"]},
    "bias_gelu": lambda a: {"x_dtype": a["dtype"], "eps": 0},
    "linear": lambda a: {"out_dtype": a["dtype"]},
    "add_linear": lambda a: {
        f"outputs{n}": 0 if a[f"out{n}"] is None else a[f"out{n}"].shape[1] for n in (2, 3)
    },
    "linear_backward": lambda a: _matmul(a["grad"], a["codes"], a["grad_x"], a["scales"]),
    "int8_matmul": lambda a: _matmul(
        a["a"], a["b"], a["out"], None, a["transpose_a"], a["transpose_b"]
    ),
    "gated_activation": lambda a: {"input_stride": a["inner_size"]},
    "gated_experts": lambda a: (
        {"gate_up": a["gate_up_codes"], "down": a["down_codes"]} if a["bits"] else {}
    ),
    "rotate_heads": lambda a: {
        "rows": a["batch"] * a["tokens"],
        "table_rows": a["tables"] * a["tokens"],
    },
    **dict.fromkeys(("attention_forward", "attention_backward"), _masks),
    **dict.fromkeys(("varlen_attention_forward", "varlen_attention_backward"), _masks),
    **dict.fromkeys(("causal_conv", "causal_conv_backward"), _recurrent),
    **dict.fromkeys(("gated_delta_rule", "gated_delta_rule_backward"), _recurrent),
}
_ENTRIES = {
    "packbits": "bits",
    "unpackbits": "bits",
    "layer_norm": "add_layer_norm",
    "linear_backward": "int8_matmul",
    "varlen_attention_forward": "attention_forward",
    "varlen_attention_backward": "attention_backward",
}


class Kernel:
    def __init__(self, op: Op, native: Native) -> None:
        entry = "quantized_linear" if op.format and op.name == "linear" else op.name
        self._op, self._entry = op, getattr(native, _ENTRIES.get(entry, entry))
        self._other: Callable[[_Fields], _Fields] = _OTHER_FIELDS.get(op.name, lambda given: {})
        self._defers = entry == "linear" and _torch_has_matrix_units(native.variant)
        self._fixed: _Fields = {
            "bits": int((op.format or "int0").removeprefix("int")),
            "may_pair": multiplies_pairs(native.variant),
            "may_dot": bool(native.extension),
        }

    def bind(self, *operands: Any) -> Bound:
        if self._defers and len(x := operands[0]) >= 32 and x.dtype == torch.bfloat16:
            return functools.partial(torch.mm, x, operands[1].t(), out=operands[2])
        return self.bind_invariant(*operands)

    def bind_invariant(self, *operands: Any) -> Bound:
        given = self._fixed | self._op.by_name(*operands)
        given["dtype"] = DTYPE_CODES[given["dtype"]]
        given["is_gelu"] = given.get("activation") == "gelu_tanh"
        bound: Bound = self._entry(**given | self._other(given))
        return bound

    def __call__(self, *operands: Any) -> None:
        self.bind(*operands)()


def load(op: str, format: str | None, variant: str) -> Any:
    if op in _OPTIMIZERS:
        return functools.partial(_OPTIMIZERS[op], threaded(variant))
    return Kernel(op_named(f"{op}[{format}]" if format else op), threaded(variant))


def multiplies_pairs(variant: str) -> bool:
    """Whether kernels may use AVX512-BF16. What caps torch's instruction set caps this too."""
    return variant == "avx512" and _has("avx512_bf16")


def _torch_has_matrix_units(variant: str) -> bool:
    """With AMX or Arm's bf16, torch's product outruns ours once it is not bound by memory."""
    return variant == _library.runnable_variants()[-1] and (_has("amx_bf16") or _has("bf16"))


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature)) and computes_bf16()
