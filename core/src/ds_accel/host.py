"""The plain host accelerator, which makes the core work on any machine."""

from __future__ import annotations

import contextlib
import os
import platform
import resource
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ds_accel.accelerator import Accelerator
from ds_accel.errors import DeviceError


class HostEvent:
    """Host work is done when its call returns, so an event is only a clock reading."""

    def __init__(self) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: HostEvent) -> float:
        """Milliseconds, as torch's events give."""
        if self._recorded_at is None or end._recorded_at is None:
            raise DeviceError("both events must be recorded before elapsed_time")
        return (end._recorded_at - self._recorded_at) * 1000


class HostStream:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def record_event(self, event: HostEvent | None = None) -> HostEvent:
        event = event or HostEvent()
        event.record()
        return event


_THE_STREAM = HostStream()


def _proc_bytes(path: str, key: str) -> int:
    with contextlib.suppress(OSError):
        for line in Path(path).read_text(errors="replace").splitlines():
            if line.startswith(f"{key}:"):
                return int(line.split()[1]) * 1024
    raise DeviceError(f"this system does not report {key} in {path}")


def _peak_resident_bytes() -> int:
    try:
        return _proc_bytes("/proc/self/status", "VmHWM")
    except DeviceError:  # gVisor has none
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class HostAccelerator(Accelerator):
    """The machine's processors as one device. Memory figures are the process's resident set."""

    _peak_before_reset = _highest_seen = 0  # for systems that cannot reset their own peak

    def is_synchronized_device(self) -> bool:
        return True

    def supports_reduce_avg(self) -> bool:
        return True

    def tile_elements(self) -> int:
        return 2**21  # few enough for a processor's cache

    def supports_grouped_mm(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, index: int) -> None:
        self._checked(index)

    def device_description(self, index: int | None = None) -> str:
        return platform.machine()

    def core_count(self) -> int:
        """How many cores this process can keep busy."""
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    def Stream(self) -> HostStream:  # noqa: N802
        return HostStream()

    def Event(self, enable_timing: bool = False) -> HostEvent:  # noqa: N802
        return HostEvent()

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def current_stream(self, index: int | None = None) -> HostStream:
        return _THE_STREAM

    def default_stream(self, index: int | None = None) -> HostStream:
        return _THE_STREAM

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self.manual_seed(seed)

    def initial_seed(self) -> int:
        return torch.default_generator.initial_seed()

    def get_rng_state(self, index: int | None = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, index: int | None = None) -> None:
        torch.set_rng_state(state)

    def memory_allocated(self, index: int | None = None) -> int:
        return _proc_bytes("/proc/self/status", "VmRSS")

    def max_memory_allocated(self, index: int | None = None) -> int:
        """Where the peak cannot be reset, one below the earlier peak is known only if sampled."""
        self._highest_seen = max(self._highest_seen, self.memory_allocated())
        peak = _peak_resident_bytes()
        return max(self._highest_seen, peak if peak > self._peak_before_reset else 0)

    def memory_reserved(self, index: int | None = None) -> int:
        return self.memory_allocated()

    def max_memory_reserved(self, index: int | None = None) -> int:
        return self.max_memory_allocated()

    def reset_peak_memory_stats(self, index: int | None = None) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # 5 resets the peak and nothing else
        self._peak_before_reset = _peak_resident_bytes()
        self._highest_seen = self.memory_allocated()

    def total_memory(self, index: int | None = None) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def available_memory(self, index: int | None = None) -> int:
        """Within this process's own limits too, as `ulimit` and job schedulers set them."""
        room = [_proc_bytes("/proc/meminfo", "MemAvailable")]
        for kind, used in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room.append(max(0, limit - _proc_bytes("/proc/self/status", used)))
        return min(room)

    def supported_dtypes(self) -> list[torch.dtype]:
        return [*super().supported_dtypes(), torch.float64]

    def native_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float64]
