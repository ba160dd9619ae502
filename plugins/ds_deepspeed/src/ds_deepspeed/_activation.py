"""The two steps that put ds-accel under DeepSpeed. Either raises, which fails the import."""

from __future__ import annotations

import inspect
import os
import sys
from types import ModuleType
from typing import Any

import ds_accel
from ds_accel import ConfigurationError
from ds_deepspeed import _builders, _collectives, _internals, _loss_scaling
from ds_deepspeed._adapter import Adapter
from ds_deepspeed._hook import KNOWN_GOOD, VARIABLE


def set_accelerator(selector: ModuleType) -> None:
    """Runs while DeepSpeed is half imported, before it has asked for an accelerator."""
    abstract = sys.modules.get("deepspeed.accelerator.abstract_accelerator")
    base = getattr(abstract, "DeepSpeedAccelerator", None)
    if base is None or not hasattr(selector, "set_accelerator"):
        raise _unmet("it has no DeepSpeedAccelerator to set")
    if gaps := _gaps(Adapter, base, sorted(base.__abstractmethods__)):
        raise _unmet(f"its accelerator needs {', '.join(gaps)}")
    accelerator = ds_accel.get_accelerator()
    wanted = os.environ.get("DS_ACCELERATOR") or accelerator.device_type
    if wanted != accelerator.device_type:
        raise ConfigurationError(
            f"DS_ACCELERATOR={wanted}, but ds-accel selected {accelerator.name!r}. "
            "Unset DS_ACCELERATOR, and name the device in DS_ACCEL_DEVICE"
        )
    selector.set_accelerator(type("DsAccelAccelerator", (Adapter, base), {})(accelerator, base))


def finish(deepspeed: Any) -> None:
    """Runs once DeepSpeed is imported. Nothing outside DeepSpeed changes until all is checked."""
    adapter = deepspeed.get_accelerator()
    if not isinstance(adapter, Adapter):
        raise _unmet("it chose its accelerator without asking")
    accelerator = adapter.accelerator
    served = _builders.served(accelerator)
    for name, builder in served.items():
        if getattr(deepspeed.ops.op_builder, name, None) is not builder:
            raise _unmet(f"it did not take {name} from the accelerator")
    if not hasattr(deepspeed.DeepSpeedEngine, _internals.ENGINE_CHECK):
        raise _unmet(f"its engine has no {_internals.ENGINE_CHECK}")
    backend_name = accelerator.communication_backend_name()
    if accelerator.device_type == "cpu":
        backend = getattr(sys.modules.get("deepspeed.comm.torch"), "TorchBackend", None)
        if gaps := _gaps(_collectives.HostRouting, backend, _collectives.REPLACED):
            raise _unmet(f"its TorchBackend differs in {', '.join(gaps)}")
        _collectives.reroute(backend)
    _loss_scaling.guard(deepspeed.DeepSpeedEngine)
    active = [f"{backend_name} collectives", *_switch_on(accelerator)]
    if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        kernels = ", ".join(name.removesuffix("Builder") for name in served)
        sys.stderr.write(
            f"ds-accel: DeepSpeed {deepspeed.__version__} runs on the {accelerator.name} plugin "
            f"({', '.join(active)}), which serves {kernels}\n"
        )


def _switch_on(accelerator: ds_accel.Accelerator) -> list[str]:
    switches = {
        "fast bf16": accelerator.fast_bf16,
        "fast fp32": accelerator.fast_fp32,
        "memory cache": accelerator.cache_memory,
    }
    for switch in switches.values():
        switch(False)  # a bad setting for any of them raises while all are off
    return [name for name, switch in switches.items() if switch()]


def _gaps(ours: type, theirs: Any, names: list[str]) -> list[str]:
    """The members that either class lacks, or whose arguments ours would not take."""
    gaps = []
    for name in names:
        mine, wanted = getattr(ours, name, None), getattr(theirs, name, None)
        if mine is None or wanted is None:
            gaps.append(name)
        elif inspect.isfunction(wanted):
            arguments = list(inspect.signature(wanted).parameters)
            if list(inspect.signature(mine).parameters)[: len(arguments)] != arguments:
                gaps.append(f"{name}({', '.join(arguments[1:])})")
    return gaps


def _unmet(reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"ds-accel does not meet this DeepSpeed's interface: {reason}. Either pip install "
        f"'{KNOWN_GOOD}', or run without {VARIABLE} and ds_deepspeed.install()"
    )
