"""`torch.acme`. A process drives one card, which torch calls acme:0."""

import contextlib
import os

import torch

from ds_accel.host import HostAccelerator, HostEvent, HostStream

_host = HostAccelerator("host", "cpu")

current_stream = default_stream = _host.current_stream
manual_seed = manual_seed_all = _host.manual_seed
initial_seed = _host.initial_seed
get_rng_state, set_rng_state = _host.get_rng_state, _host.set_rng_state
memory_allocated = memory_reserved = _host.memory_allocated
max_memory_allocated = max_memory_reserved = _host.max_memory_allocated
reset_peak_memory_stats = _host.reset_peak_memory_stats


class Stream(HostStream):
    def __init__(self, device: object = None, priority: int = 0) -> None:
        pass


class Event(HostEvent):
    def __init__(self, enable_timing: bool = False) -> None:
        super().__init__()


def stream(stream: Stream) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return len([card for card in os.environ.get("ACME_CARDS", "").split(",") if card])


def current_device() -> int:
    return 0


def set_device(index: int) -> None:
    pass


def synchronize(index: int | None = None) -> None:
    pass


def mem_get_info(index: int | None = None) -> tuple[int, int]:
    return _host.available_memory(), _host.total_memory()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
