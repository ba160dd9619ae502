"""Intel GPUs, as they differ from the core's defaults."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ds_accel import Accelerator
from ds_xpu import _internals


class XpuAccelerator(Accelerator):
    def use_host_timers(self) -> bool:
        return not self._events_can_time

    @functools.cached_property
    def _events_can_time(self) -> bool:
        """Older runtimes have the method and raise, so the only way to know is to try."""
        try:
            start, end = self.Event(enable_timing=True), self.Event(enable_timing=True)
            for event in (start, end):
                event.record()
                event.synchronize()
            start.elapsed_time(end)
        except (AttributeError, RuntimeError):
            return False
        return True

    def lazy_call(self, function: Callable[[], object]) -> None:
        _internals.lazy_call(self.module, function)

    def default_stream(self, index: int | None = None) -> Any:
        return self.current_stream(index)  # XPU has no default stream

    def supports_reduce_avg(self) -> bool:
        return True

    def total_memory(self, index: int | None = None) -> int:
        return int(self.module.get_device_properties(index).total_memory)

    def available_memory(self, index: int | None = None) -> int:
        try:
            return super().available_memory(index)
        except RuntimeError:  # integrated GPUs cannot say, so other processes go uncounted
            return self.total_memory(index) - self.memory_reserved(index)

    def supported_dtypes(self) -> list[torch.dtype]:
        has_fp64 = self.module.get_device_properties(None).has_fp64
        return [*super().supported_dtypes(), *[torch.float64] * has_fp64]

    def native_dtypes(self) -> list[torch.dtype]:
        has_bf16 = self.module.is_bf16_supported(including_emulation=False)
        return [dtype for dtype in self.supported_dtypes() if has_bf16 or dtype != torch.bfloat16]

    def supports_graphs(self) -> bool:
        return hasattr(self.module, "XPUGraph")

    def create_graph(self) -> Any:
        return self._driver("XPUGraph")()

    def communication_backend_name(self) -> str:
        return "xccl"

    def visible_devices_envs(self) -> list[str]:
        return ["ZE_AFFINITY_MASK"]
