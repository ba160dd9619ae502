"""What FSDP cannot do, refused with the way out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ds_accel import DsAccelError
from ds_train import _internals
from ds_train._internals.fsdp import Unit, impl_of
from ds_train._zero.sharded.communication import explaining_mismatch
from ds_train._zero.sharding_units import mixed_dtypes

_USE_EXPORT = "call ds_train.export(folder, model) on every rank"


class Roster:
    """Notices changes to the parameters that FSDP would miss. `on_change` hears of the rest."""

    def __init__(self, units: Sequence[Unit], on_change: Callable[[], object]) -> None:
        self._units, self._model, self._on_change = units, units[0].module, on_change
        self._seen: list[tuple[int, bool]] = []
        self._storages: dict[tuple[int, int], Any] = {}
        self.check()

    def check(self) -> None:
        places = dict(place for unit in self._units for place in unit.places())
        for module in self._model.modules():
            for name, param in _internals.own_parameters(module).items():
                expected = places.get((module, name))
                if param is not expected and (expected is not None or _trains(param)):
                    self._refuse(
                        module, name, "was added or replaced after prepare(); do it before"
                    )
                if expected is not None:
                    storage = self._storages.get((id(expected), impl_of(expected)))
                    if storage is not None and storage is not expected.untyped_storage():
                        reason = "was given new .data, which its shards lose; use .data.copy_()"
                        self._refuse(module, name, reason)
        seen = [(impl_of(param), param.requires_grad) for param in places.values()]
        if seen != self._seen:
            self._follow_changes()
            self._seen = seen
            self._storages = {(id(p), impl_of(p)): p.untyped_storage() for p in places.values()}

    def _follow_changes(self) -> None:
        names = {param: name for name, param in self._model.named_parameters()}
        for unit in self._units:
            for real, whole in zip(unit.real, unit.gathered, strict=True):
                if (real.dtype, real.device) != (whole.dtype, whole.device):
                    raise DsAccelError(
                        f"at stages 2 and 3, {names.get(real)} must stay in {whole.dtype} on "
                        f"{whole.device}; choose with prepare(dtype=...)"
                    )
            trained = {names.get(p, unit.name): p.dtype for p in unit.real if p.requires_grad}
            if reason := mixed_dtypes(trained):
                raise DsAccelError(reason)
            unit.follow_freezing()
        self._on_change()

    def _refuse(self, module: nn.Module, name: str, reason: str) -> NoReturn:
        prefix = next(prefix for prefix, other in self._model.named_modules() if other is module)
        raise DsAccelError(f"at stages 2 and 3, {prefix}{'.' * bool(prefix)}{name} {reason}")


def _trains(param: Tensor | None) -> bool:
    return param is not None and (param.requires_grad or isinstance(param, DTensor))


def install(model: Any) -> None:
    model.forward = _explaining_shards(model.forward)
    for module in model.modules():
        if next(module.parameters(), None) is None:
            continue
        module.__deepcopy__ = module.__reduce_ex__ = _refuse_copy
        if _internals.own_parameters(module):
            module.register_load_state_dict_pre_hook(_take_own_rows)
        if hasattr(module, "save_pretrained"):
            module.save_pretrained = _pointing_to_export(module)


def _refuse_copy(*_: object) -> NoReturn:
    raise DsAccelError(
        "a model sharded at stage 2 or 3 cannot be copied or pickled; copy it before prepare(), "
        "or store it with ds_train.save_checkpoint or ds_train.export"
    )


def _explaining_shards(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise DsAccelError(
                "forward() used a block's parameter outside that block, where stages 2 and 3 hold "
                "only a shard; leave the block out of prepare(units=...), or use stage 1"
            ) from error

    return run


def _pointing_to_export(module: Any) -> Callable[..., Any]:
    save, gathers = module.save_pretrained, hasattr(module, "get_base_model")  # as peft does

    @functools.wraps(save)
    def run(*args: Any, **kwargs: Any) -> Any:
        given: Mapping[str, Any] | None = kwargs.get("state_dict")
        is_whole = given is not None and not any(isinstance(t, DTensor) for t in given.values())
        message = f"save_pretrained() sees only this rank's shards; {_USE_EXPORT}"
        if not (is_whole or gathers):
            raise DsAccelError(message)
        with explaining_mismatch(message):
            return save(*args, **kwargs)

    return run


def _take_own_rows(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Lets `load_state_dict` take whole tensors."""
    for name, param in _internals.own_parameters(module).items():
        value: Any = state.get(prefix + name)
        is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
        if isinstance(param, DTensor) and is_whole and value.shape == param.shape:
            state[prefix + name] = distribute_tensor(
                value.detach(), param.device_mesh, param.placements, src_data_rank=None
            )
