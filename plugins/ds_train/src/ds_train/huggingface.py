"""Our process group, speed-ups and optimizer for transformers' Trainer and TRL's trainers."""

from __future__ import annotations

import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ds_accel
from ds_accel import DsAccelError, UnsupportedError
from ds_accel.distributed import ensure_process_group
from ds_accel.optim import Clipping
from ds_train import _internals
from ds_train._checkpoint.lean_state import CODES
from ds_train._inspection import with_inner
from ds_train._lean.optimizer import LeanAdamW
from ds_train._optimizers import Recipe
from ds_train._process_group import position
from ds_train._trainers import TRAINER_REFUSAL
from ds_train._zero.prepare import is_prepared

try:
    import transformers
    from accelerate import PartialState  # type: ignore[import-untyped]
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from ds_train._fuse.install import fuse_if_possible
except ImportError as error:
    raise ImportError(
        f"ds_train.huggingface needs transformers, accelerate and ds-accel-models ({error})"
    ) from error

__all__ = ["attach", "setup"]

_OPTIMIZER_METHODS = ("create_optimizer", "get_optimizer_cls_and_kwargs")
_TRAINER_OPTIONS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_ADAMWS = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit")
_LEAN_ADAMWS = (
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"),
    *("adamw_torch_8bit", "adamw_torch_4bit"),
)
_TESTED = "pip install 'transformers==5.27.*'"

_is_set_up = False


def setup(*, fast_bf16: bool = True, fast_fp32: bool = True) -> None:
    """Choose the Trainer's device and process group. Call it before making `TrainingArguments`.

    A group that the program has started is kept. False leaves a CPU speed-up as it is.
    """
    global _is_set_up
    if not _is_set_up and _internals.accelerate_has_started(PartialState):
        raise DsAccelError(
            "huggingface.setup() came too late: the device and the process group are already "
            "chosen; call it before making TrainingArguments, an SFTConfig or an Accelerator"
        )
    accelerator = ds_accel.get_accelerator()
    # The Trainer warns about a group in a process that was not launched.
    if "RANK" in os.environ or "WORLD_SIZE" in os.environ:
        ensure_process_group()
    if accelerator.device_type == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"  # or accelerate takes each rank to be alone
    if fast_bf16:
        accelerator.fast_bf16()
    if fast_fp32:
        accelerator.fast_fp32()
    if not _is_set_up:
        arguments: Any = TrainingArguments
        arguments.__post_init__ = _on_our_device(arguments.__post_init__)
        register_optimizer_step_pre_hook(_explain_lean_state)
        _is_set_up = True


def attach(
    trainer: Trainer,
    optimizer: Callable[..., Any] | None = None,
    *,
    fuse: bool = True,
    **options: Any,
) -> None:
    """Make `trainer` step and clip with `FusedAdamW`, or with `optimizer(groups, **options)`.

    The learning rate, weight decay and clipping come from the trainer's arguments. A step with a
    non-finite gradient is skipped, with a warning and a count of `skipped_steps` in the log.
    The model is given `ds_train.fuse` if it is of a supported family, unless `fuse` is False.
    """
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse must be True or False, not {fuse!r}")
    _check_trainer(trainer)
    _check_placement(trainer.args)
    _check_optimizer_settings(trainer)
    if optimizer is None and trainer.args.optim in _LEAN_ADAMWS:
        optimizer = LeanAdamW
    attachment = _Attachment(trainer, optimizer, options)
    attachment.check()
    attachment.install()
    if fuse and trainer.args.n_gpu <= 1:  # with more, the Trainer uses DataParallel
        _fuse_models(trainer)


def _explain_lean_state(optimizer: Any, *_: Any) -> None:
    """Another AdamW loads this state without a word, and then fails on a missing key."""
    is_ours = any(isinstance(part, Clipping) for part in with_inner([optimizer]))
    if not is_ours and any(isinstance(s, dict) and CODES in s for s in optimizer.state.values()):
        raise DsAccelError(
            f"the checkpoint has LeanAdamW's 8-bit state, which {type(optimizer).__name__} cannot "
            "step; call huggingface.attach(trainer) before you resume"
        )


def _fuse_models(trainer: Any) -> None:
    """A reference model must round as the policy does, or their difference would be noise."""
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        return  # the unfused model has already given those
    args, first = trainer.args, next(trainer.model.parameters())
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else first.dtype
    fuse = functools.partial(fuse_if_possible, device=args.device, dtype=dtype)
    kernels = fuse(trainer.model)
    for other in vars(trainer).values() if kernels else ():
        if isinstance(other, nn.Module) and other is not trainer.model:
            fuse(other)
    if kernels and trainer.is_world_process_zero():
        has_own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        but = ", but not the Trainer's own loss" * has_own_loss
        advice = "attach(..., fuse=False) turns this off"
        print(f"ds-accel: the model is fused ({kernels}){but}; {advice}", file=sys.stderr)
    if kernels and trainer.model_init:
        make = trainer.call_model_init

        def make_fused(trial: Any = None) -> Any:
            fuse(model := make(trial))
            return model

        trainer.call_model_init = make_fused


