"""DeepSpeedAccelerator over any ds-accel accelerator.

DeepSpeed's base class is mixed in at activation, so importing this does not import DeepSpeed.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ds_accel import Accelerator
from ds_deepspeed import _builders, _internals
from ds_deepspeed._stock import open_stock


def _same(name: str) -> Callable[[Adapter], Any]:
    return lambda self: getattr(self.accelerator, name)()


def _indexed(name: str) -> Callable[..., Any]:
    return lambda self, device_index=None: getattr(self.accelerator, name)(device_index)


def _from_stock(name: str, otherwise: object) -> Callable[..., Any]:
    """A fact about DeepSpeed's own kernels, which only DeepSpeed knows."""

    def ask(self: Adapter, *arguments: object) -> Any:
        return getattr(self._stock, name)(*arguments) if self._stock else otherwise

    return ask


def _typed(dtype: torch.dtype) -> property:
    return property(lambda self: functools.partial(_tensor, dtype, self.accelerator.device_type))


def _tensor(dtype: torch.dtype, device: str, *data: Any, **options: Any) -> Tensor:
    """One argument gives the values, even a lone number. Several, or a Size, give a shape."""
    options = {"dtype": dtype, "device": device, **options}
    if data and isinstance(data[0], torch.Size):
        return torch.empty(*data, **options)
    if len(data) != 1:
        return torch.empty(data or (0,), **options)
    if isinstance(data[0], Tensor):
        return data[0].detach().to(copy=True, **options)
    return torch.tensor(data[0], **options)


class _Generator:
    """The default generator of a device whose driver shows none."""

    def __init__(self, accelerator: Accelerator, index: int | None) -> None:
        self.get_state = functools.partial(accelerator.get_rng_state, index)
        self.set_state = functools.partial(accelerator.set_rng_state, index=index)
        self.manual_seed, self.initial_seed = accelerator.manual_seed, accelerator.initial_seed


class _Ranges(threading.local):
    def __init__(self) -> None:
        self.open: list[AbstractContextManager[Any] | None] = []


