"""CUDA, as it differs from the core's defaults."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch

from ds_accel import Accelerator


class CudaAccelerator(Accelerator):
    def supports_reduce_avg(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [*super().supported_dtypes(), torch.float64]

    def native_dtypes(self) -> list[torch.dtype]:
        has_bf16 = self.module.get_device_capability() >= (8, 0)
        return [dtype for dtype in self.supported_dtypes() if has_bf16 or dtype != torch.bfloat16]

    def supports_graphs(self) -> bool:
        return True

    def create_graph(self) -> Any:
        return self.module.CUDAGraph()

    @contextlib.contextmanager
    def profiler_range(self, name: str) -> Iterator[None]:
        with super().profiler_range(name), self.module.nvtx.range(name):
            yield

    def communication_backend_name(self) -> str:
        return "nccl"

    def visible_devices_envs(self) -> list[str]:
        return ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]

    def set_visible_devices_envs(
        self, env: MutableMapping[str, str], ids: Sequence[int | str]
    ) -> None:
        names = self.visible_devices_envs()  # the first that is set overrules the other
        inherited = [env[name] for name in names if name in env]
        alike = dict.fromkeys(names, inherited[0]) if inherited else {}
        super().set_visible_devices_envs(alike, ids)
        env.update(alike)
