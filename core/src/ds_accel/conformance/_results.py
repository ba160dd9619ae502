"""What the checks report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Status = Literal["passed", "failed", "declined", "not run"]
NO_SUCH_OP = "no installed plugin declares this op"


class ContractError(Exception):
    """A check's finding. Unlike an assertion, `python -O` does not remove it."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ContractError(problem)


def require_close(ours: Tensor, exact: Tensor, what: str, slack: float = 1e-5) -> None:
    """Within one rounding to our dtype, plus `slack` of the largest exact value."""
    require(ours.shape == exact.shape, f"{what} has shape {tuple(ours.shape)}")
    exact, info = exact.detach().cpu().double(), torch.finfo(ours.dtype)
    is_nearest = torch.isclose(ours.cpu(), exact.to(ours.dtype), 0, 0, equal_nan=True)
    error = (ours.cpu().double() - exact).abs().masked_fill_(is_nearest, 0)
    size = exact.nan_to_num(0, 0, 0).abs()
    if error.numel():
        allowed = size * info.eps * 0.51 + slack * size.max() + info.smallest_normal * info.eps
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
        if not self.ran_something():
            reasons = "; ".join(dict.fromkeys(result.detail for result in self._expected()))
            found.append(f"nothing was run: {reasons or 'no plugin is installed'}")
        return found

    def ran_something(self) -> bool:
        return any(result.status in ("passed", "failed") for result in self._expected())

    def _expected(self) -> list[Result]:
        own = [r for r in self.results if r.subject != "packaging" and r.detail != NO_SUCH_OP]
        return own or self.results
