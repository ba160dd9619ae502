"""A new op. Programs call `soft_cap(logits, 30.0)`."""

import numpy
import torch
from torch import Tensor

from ds_accel.conformance import Case
from ds_accel.contracts import Input, Op, Output, Scalar


def reference(x: Tensor, cap: float, out: Tensor) -> None:
    """Squeeze `x` smoothly into (-cap, cap)."""
    out.copy_(cap * torch.tanh(x.float() / cap))


def kernel(x: Tensor, cap: float, out: Tensor) -> None:
    out.copy_(torch.from_numpy(cap * numpy.tanh(x.float().numpy() / cap)))


soft_cap = Op(
    "soft_cap",
    reference,
    {"x": Input("*count"), "cap": Scalar(float), "out": Output("*count")},
    requires={"cap > 0": "cap must be positive, not {cap}"},
    cases={
        "odd length": Case(count=1003, cap=2.0),
        "extremes": Case(x=torch.tensor([-torch.inf, -0.0, 6e4, torch.nan]), cap=30.0),
    },
)
