"""Picking the kernel for a call: ranked offers, then the op's reference."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from ds_accel._discovery import REFERENCE, registry
from ds_accel._foreign import PLUGIN_FAULTS, describe, load
from ds_accel.errors import ConfigurationError, FallbackWarning, KernelError, PluginWarning
from ds_accel.offers import KernelOffer, Request

PIN_VARIABLE = "DS_ACCEL_KERNELS"

_Kernel = TypeVar("_Kernel")

OPS: dict[str, Op[Any]] = {}


@dataclass(frozen=True)
class Verdict:
    """How one kernel fared: selected, outranked, passed over, declined, absent or broken."""

    kernel: str
    outcome: str
    reason: str = ""
    implementation: Any = None


class Op(Generic[_Kernel]):
    """One op's kernels. A choice is made once for each device and dtypes, then looked up."""

    def __init__(
        self, name: str, reference: _Kernel, dtype_count: int = 1, tuned_reference: bool = False
    ) -> None:
        self.name = name
        self.tuned_reference = tuned_reference  # made of tuned parts, so no cause to warn
        self.reference = reference
        self.dtype_count = dtype_count
        self.pinned: str | None = None
        self.simulated = False  # whether the pinned kernel takes host tensors
        self.generation = 0  # moves whenever earlier choices stop being valid
        self._chosen: dict[tuple[object, ...], tuple[str, _Kernel]] = {}
        self._warned: set[object] = set()
        OPS[name] = self

    def select(self, device: torch.device, *dtypes: torch.dtype) -> tuple[str, _Kernel]:
        """The winning kernel's name and implementation."""
        key = (device, dtypes)
        choice = self._chosen.get(key)
        if choice is None:
            choice = self._chosen[key] = self._choose(Request(device, dtypes))
        return choice

    def offers(self) -> list[KernelOffer]:
        found = [o for plugin in registry().active for o in plugin.kernels if o.op == self.name]
        return sorted(found, key=lambda offer: (-offer.priority, offer.name))

    def judge(self, request: Request) -> list[Verdict]:
        """A verdict for each kernel of the request's device type, best first."""
        pinned = self._pin()
        verdicts: list[Verdict] = []
        winner = None
        for offer in [*self.offers(), None]:
            simulated = self.simulated and offer and offer.name == pinned
            if offer and request.device.type != ("cpu" if simulated else offer.device_type):
                continue
            name = offer.name if offer else REFERENCE
            if pinned not in (None, name):
                verdict = Verdict(name, "passed over", f"{pinned} is pinned")
            elif offer:
                verdict = _try_offer(offer, request, winner)
            elif winner:
                verdict = Verdict(name, "outranked", "the reference ranks last")
            else:
                verdict = Verdict(name, "selected", "plain torch", self.reference)
            if verdict.outcome == "selected":
                winner = offer
            verdicts.append(verdict)
        return verdicts

    def repin(self, kernel: str | None, simulated: bool = False) -> None:
        self.pinned, self.simulated = kernel, simulated
        self.generation += 1
        self._chosen.clear()

    def check_name(self, kernel: str) -> None:
        names = [*(offer.name for offer in self.offers()), REFERENCE]
        if kernel not in names:
            raise ConfigurationError(
                f"{self.name} has no kernel named {kernel!r}; installed: {', '.join(names)}"
            )

    def _pin(self) -> str | None:
        return self.pinned or _pins_from_environment().get(self.name)

    def _choose(self, request: Request) -> tuple[str, _Kernel]:
        verdicts = self.judge(request)
        winner = next((v for v in verdicts if v.outcome == "selected"), None)
        pinned = self._pin()
        if winner is None:
            reason = next((v.reason for v in verdicts if v.kernel == pinned), "")
            raise KernelError(
                f"the pinned {self.name} kernel {pinned!r} cannot serve {request}: "
                f"{reason or 'it is for another device'}"
            )
        losers = verdicts[: verdicts.index(winner)]
        for loser in losers:
            if loser.outcome == "broken":
                message = f"the {self.name} kernel {loser.kernel!r} is broken: {loser.reason}"
                self._warn_once(loser.kernel, message, PluginWarning)
        if winner.kernel == REFERENCE and pinned is None and not self.tuned_reference:
            why = "; ".join(f"{v.kernel}: {v.reason}" for v in losers) or "no plugin has a kernel"
            message = f"{self.name} for {request} runs on the slow reference ({why})"
            self._warn_once((request.device.type,), message, FallbackWarning)
        return winner.kernel, winner.implementation

    def _warn_once(self, key: object, message: str, category: type[Warning]) -> None:
        if key not in self._warned:
            warnings.warn(message, category, stacklevel=2)
            self._warned.add(key)


def _try_offer(offer: KernelOffer, request: Request, winner: KernelOffer | None) -> Verdict:
    try:
        probe = offer.probe()
        if probe.state != "ready":
            return Verdict(offer.name, probe.state, str(probe.reason))
        refusal: object = offer.accepts(request)
        if isinstance(refusal, str):
            return Verdict(offer.name, "declined", refusal)
        if refusal is not None:
            raise TypeError(f"accepts() returned {refusal!r}, not None or a reason")
        if winner:
            rank = f"priority {offer.priority} against {winner.priority} for {winner.name}"
            return Verdict(offer.name, "outranked", rank)
        return Verdict(offer.name, "selected", str(probe.reason), load(offer.load))
    except ConfigurationError:
        raise
    except PLUGIN_FAULTS as error:
        return Verdict(offer.name, "broken", describe(error))


def _op_named(name: str) -> Op[Any]:
    if name not in OPS:
        raise ConfigurationError(f"no op is named {name!r}; the ops are {', '.join(OPS)}")
    return OPS[name]


def _pins_from_environment() -> dict[str, str]:
    pins = {}
    for entry in filter(str.strip, os.environ.get(PIN_VARIABLE, "").split(",")):
        op, equals, kernel = (part.strip() for part in entry.partition("="))
        if not equals:
            raise ConfigurationError(f"{PIN_VARIABLE} takes op=kernel pairs, not {entry!r}")
        _op_named(op).check_name(kernel)
        pins[op] = kernel
    return pins


@contextlib.contextmanager
def pin(op: str, kernel: str, *, simulate: bool = False) -> Iterator[None]:
    """Within the context, in every thread, `op` runs on this kernel or raises `KernelError`.

    With `simulate`, it is offered host tensors whatever its device: for interpreters and tests.
    """
    found = _op_named(op)
    found.check_name(kernel)
    previous = found.pinned, found.simulated
    found.repin(kernel, simulate)
    try:
        yield
    finally:
        found.repin(*previous)


def kernel_for(op: str, device: torch.device, dtype: torch.dtype) -> Any:
    """The serving kernel itself, for a caller that meets the op's contract without its checks."""
    found = _op_named(op)
    return found.select(device, *[dtype] * found.dtype_count)[1]


def selected_kernel(op: str, device: torch.device | str, dtype: torch.dtype) -> str:
    """The name of the kernel that serves `op` for tensors of this device and dtype."""
    found = _op_named(op)
    return found.select(torch.device(device), *[dtype] * found.dtype_count)[0]
