"""The CPU as an accelerator: the plain host, aware of containers and of its instruction set."""

from __future__ import annotations

import os

import torch

from ds_accel import ConfigurationError
from ds_accel.host import HostAccelerator
from ds_cpu import BACKEND, _allocator, _cgroups, _fast_bf16, _fast_fp32, _onednn_caches, _overrides


class CpuAccelerator(HostAccelerator):
    def device_description(self, index: int | None = None) -> str:
        return str(torch.cpu.get_capabilities().get("cpu_name") or super().device_description())

    def communication_backend_name(self) -> str:
        return BACKEND

    def core_count(self) -> int:
        allowed, quota = super().core_count(), _cgroups.cpu_quota()
        # Rounding a quota up would get every thread throttled.
        return allowed if quota is None else max(1, min(allowed, int(quota)))

    def total_memory(self, index: int | None = None) -> int:
        return min([super().total_memory(), *(limit.total for limit in _cgroups.memory_limits())])

    def available_memory(self, index: int | None = None) -> int:
        limits = _cgroups.memory_limits()
        return min([super().available_memory(), *(limit.available for limit in limits)])

    def cache_memory(self, enabled: bool = True) -> bool:
        wanted = _is_wanted("DS_CPU_CACHE_MEMORY", enabled, _allocator.is_ours_to_tune())
        return _allocator.switch(wanted)

    def expect_varied_shapes(self) -> None:
        _onednn_caches.limit(_onednn_caches.FOR_ONE_STEP, computes_bf16())

    def empty_cache(self) -> None:
        _allocator.release()

    def fast_bf16(self, enabled: bool = True) -> bool:
        needed = torch.bfloat16 not in self.native_dtypes()
        return _switch(_fast_bf16.WRAPPERS, "DS_CPU_FAST_BF16", enabled, needed)

    def fast_fp32(self, enabled: bool = True) -> bool:
        on = _switch(_fast_fp32.WRAPPERS, "DS_CPU_FAST_FP32", enabled, _fast_fp32.is_needed())
        if on and _fast_fp32.WRAPPERS:
            _onednn_caches.limit(_onednn_caches.WITH_CONVOLUTIONS, computes_bf16())
        return on

    def native_dtypes(self) -> list[torch.dtype]:
        native = super().native_dtypes()
        if computes_bf16():
            native.append(torch.bfloat16)
        if _computes_in("fp16", "avx512_fp16", "amx_fp16", "fp16_arith"):
            native.append(torch.float16)
        return native


def _is_wanted(variable: str, enabled: bool, needed: bool) -> bool:
    setting = os.environ.get(variable) or "auto"
    if setting not in ("auto", "0", "1"):
        raise ConfigurationError(f"{variable} takes auto, 0 or 1, not {setting!r}")
    return bool(enabled) and (needed if setting == "auto" else setting == "1")


def _switch(wrappers: _overrides.Wrappers, variable: str, enabled: bool, needed: bool) -> bool:
    on = _is_wanted(variable, enabled, needed)
    _overrides.switch(wrappers, on)
    return on


def computes_bf16() -> bool:
    return _computes_in("bf16", "avx512_bf16", "amx_bf16", "bf16")


def _computes_in(dtype: str, *features: str) -> bool:
    """Whether the processor has the instructions, and torch's matrix products may use them."""
    capabilities = torch.cpu.get_capabilities()
    return (
        any(capabilities.get(feature) for feature in features)
        and torch.backends.mkldnn.is_available()
        and bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported")())
    )
