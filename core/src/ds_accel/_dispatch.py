"""Picking the kernel for a call: ranked offers, then the op's reference."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ds_accel._discovery import REFERENCE, Plugin, label, registry
from ds_accel._foreign import PLUGIN_FAULTS, describe, load
from ds_accel.errors import ConfigurationError, FallbackWarning, KernelError, PluginWarning
from ds_accel.offers import KernelOffer, OpOffer, Request

if TYPE_CHECKING:
    from ds_accel.contracts import Op

PIN_VARIABLE = "DS_ACCEL_KERNELS"

_pins: dict[str, tuple[str | None, bool]] = {}  # the kernel, and whether it takes host tensors
_wrappers: list[Callable[[Op, str, Any], Any]] = []
selectors: weakref.WeakSet[Selector] = weakref.WeakSet()


@dataclass(frozen=True)
class Verdict:
    """How one kernel fared: selected, outranked, passed over, declined, absent or broken."""

    kernel: str
    outcome: str
    reason: str = ""
    implementation: Any = None


class Selector:
    """One op's kernels. A choice is made once for each device and dtypes, then looked up."""

    def __init__(self, op: Op) -> None:
        self.op, self.label = op, label(op.name, op.format)
        self.generation = 0  # moves whenever earlier choices stop being valid
        self._chosen: dict[tuple[object, ...], tuple[str, Any]] = {}
        self._served: dict[tuple[object, ...], bool] = {}
        self._warned: set[object] = set()
        selectors.add(self)

    def select(self, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> tuple[str, Any]:
        key = (device, dtypes)
        choice = self._chosen.get(key)
        if choice is None:
            choice = self._chosen[key] = self._choose(Request(device, dtypes, self.op.format))
        return choice

    def has_kernel(self, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> bool:
        """A broken kernel counts, so that the call goes on to report it."""
        if (device, dtypes) not in self._served:
            *offered, _ = self.judge(Request(device, dtypes, self.op.format))
            self._served[device, dtypes] = self._pin()[0] is not None or any(
                verdict.outcome in ("selected", "broken") for verdict in offered
            )
        return self._served[device, dtypes]

    def dtypes_with(self, dtype: torch.dtype) -> tuple[Any, ...]:
        """`dtype` as the op's first dtype, and as each other that may be it."""
        first, *others = self.op.dtypes
        choices = map(self.op.dtypes.__getitem__, others)
        return dtype, *(dtype if dtype in may or first in may else may[0] for may in choices)

    def offers(self) -> list[KernelOffer]:
        return _offers_for(self.label)

    def judge(self, request: Request) -> list[Verdict]:
        """A verdict for each kernel of the request's device type, best first."""
        pinned, simulates = self._pin()
        verdicts: list[Verdict] = []
        winner = None
        for offer in [*self.offers(), None]:
            simulated = simulates and offer and offer.name == pinned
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
                verdict = Verdict(name, "selected", "plain torch", self.op.reference)
            if verdict.outcome == "selected":
                winner = offer
            verdicts.append(verdict)
        return verdicts

    def check_declared(self) -> None:
        if declared(self.label) is not self.op:
            owner, _ = registry().contracts[self.label]
            raise ConfigurationError(f"{owner.distribution} has another op named {self.label!r}")

    def forget(self) -> None:
        self.generation += 1
        self._chosen.clear()
        self._served.clear()

    def _pin(self) -> tuple[str | None, bool]:
        kernel, simulated = _pins.get(self.label, (None, False))
        return kernel or pins_from_environment().get(self.label), simulated

    def _choose(self, request: Request) -> tuple[str, Any]:
        self.check_declared()  # or the kernels would not fit it
        verdicts = self.judge(request)
        winner = next((v for v in verdicts if v.outcome == "selected"), None)
        pinned, _ = self._pin()
        if winner is None:
            reason = next((v.reason for v in verdicts if v.kernel == pinned), "")
            raise KernelError(
                f"the pinned {self.label} kernel {pinned!r} cannot serve {request}: "
                f"{reason or 'it is for another device'}"
            )
        losers = verdicts[: verdicts.index(winner)]
        for loser in losers:
            if loser.outcome == "broken":
                message = f"the {self.label} kernel {loser.kernel!r} is broken: {loser.reason}"
                self._warn_once(loser.kernel, message, PluginWarning)
        if winner.kernel == REFERENCE and pinned is None and not self.op.tuned_reference:
            why = "; ".join(f"{v.kernel}: {v.reason}" for v in losers) or "no plugin has a kernel"
            message = f"{self.op.name} for {request} runs on the slow reference ({why})"
            self._warn_once((request.device.type,), message, FallbackWarning)
        kernel = winner.implementation
        return winner.kernel, _wrappers[-1](self.op, winner.kernel, kernel) if _wrappers else kernel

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


@functools.cache
def declared(name: str) -> Op:
    from ds_accel.contracts import Op

    plugin, offer = _offer_of(name)
    try:
        op = load(offer.load)
        if not isinstance(op, Op) or (op.name, op.format) != (offer.name, offer.format):
            raise TypeError(f"its loader gave {op!r}")
    except PLUGIN_FAULTS as error:
        what = f"the op {name!r} of {plugin.distribution}"
        raise ConfigurationError(f"{what} failed to load: {describe(error)}") from error
    return op


def _offer_of(name: str) -> tuple[Plugin, OpOffer]:
    if name not in (contracts := registry().contracts):
        known = f"plugins declare these in ds_contracts(): {', '.join(contracts)}"
        raise ConfigurationError(
            "; ".join([f"no op is named {name!r}", known, *registry().exclusions()])
        )
    return contracts[name]


def _offers_for(op: str) -> list[KernelOffer]:
    found = [
        o for plugin in registry().active for o in plugin.kernels if label(o.op, o.format) == op
    ]
    return sorted(found, key=lambda offer: (-offer.priority, offer.name))


def _check_pin(op: str, kernel: str) -> None:
    _offer_of(op)
    names = [*(offer.name for offer in _offers_for(op)), REFERENCE]
    if kernel not in names:
        raise ConfigurationError(
            f"{op} has no kernel named {kernel!r}; installed: {', '.join(names)}"
        )


def pins_from_environment() -> dict[str, str]:
    pins = {}
    for entry in filter(str.strip, os.environ.get(PIN_VARIABLE, "").split(",")):
        op, equals, kernel = (part.strip() for part in entry.partition("="))
        if not equals:
            raise ConfigurationError(f"{PIN_VARIABLE} takes op=kernel pairs, not {entry!r}")
        _check_pin(op, kernel)
        pins[op] = kernel
    return pins


@contextlib.contextmanager
def pin(op: str, kernel: str, *, simulate: bool = False) -> Iterator[None]:
    """Within the context, in every thread, `op` runs on this kernel or raises `KernelError`.

    With `simulate`, it is offered host tensors whatever its device: for interpreters and tests.
    """
    _check_pin(op, kernel)
    previous = _pins.get(op, (None, False))
    _repin(op, (kernel, simulate))
    try:
        yield
    finally:
        _repin(op, previous)


def _repin(op: str, setting: tuple[str | None, bool]) -> None:
    _pins[op] = setting
    for selector in list(selectors):
        if selector.label == op:
            selector.forget()


@contextlib.contextmanager
def wrapping(wrap: Callable[[Op, str, Any], Any]) -> Iterator[None]:
    """Within the context, calls go to `wrap(op, kernel_name, kernel)` in place of the kernel."""
    _wrappers.append(wrap)
    try:
        _forget_all()
        yield
    finally:
        _wrappers.pop()
        _forget_all()


def _forget_all() -> None:
    for selector in list(selectors):
        selector.forget()


def kernel_for(op: str, device: torch.device | str, dtype: torch.dtype) -> Any:
    """The serving kernel itself, for a caller that meets the op's contract without its checks."""
    return _select(op, device, dtype)[1]


def selected_kernel(op: str, device: torch.device | str, dtype: torch.dtype) -> str:
    """The name of the kernel that serves `op` for tensors of this device and dtype."""
    return _select(op, device, dtype)[0]


def _select(op: str, device: torch.device | str, dtype: torch.dtype) -> tuple[str, Any]:
    found = declared(op)
    return found.select(torch.device(device), *found.selector.dtypes_with(dtype))
