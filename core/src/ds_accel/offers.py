"""What plugins return from hooks: light descriptions whose heavy parts load on demand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

Loader = str | Callable[[], Any]
"""A `"module:attribute"` path to an object, or a function that returns the object."""


@dataclass(frozen=True)
class Probe:
    """Whether something can be used here, and why. Probing must create no device context."""

    state: Literal["ready", "absent", "broken"]
    reason: str

    @classmethod
    def ready(cls, reason: str = "") -> Probe:
        return cls("ready", reason)

    @classmethod
    def absent(cls, reason: str) -> Probe:
        """The hardware is not here, so the next choice is taken."""
        return cls("absent", reason)

    @classmethod
    def broken(cls, reason: str) -> Probe:
        """The hardware is here but cannot be used, which the user must hear about."""
        return cls("broken", reason)


@dataclass(frozen=True)
class Request:
    """The call that a kernel is asked to serve. The op's contract gives the order of `dtypes`."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    format: str | None = None  # how the operands are stored, if not as plain tensors

    def only_common_floats(self) -> str | None:
        """An `accepts` for kernels that serve float32, bfloat16 and float16."""
        for dtype in map(str, self.dtypes):
            if dtype not in ("torch.float32", "torch.bfloat16", "torch.float16"):
                return f"it has no {dtype} code"
        return None

    def __str__(self) -> str:
        names = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        stored = f" in format {self.format}" if self.format else ""
        return f"{'/'.join(names)}{stored} on {self.device}"


def _check_fields(offer: object, **kinds: Any) -> None:
    for field, kind in kinds.items():
        value = getattr(offer, field)
        if not isinstance(value, kind) or value == "":
            raise TypeError(f"{type(offer).__name__}.{field} cannot be {value!r}")


@dataclass(frozen=True, kw_only=True)
class DeviceOffer:
    """A device. `load` gives an `Accelerator` class, which is called with name and device type."""

    name: str
    device_type: str
    probe: Callable[[], Probe]
    load: Loader = "ds_accel.accelerator:Accelerator"
    priority: int = 50

    def __post_init__(self) -> None:
        _check_fields(self, name=str, device_type=str, priority=int, probe=Callable)


@dataclass(frozen=True, kw_only=True)
class OpOffer:
    """An op, or one storage format of it. `load` gives the `Op` of this name and format."""

    name: str
    load: Loader
    format: str | None = None

    def __post_init__(self) -> None:
        _check_fields(self, name=str, format=str | None)


def _accept_all(request: Request) -> str | None:
    return None


@dataclass(frozen=True, kw_only=True)
class KernelOffer:
    """A kernel for one op. `accepts` returns None, or a sentence that says why it declines.

    It is asked to serve only its own storage `format`, which by default is plain tensors.
    """

    op: str
    name: str
    device_type: str
    load: Loader
    priority: int = 50
    probe: Callable[[], Probe] = Probe.ready
    accepts: Callable[[Request], str | None] = _accept_all
    format: str | None = None

    def __post_init__(self) -> None:
        _check_fields(self, op=str, name=str, device_type=str, priority=int, probe=Callable)
        _check_fields(self, format=str | None)


@dataclass(frozen=True, kw_only=True)
class Command:
    """A subcommand. `load` gives a function from the remaining arguments to an exit status.

    `samples` gives a function that yields `conformance.Job`s, the most typical one first. It takes
    a scratch folder, a model's name or None, and whether they must be tiny, for an interpreter.
    """

    name: str
    help: str
    load: Loader
    samples: Loader | None = None

    def __post_init__(self) -> None:
        _check_fields(self, name=str, help=str)
