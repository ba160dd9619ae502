"""The op builders that ds-accel serves. They build nothing."""

from __future__ import annotations

from typing import Any

from ds_accel import Accelerator
from ds_deepspeed import _adam, _collectives


class _Builder:
    NAME: str
    _PACKAGE = "deepspeed.ops.adam"

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def absolute_name(self) -> str:
        return f"{self._PACKAGE}.{self.NAME}_op"

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> Any:
        raise NotImplementedError

    def jit_load(self, verbose: bool = False) -> Any:
        return self.load(verbose)


class FusedAdamBuilder(_Builder):
    NAME = "fused_adam"

    def load(self, verbose: bool = False) -> _adam.FusedAdamModule:
        return _adam.FusedAdamModule()


class CPUAdamBuilder(_Builder):
    NAME = "cpu_adam"

    def load(self, verbose: bool = False) -> _adam.CpuAdamModule:
        return _adam.CPU_ADAM


class ShareMemCommBuilder(_Builder):
    NAME = "deepspeed_shm_comm"
    _PACKAGE = "deepspeed.ops.comm"

    def load(self, verbose: bool = False) -> _collectives.ShmModule:
        return _collectives.ShmModule()


def served(accelerator: Accelerator) -> dict[str, type]:
    builders: list[type] = [FusedAdamBuilder, CPUAdamBuilder]
    if accelerator.device_type == "cpu":
        builders.append(ShareMemCommBuilder)
    return {builder.__name__: builder for builder in builders}