class Adapter:
    supports_nvtx_domain = True

    def __init__(self, accelerator: Accelerator, base: type) -> None:
        self.accelerator = accelerator
        self._name = accelerator.device_type  # DeepSpeed compares it with "cpu" and "cuda"
        self._on_host = accelerator.device_type == "cpu"
        self._torch_pins_host_memory = not self._on_host
        self._base = base
        self._ranges = _Ranges()

    @functools.cached_property
    def _stock(self) -> Any:
        return open_stock(self._name, self._base)

    @functools.cached_property
    def _stock_or_host(self) -> Any:
        """For a device that DeepSpeed has not heard of, its host-side ops still apply."""
        return self._stock or open_stock("cpu", self._base)

    def __reduce__(self) -> tuple[Callable[[], Any], tuple[()]]:
        return sys.modules["deepspeed"].get_accelerator, ()  # a process has only the one

    def __getattr__(self, name: str) -> Any:
        """Members that only one of DeepSpeed's accelerators has."""
        if name.startswith(("__", "_stock", "_base")) or not hasattr(self._stock, name):
            raise AttributeError(f"the {type(self).__name__} has no attribute {name!r}")
        return getattr(self._stock, name)

    is_synchronized_device = _same("is_synchronized_device")
    use_host_timers = _same("use_host_timers")
    resolves_data_dependency = _same("resolves_data_dependency")
    handles_memory_backpressure = _same("handles_memory_backpressure")

    # Devices. On the host, DeepSpeed counts each local rank as one.

    def is_available(self) -> bool:
        return True

    def device_name(self, device_index: int | None = None) -> str:
        if device_index is None or self._on_host:
            return self._name
        return str(self.accelerator.device(int(device_index)))

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def set_device(self, device_index: int | str | torch.device) -> None:
        if not self._on_host:
            named = isinstance(device_index, str | torch.device)
            index = torch.device(device_index).index if named else device_index
            if index is not None:  # where a process drives one card, its name has no index
                self.accelerator.set_device(index)  # type: ignore[arg-type]

    def current_device(self) -> int:
        if self._on_host:
            return max(0, int(os.environ.get("LOCAL_RANK") or 0))
        return self.accelerator.current_device()

    def current_device_name(self) -> str:
        return self._name if self._on_host else str(self.accelerator.device())

    def device_count(self) -> int:
        if not self._on_host:
            return self.accelerator.device_count()
        ranks = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 0)
        return ranks or max(self.accelerator.device_count(), int(self._stock.device_count()))

    synchronize = _indexed("synchronize")

    def on_accelerator(self, tensor: Tensor) -> bool:
        return self.accelerator.on_accelerator(tensor)

    def lazy_call(self, callback: Callable[[], object]) -> None:
        self.accelerator.lazy_call(callback)

    # Random numbers

    def random(self) -> Any:
        return torch.random

    get_rng_state = _indexed("get_rng_state")
    initial_seed = _same("initial_seed")

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        self.accelerator.set_rng_state(new_state, device_index)

    def manual_seed(self, seed: int) -> None:
        self.accelerator.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self.accelerator.manual_seed_all(seed)

    def default_generator(self, device_index: int | None) -> Any:
        if self._on_host:
            return torch.default_generator
        generators = getattr(self.accelerator.module, "default_generators", None)
        if generators:
            return generators[self.current_device() if device_index is None else device_index]
        return _Generator(self.accelerator, device_index)

    # Streams and events

    @property
    def Stream(self) -> Any:  # noqa: N802
        if type(self.accelerator).Stream is Accelerator.Stream:
            return self.accelerator.module.Stream
        return lambda device=None, priority=0: self.accelerator.Stream()

    @property
    def Event(self) -> Any:  # noqa: N802
        if type(self.accelerator).Event is Accelerator.Event:
            return self.accelerator.module.Event
        return self.accelerator.Event

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        return self.accelerator.stream(stream)

    current_stream = _indexed("current_stream")
    default_stream = _indexed("default_stream")

    # Memory

    empty_cache = _same("empty_cache")
    memory_allocated = _indexed("memory_allocated")
    max_memory_allocated = _indexed("max_memory_allocated")
    memory_reserved = memory_cached = _indexed("memory_reserved")
    max_memory_reserved = max_memory_cached = _indexed("max_memory_reserved")
    reset_peak_memory_stats = _indexed("reset_peak_memory_stats")
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
    total_memory = _indexed("total_memory")
    available_memory = _indexed("available_memory")

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        stats = {}
        if hasattr(self.accelerator.module, "memory_stats") and not self._on_host:
            index = () if device_index is None else (device_index,)
            stats.update(self.accelerator.module.memory_stats(*index))
        if "allocated_bytes.all.current" not in stats:
            stats["allocated_bytes.all.current"] = self.memory_allocated(device_index)
            stats["allocated_bytes.all.peak"] = self.max_memory_allocated(device_index)
        return stats

    def _torch_pin_memory(self, tensor: Tensor) -> Tensor:
        return self.accelerator.pin_memory(tensor)

    def _torch_empty_pinned(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if type(self.accelerator).pin_memory is Accelerator.pin_memory:
            return tensor.new_empty(shape, pin_memory=not self._on_host)
        return self.accelerator.pin_memory(tensor.new_empty(shape))

    def _torch_is_pinned(self, tensor: Tensor) -> bool:
        return not self._on_host and self.accelerator.is_pinned(tensor)  # here, page-locked

    register_host_memory = _from_stock("register_host_memory", False)
    unregister_host_memory = _from_stock("unregister_host_memory", None)
    pin_memory_alignment = _from_stock("pin_memory_alignment", 1)

    # Data types

    supported_dtypes = _same("supported_dtypes")

    def is_bf16_supported(self) -> bool:
        return torch.bfloat16 in self.accelerator.supported_dtypes()

    def is_fp16_supported(self) -> bool:
        return torch.float16 in self.accelerator.supported_dtypes()

    def is_fp64_supported(self) -> bool:
        return torch.float64 in self.accelerator.supported_dtypes()

    BFloat16Tensor = _typed(torch.bfloat16)
    ByteTensor = _typed(torch.uint8)
    DoubleTensor = _typed(torch.float64)
    FloatTensor = _typed(torch.float32)
    HalfTensor = _typed(torch.float16)
    IntTensor = _typed(torch.int32)
    LongTensor = _typed(torch.int64)

    # Graphs

    create_graph = _same("create_graph")
    is_current_stream_capturing = _from_stock("is_current_stream_capturing", False)

    def is_graph_capture_supported(self) -> bool:
        validated = self._stock is not None and self._stock.is_graph_capture_supported()
        return validated and self.accelerator.supports_graphs()

    def capture_to_graph(self, graph: Any, pool: Any = None, stream: Any = None) -> Any:
        if pool is None and stream is None:
            return self.accelerator.capture_graph(graph)
        if self._stock:
            return self._stock.capture_to_graph(graph, pool, stream)
        return self.accelerator.module.graph(graph, pool=pool, stream=stream)

    def replay_graph(self, graph: Any) -> None:
        self.accelerator.replay_graph(graph)

    # Profiling. ZeRO-3 opens thousands of ranges a step, so they go to torch only when it listens.

    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        entered = None
        if _internals.is_profiling():
            entered = self.accelerator.profiler_range(msg)
            entered.__enter__()
        elif self._stock:
            self._stock.range_push(msg, domain, category)
        self._ranges.open.append(entered)

    def range_pop(self, domain: Any = None) -> None:
        entered = self._ranges.open.pop() if self._ranges.open else None
        if entered is not None:
            entered.__exit__(None, None, None)
        elif self._stock:
            self._stock.range_pop(domain)

    # Back ends and launching

    communication_backend_name = _same("communication_backend_name")
    get_compile_backend = _same("get_compile_backend")

    def set_compile_backend(self, backend: str) -> None:
        self.accelerator.set_compile_backend(backend)

    def export_envs(self) -> list[str]:
        """Prefixes of the variables that the launcher carries to other nodes."""
        own = f"DS_{self.accelerator.name.upper()}_"
        return ["DS_ACCEL_", *dict.fromkeys(["DS_CPU_", own]), *self._stock_or_host.export_envs()]

    def visible_devices_envs(self) -> list[str]:
        # The launcher deletes the first of these, so it is never one that only the plugin knows.
        return list(self._stock_or_host.visible_devices_envs())

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Sequence[int | str]
    ) -> None:
        """Slots are ids in DeepSpeed's own variables, and positions in the plugin's others."""
        slots, known = list(local_accelerator_ids), self.visible_devices_envs()
        others = [name for name in self.accelerator.visible_devices_envs() if name not in known]
        narrowed = {name: current_env[name] for name in others if name in current_env}
        if narrowed or (others and slots != list(range(len(slots)))):
            self.accelerator.set_visible_devices_envs(narrowed, slots)
        current_env.update(narrowed)
        self._stock_or_host.set_visible_devices_envs(current_env, slots)

    # Ops

    is_triton_supported = _from_stock("is_triton_supported", False)
    prefer_triton_grouped_mm = _from_stock("prefer_triton_grouped_mm", False)
    supported_subchannel_quantization_formats = _from_stock(
        "supported_subchannel_quantization_formats", ()
    )

    def op_builder_dir(self) -> str:
        return str(self._stock_or_host.op_builder_dir())

    def get_op_builder(self, class_name: str) -> Any:
        ours = _builders.served(self.accelerator).get(class_name)
        if ours is None and class_name == "ShareMemCommBuilder" and not self._stock:
            class_name = "NotImplementedBuilder"  # the host's would follow device pointers
        return ours or self._stock_or_host.get_op_builder(class_name)

    def create_op_builder(self, class_name: str) -> Any:
        builder = self.get_op_builder(class_name)
        return None if builder is None else builder()

    def build_extension(self) -> Any:
        return self._stock_or_host.build_extension()
