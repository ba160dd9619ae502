"""The one class through which programs use a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ds_accel import _internals, _visibility
from ds_accel._discovery import registry
from ds_accel.backpressure import EventBackpressure, NoBackpressure, Throttle, ThrottleStrategy
from ds_accel.errors import DeviceError
from ds_accel.timing import DeviceEvents, HostClock, Timer, TimerStrategy


class Accelerator:
    """A device, driven through torch's module for it. A vendor overrides only what differs.

    The defaults describe an asynchronous device whose module looks like torch's own.
    An `index` of None means the current device.
    """

    wrappers: Collection[str] | None = None  # whose wrappers apply, if not every plugin's

    def __init__(self, name: str, device_type: str) -> None:
        self.name = name
        self.device_type = device_type
        self._compile_backend = self.default_compile_backend()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @functools.cached_property
    def module(self) -> Any:
        """The driver: torch's module for this device type."""
        return torch.get_device_module(self.device_type)

    def _driver(self, name: str) -> Any:
        try:
            return getattr(self.module, name)
        except AttributeError:
            raise DeviceError(f"device {self.name!r} does not support {name}") from None

    def _on(self, index: int | None, name: str, *args: object) -> Any:
        # Some drivers take no device argument at all, so None is never passed on.
        return self._driver(name)(*args) if index is None else self._driver(name)(*args, index)

    # Behaviour facts. Vendors declare them. Callers use timer, throttle, wait_for and bucket.

    def is_synchronized_device(self) -> bool:
        """Whether work has finished when the call that started it returns."""
        return False

    def use_host_timers(self) -> bool:
        """Whether to time with the host's clock rather than with events."""
        return self.is_synchronized_device()

    def resolves_data_dependency(self) -> bool:
        """Whether the runtime orders work across streams by itself."""
        return self.is_synchronized_device()

    def handles_memory_backpressure(self) -> bool:
        """Whether the runtime keeps the host from queueing too far ahead."""
        return self.is_synchronized_device()

    def compiles_each_shape(self) -> bool:
        """Whether work on tensors of a new shape must first be compiled."""
        return False

    def supports_async_host_copies(self) -> bool:
        """Whether an event covers a non-blocking copy to or from any slice of pinned memory."""
        return True

    def supports_reduce_avg(self) -> bool:
        """Whether its collectives take `ReduceOp.AVG`. If not, callers add and then divide."""
        return False

    def check_model(self, model: torch.nn.Module) -> None:
        """Raise `UnsupportedError` if the driver, as it is set up, cannot take this model."""

    def timer(self) -> Timer:
        return Timer(self._timer_strategy)

    def throttle(self, limit: int) -> Throttle:
        return Throttle(self._throttle_strategy, limit)

    def bucket(self, size: int, default: int | None = None) -> int:
        """What to pad `size` to, so that a device which compiles each shape sees few of them.

        There it is the next of 1, 2, 3, 4, 6, 8, 12 and so on, which adds less than half.
        On other devices it is `size`, or `default` if that is given.
        """
        if not self.compiles_each_shape():
            return size if default is None else default
        step = 1 << max(0, (size - 1).bit_length() - 2)
        return -(-size // step) * step

    def wait_for(self, stream: Any, *tensors: torch.Tensor) -> None:
        """Order the current stream after `stream`, which made `tensors`. The host does not block.

        The tensors' memory is not reused until the current stream has finished with them.
        """
        if self.resolves_data_dependency():
            return
        current = self.current_stream()
        current.wait_stream(stream)
        for tensor in tensors:
            if tensor.device.type != "cpu":
                tensor.record_stream(current)

    @functools.cached_property
    def _timer_strategy(self) -> TimerStrategy:
        default = HostClock(self) if self.use_host_timers() else DeviceEvents(self)
        strategy: TimerStrategy = self._ask("ds_timer", default)
        return strategy

    @functools.cached_property
    def _throttle_strategy(self) -> ThrottleStrategy:
        default = (
            NoBackpressure() if self.handles_memory_backpressure() else EventBackpressure(self)
        )
        strategy: ThrottleStrategy = self._ask("ds_backpressure", default)
        return strategy

    def _ask(self, hook: str, default: object) -> Any:
        return registry().ask(hook, self.name, self, default, self.wrappers)

    # Devices

    def device(self, index: int | None = None) -> torch.device:
        index = self.current_device() if index is None else self._checked(index)
        if self.device_type == "cpu":  # host tensors carry no index
            return torch.device("cpu")
        return torch.device(self.device_type, index)

    def device_count(self) -> int:
        return int(self._driver("device_count")())

    def current_device(self) -> int:
        return int(self._driver("current_device")())

    def set_device(self, index: int) -> None:
        self._driver("set_device")(self._checked(index))

    def device_description(self, index: int | None = None) -> str:
        """The hardware's own name."""
        if not hasattr(self.module, "get_device_name"):
            return self.name
        return str(self._on(index, "get_device_name"))

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_type

    def synchronize(self, index: int | None = None) -> None:
        self._on(index, "synchronize")

    def lazy_call(self, function: Callable[[], object]) -> None:
        """Call `function` once the device is initialised, without initialising it."""
        _internals.lazy_call(self.module, function)

    def _checked(self, index: int) -> int:
        count = self.device_count()
        if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < count:
            raise ValueError(f"device index {index!r} is out of range: {self.name} has {count}")
        return index

    # Streams and events

    def Stream(self) -> Any:  # noqa: N802
        return self._driver("Stream")()

    def Event(self, enable_timing: bool = False) -> Any:  # noqa: N802
        return self._driver("Event")(enable_timing=enable_timing)

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        """A context in which `stream` is the current stream."""
        context: AbstractContextManager[Any] = self._driver("stream")(stream)
        return context

    def current_stream(self, index: int | None = None) -> Any:
        return self._on(index, "current_stream")

    def default_stream(self, index: int | None = None) -> Any:
        return self._on(index, "default_stream")

    # Random numbers

    def manual_seed(self, seed: int) -> None:
        self._driver("manual_seed")(seed)

    def manual_seed_all(self, seed: int) -> None:
        self._driver("manual_seed_all")(seed)

    def initial_seed(self) -> int:
        return int(self._driver("initial_seed")())

    def get_rng_state(self, index: int | None = None) -> torch.Tensor:
        state: torch.Tensor = self._on(index, "get_rng_state")
        return state

    def set_rng_state(self, state: torch.Tensor, index: int | None = None) -> None:
        self._on(index, "set_rng_state", state)

    # Memory, in bytes

    def memory_allocated(self, index: int | None = None) -> int:
        return int(self._on(index, "memory_allocated"))

    def max_memory_allocated(self, index: int | None = None) -> int:
        return int(self._on(index, "max_memory_allocated"))

    def memory_reserved(self, index: int | None = None) -> int:
        return int(self._on(index, "memory_reserved"))

    def max_memory_reserved(self, index: int | None = None) -> int:
        return int(self._on(index, "max_memory_reserved"))

    def reset_peak_memory_stats(self, index: int | None = None) -> None:
        self._on(index, "reset_peak_memory_stats")

    def total_memory(self, index: int | None = None) -> int:
        return int(self._on(index, "mem_get_info")[1])

    def available_memory(self, index: int | None = None) -> int:
        return int(self._on(index, "mem_get_info")[0])

    def empty_cache(self) -> None:
        if hasattr(self.module, "empty_cache"):
            self.module.empty_cache()

    def cache_memory(self, enabled: bool = True) -> bool:
        """Where the allocator does not already, keep freed memory for reuse until `empty_cache`.

        It holds for the whole process. Returns whether the plugin is now doing so.
        """
        return False

    def expect_varied_shapes(self) -> None:
        """Keep memory flat in a process whose tensors change shape at every step. Call it first."""

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host tensor with the same values that the device can copy asynchronously."""
        return tensor.pin_memory() if self._pins_memory() else tensor

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether `pin_memory` would return this very tensor."""
        return not self._pins_memory() or tensor.is_pinned()

    def _pins_memory(self) -> bool:
        return self.device_type != "cpu" and not self.is_synchronized_device()

    # Data types

    def supported_dtypes(self) -> list[torch.dtype]:
        """Floating types that give right answers here, however slowly."""
        return [torch.float32, torch.float16, torch.bfloat16]

    def native_dtypes(self) -> list[torch.dtype]:
        """Floating types that the hardware computes in, rather than emulates."""
        return [torch.float32]

    def fast_bf16(self, enabled: bool = True) -> bool:
        """Switch the plugin's stand-in for missing bf16 hardware on or off, for the whole process.

        Returns whether it is now on. It stays off where the device needs none or has none.
        """
        return False

    def fast_fp32(self, enabled: bool = True) -> bool:
        """As `fast_bf16`, for fp32 products that the plugin can do faster at full precision."""
        return False

    # Sizes of work

    def tile_elements(self) -> int:
        """How many elements a result should have, where a caller may compute it in pieces."""
        return 2**25  # enough to keep a GPU busy

    def supports_grouped_mm(self) -> bool:
        """Whether torch's grouped matrix product is faster here than a loop over its groups."""
        return True

    # Graphs

    def supports_graphs(self) -> bool:
        return False

    def create_graph(self) -> Any:
        raise DeviceError(f"device {self.name!r} does not support graphs")

    def capture_graph(self, graph: Any) -> AbstractContextManager[Any]:
        """A context whose work is recorded in `graph`."""
        # torch's default is one stream for the process, on whichever device captured first.
        context: AbstractContextManager[Any] = self._driver("graph")(graph, stream=self.Stream())
        return context

    def replay_graph(self, graph: Any) -> None:
        graph.replay()

    # Profiling

    def profiler_range(self, name: str) -> AbstractContextManager[Any]:
        """A context that shows as `name` in profiles."""
        return torch.profiler.record_function(name)

    # Back ends

    def communication_backend_name(self) -> str:
        return torch.distributed.Backend.default_device_backend_map.get(self.device_type, "gloo")

    def default_compile_backend(self) -> str:
        return "inductor"

    def compile_backends(self) -> list[str]:
        """The names that `set_compile_backend` takes."""
        return sorted({self.default_compile_backend(), *torch.compiler.list_backends(())})

    def get_compile_backend(self) -> str:
        """The `backend` to give to `torch.compile`."""
        return self._compile_backend

    def set_compile_backend(self, backend: str) -> None:
        choices = self.compile_backends()
        if backend not in choices:
            raise ValueError(
                f"{backend!r} is not a compile backend for {self.name}; "
                f"choose from {', '.join(choices)}"
            )
        self._compile_backend = backend

    # Visible devices

    def visible_devices_envs(self) -> list[str]:
        """The environment variables that limit which devices a process sees."""
        return []

    def set_visible_devices_envs(
        self, env: MutableMapping[str, str], ids: Sequence[int | str]
    ) -> None:
        """Make a process started with `env` see only `ids`.

        An int is a position in the list that `env` already holds, if it holds one. A str is a
        literal id, which must be on that list. Anything out of range raises ValueError.
        """
        _visibility.narrow(env, self.visible_devices_envs(), ids)