def _on_our_device(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    """transformers has no setting for the default of `use_cpu`, and refuses bf16 without it."""

    @functools.wraps(post_init)
    def run(args: Any) -> None:
        if ds_accel.get_accelerator().device_type == "cpu":
            args.use_cpu = True
        if dist.is_initialized():
            _check_group_settings(args)
        post_init(args)
        _check_placement(args)

    return run


def _check_group_settings(args: Any) -> None:
    way_out = "call ds_accel.distributed.init_process_group({}) before huggingface.setup()"
    if args.ddp_backend not in (None, dist.get_backend()):
        raise DsAccelError(
            f"ddp_backend={args.ddp_backend!r} cannot apply, as the process group already runs on "
            f"{dist.get_backend()}; leave it out, or {way_out.format(repr(args.ddp_backend))}"
        )
    if args.ddp_timeout != TrainingArguments.ddp_timeout:
        dist.group.WORLD.set_timeout(timedelta(seconds=args.ddp_timeout))  # type: ignore[union-attr]


def _check_placement(args: Any) -> None:
    accelerator, size = ds_accel.get_accelerator(), position()[1]
    if args.device.type != accelerator.device_type:
        raise DsAccelError(
            f"the Trainer would use {args.device}, but ds-accel has selected {accelerator.name}; "
            "leave out use_cpu=, and choose the device with DS_ACCEL_DEVICE"
        )
    if args.world_size != size:
        raise DsAccelError(
            f"the process group has {size} ranks, but the Trainer sees {args.world_size}, so they "
            "would train apart; start them with `ds-accel launch` or torchrun"
        )


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach() takes a transformers Trainer, not {type(trainer).__name__}")
    if not _is_set_up:
        raise DsAccelError("call huggingface.setup() first, before making TrainingArguments")
    if isinstance(
        getattr(vars(trainer).get(_internals.NORM_METHOD), "__self__", None), _Attachment
    ):
        raise DsAccelError("this trainer is already attached; call attach() once for each trainer")
    for name in (*_internals.NORM_METHODS, *_OPTIMIZER_METHODS):
        if not callable(getattr(Trainer, name, None)):
            raise UnsupportedError(
                f"the Trainer of transformers {transformers.__version__} has no {name}, which "
                f"attach() relies on; {_TESTED}, or leave out attach()"
            )
        if name in vars(trainer) or getattr(type(trainer), name) is not getattr(Trainer, name):
            raise DsAccelError(
                f"{type(trainer).__name__} has its own {name}, which attach() would bypass; "
                "remove it and use attach(optimizer=...), or leave out attach()"
            )
    _check_engine(trainer)


def _check_engine(trainer: Any) -> None:
    if is_prepared(trainer.model):
        raise DsAccelError(TRAINER_REFUSAL)
    engines = {
        "FSDP": trainer.args.fsdp or trainer.is_fsdp_enabled,
        "DeepSpeed": trainer.args.deepspeed or trainer.is_deepspeed_enabled,
        "a sharded model": any(isinstance(p, DTensor) for p in trainer.model.parameters()),
    }
    for name, is_used in engines.items():
        if is_used:
            raise DsAccelError(
                f"attach() does not work with {name} in the Trainer; leave out one of the two, "
                "or shard with ds_train.prepare(stage=...) in your own loop"
            )


def _check_optimizer_settings(trainer: Any) -> None:
    args, way_out = trainer.args, "choose the optimizer with attach(trainer, optimizer=...)"
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise DsAccelError(
            "the trainer already has an optimizer; call attach() before train(), leave out "
            f"optimizers= and optimizer_cls_and_kwargs=, and {way_out}"
        )
    if trainer.lr_scheduler is not None:
        raise DsAccelError(
            "the trainer already has a scheduler, made for another optimizer; use "
            "lr_scheduler_type=, or override create_scheduler()"
        )
    if (name := getattr(args.optim, "value", args.optim)) not in (*_ADAMWS, *_LEAN_ADAMWS):
        raise DsAccelError(f"attach() would replace optim={name!r}; leave that out, and {way_out}")
    for name in ("optim_args", "optim_target_modules"):
        if getattr(args, name):
            raise DsAccelError(f"attach() would ignore {name}=; leave that out, and {way_out}")


class _Attachment(TrainerCallback):
    """Makes the optimizer when the Trainer asks for it, and reports what each step measured."""

    def __init__(
        self, trainer: Any, factory: Callable[..., Any] | None, options: Mapping[str, Any]
    ) -> None:
        self._trainer, self._factory, self._options = trainer, factory, options
        self._optimizer: Any = None
        self._norm: Tensor | None = None
        self._skipped = 0

    def check(self) -> None:
        model = self._trainer.model
        has_bf16 = any(p.dtype == torch.bfloat16 for p in model.parameters() if p.requires_grad)
        try:
            self._recipe().check(self._groups(model), 0, has_bf16)
        except (TypeError, ValueError) as error:
            given = ", ".join(self._settings())
            raise DsAccelError(
                f"attach() cannot make the optimizer with {given}: {error}"
            ) from error

    def install(self) -> None:
        trainer = self._trainer
        # The Trainer calls the first with nothing, and its result with the model.
        trainer.optimizer_cls_and_kwargs = (lambda: self._build, {})
        setattr(trainer, _internals.CLIP_METHOD, lambda model: None)
        setattr(trainer, _internals.NORM_METHOD, self._promise_norm)
        trainer.callback_handler.callbacks.insert(0, self)  # ahead of those that report the log

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        optimizer = self._trainer.optimizer
        while optimizer is not self._optimizer and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer  # accelerate wraps it
        if optimizer is not self._optimizer:
            raise DsAccelError(
                "the trainer's optimizer was replaced after attach(), so nothing would clip; "
                "choose it with attach(trainer, optimizer=...)"
            )

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._norm is None:
            raise DsAccelError(
                f"the training loop does not call {_internals.NORM_METHOD}, which attach() "
                f"relies on; {_TESTED}, or leave out attach()"
            )
        self._optimizer.max_grad_norm = self._max_grad_norm()

    def on_optimizer_step(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        norm, self._norm = self._norm, None
        # GradScaler does not call an optimizer that is not ours, whose figures are then stale.
        is_stale = self._trainer.accelerator.optimizer_step_was_skipped
        if norm is not None and not is_stale:
            measured = self._optimizer.grad_norm
            norm.copy_(norm.new_zeros(()) if measured is None else measured.reshape(()))
        if is_stale or self._optimizer.step_skipped:
            self._skipped += 1
            if state.is_world_process_zero:
                message = f"step {state.global_step + 1} was skipped: its gradient is not finite"
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def on_log(self, args: Any, state: Any, *_: Any, **given: Any) -> None:
        if self._skipped and given["logs"].keys() & {"loss", "train_loss"}:
            given["logs"]["skipped_steps"] = state.log_history[-1]["skipped_steps"] = self._skipped
            self._skipped = 0

    def _promise_norm(self, model: nn.Module, grad_norm: object = None) -> Tensor:
        """The Trainer asks before the step and reads after it, so the step can fill this in."""
        if self not in self._trainer.callback_handler.callbacks:
            raise DsAccelError("attach()'s callback was removed; keep it, or leave out attach()")
        self._norm = torch.full((), math.nan, device=self._trainer.args.device)
        return self._norm

    def _build(self, model: nn.Module) -> Optimizer:
        groups, device = self._groups(model), self._trainer.args.device
        self._optimizer = optimizer = self._recipe().build(groups, 0, device)
        return optimizer

    def _recipe(self) -> Recipe:
        return Recipe(self._factory, {**self._settings(), "max_grad_norm": self._max_grad_norm()})

    def _max_grad_norm(self) -> float:
        return max(0.0, float(self._trainer.args.max_grad_norm))

    def _settings(self) -> dict[str, Any]:
        args, default = self._trainer.args, TrainingArguments
        settings, sources = {"lr": args.learning_rate}, dict(_TRAINER_OPTIONS)
        # The defaults are Adam's, which another optimizer might not take or want.
        if (args.adam_beta1, args.adam_beta2) != (default.adam_beta1, default.adam_beta2):
            settings["betas"] = (args.adam_beta1, args.adam_beta2)
            sources["betas"] = "adam_beta1 and adam_beta2"
        if args.adam_epsilon != default.adam_epsilon:
            settings["eps"], sources["eps"] = args.adam_epsilon, "adam_epsilon"
        for name, source in sources.items():
            if name in self._options:
                raise DsAccelError(f"leave {name}= out of attach(); TrainingArguments has {source}")
        return {**settings, **self._options}

    def _groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The Trainer's own two, even if one is empty, so that checkpoints move both ways."""
        decaying = set(self._trainer.get_decay_parameter_names(model))
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        return [
            {
                "params": [p for name, p in trained.items() if (name in decaying) == decays],
                "weight_decay": self._trainer.args.weight_decay if decays else 0.0,
            }
            for decays in (True, False)
        ]
