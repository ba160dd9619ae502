"""What the checks report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Cases = Mapping[str, Callable[[torch.device, torch.dtype], None]]
Status = Literal["passed", "failed", "declined", "not run"]


class ContractError(Exception):
    """A check's finding. Unlike an assertion, `python -O` does not remove it."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ContractError(problem)


def require_close(ours: Tensor, exact: Tensor, what: str, slack: float = 1e-5) -> None:
    """Within one rounding to our dtype, plus `slack` of the largest exact value."""
    require(ours.shape == exact.shape, f"{what} has shape {tuple(ours.shape)}")
    exact = exact.detach().cpu().double()
    error = (ours.cpu().double() - exact).abs()
    allowed = exact.abs() * torch.finfo(ours.dtype).eps * 0.51 + slack * exact.abs().max()
    allowed += torch.finfo(ours.dtype).smallest_normal * torch.finfo(ours.dtype).eps
    require((error <= allowed).all(), f"{what} is wrong by up to {float(error.max()):.3g}")


@dataclass(frozen=True)
class Result:
    plugin: str
    subject: str  # "packaging", a device, or an op with its kernel and dtype
    check: str
    status: Status
    where: Literal["hardware", "simulated"]
    detail: str = ""


@dataclass(frozen=True)
class Report:
    results: list[Result]

    def problems(self) -> list[str]:
        """Empty if the plugins conform. Having exercised no device and no kernel is a problem."""
        found = [
            f"{result.plugin}: {result.subject}: {result.check}: {result.detail}"
            for result in self.results
            if result.status == "failed"
        ]
        exercised = [r for r in self.results if r.subject != "packaging"] or self.results
        if not any(result.status in ("passed", "failed") for result in exercised):
            reasons = "; ".join(dict.fromkeys(result.detail for result in exercised))
            found.append(f"nothing was run: {reasons or 'no plugin is installed'}")
        return found
