"""What the checks report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "declined", "not run"]


class ContractError(Exception):
    """A check's finding. Unlike an assertion, `python -O` does not remove it."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ContractError(problem)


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
