"""Gaudi, as it differs from the core's defaults."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.utils.internal import is_lazy

from ds_accel import Accelerator, UnsupportedError
from ds_hpu._lazy import mark_step


class HpuAccelerator(Accelerator):
    """A process drives one card, so most of the bridge's functions take no index."""

    module = hpu

    def resolves_data_dependency(self) -> bool:
        return True

    def handles_memory_backpressure(self) -> bool:
        return True

    def compiles_each_shape(self) -> bool:
        return True

    def supports_async_host_copies(self) -> bool:
        # Only a pinned block's start counts as pinned. A copy to any other slice of it ends in a
        # callback, for which no event waits.
        return False

    def check_model(self, model: torch.nn.Module) -> None:
        if torch.nn.Module.to.__module__.startswith("habana_frameworks"):
            raise UnsupportedError(
                "in lazy mode, the Gaudi bridge replaces parameters with wrappers, which ds-accel "
                "cannot place; start Python with PT_HPU_WEIGHT_SHARING=0, or PT_HPU_LAZY_MODE=0"
            )

    def device(self, index: int | None = None) -> torch.device:
        super().device(index)  # checks the index
        return torch.device("hpu")

    def synchronize(self, index: int | None = None) -> None:
        mark_step()
        hpu.synchronize()

    def manual_seed(self, seed: int) -> None:
        hpu.random.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        hpu.random.manual_seed_all(seed)

    def initial_seed(self) -> int:
        return int(hpu.random.initial_seed())

    def get_rng_state(self, index: int | None = None) -> torch.Tensor:
        state: torch.Tensor = hpu.random.get_rng_state()
        return state

    def set_rng_state(self, state: torch.Tensor, index: int | None = None) -> None:
        hpu.random.set_rng_state(state)

    def memory_allocated(self, index: int | None = None) -> int:
        return int(hpu.memory_stats()["InUse"])

    def max_memory_allocated(self, index: int | None = None) -> int:
        return int(hpu.memory_stats()["MaxInUse"])

    def total_memory(self, index: int | None = None) -> int:
        return int(hpu.memory_stats()["Limit"])

    def available_memory(self, index: int | None = None) -> int:
        return self.total_memory() - self.memory_allocated()

    def memory_reserved(self, index: int | None = None) -> int:
        return self.total_memory()  # the bridge takes its whole pool at the start

    def max_memory_reserved(self, index: int | None = None) -> int:
        return self.total_memory()

    def native_dtypes(self) -> list[torch.dtype]:
        return self.supported_dtypes()

    def supports_graphs(self) -> bool:
        return bool(is_lazy())

    def create_graph(self) -> Any:
        return hpu.HPUGraph() if self.supports_graphs() else super().create_graph()

    def communication_backend_name(self) -> str:
        import_module("habana_frameworks.torch.distributed.hccl")  # registers the backend
        return "hccl"

    def default_compile_backend(self) -> str:
        return "hpu_backend"

    def visible_devices_envs(self) -> list[str]:
        return ["HABANA_VISIBLE_MODULES"]  # HABANA_VISIBLE_DEVICES is the container runtime's
