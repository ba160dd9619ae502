"""The training loop of `ds-accel train`, as one rank runs it."""

from __future__ import annotations

import argparse
import contextlib
import math
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import ds_accel
import ds_train
from ds_accel import DsAccelError, distributed, ops
from ds_accel.host import HostAccelerator
from ds_train import _buffers
from ds_train._cli.image import ImageTask
from ds_train._cli.optimizers import set_up
from ds_train._cli.report import Report
from ds_train._cli.text import TextTask

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_EVALUATION_BATCH = 128
# A resumed run must be the same run: these decide its model and its batches.
_IDENTITY = ("task", "context", "width", "layers", "heads", "seed", "batch_size")


def train(options: argparse.Namespace) -> None:
    task = (ImageTask if options.task == "image" else TextTask)(options)
    accelerator = ds_accel.get_accelerator()
    if isinstance(accelerator, HostAccelerator) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), accelerator.core_count()))
    distributed.init_process_group()
    try:
        _Run(options, task).train()
    finally:
        dist.destroy_process_group()


class _Run:
    def __init__(self, options: argparse.Namespace, task: TextTask | ImageTask) -> None:
        self.options, self.task = options, task
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.accelerator = accelerator = ds_accel.get_accelerator()
        self.device, dtype = accelerator.device(), _DTYPES[options.dtype]
        self.timer = accelerator.timer()
        torch.manual_seed(options.seed)
        self.model, self.optimizer = set_up(task.model(), dtype, options)
        self.on_ddp = options.optimizer == "adamw" and options.stage < 2
        self.talks_itself = options.optimizer != "adamw"
        method = options.optimizer if self.talks_itself else f"stage {options.stage}"
        setup = f"{method}, {options.dtype}{', offload' * options.offload}, "
        if self.talks_itself:
            kernel = ops.selected_kernel("compress_signs", self.device, torch.float32)
        else:
            kernel = ops.selected_kernel("adam", "cpu" if options.offload else self.device, dtype)
        self.parameter_count = sum(param.numel() for param in self.model.parameters())
        heading = {
            "device": f"{accelerator.name} ({accelerator.device_description()})",
            "setup": f"{setup}{self.ranks} rank{'s' * (self.ranks > 1)} on {dist.get_backend()}",
            "kernel": kernel,
            "parameters": self.parameter_count,
            "data": task.description,
        }
        self.report = Report(options, self.rank, heading)
        self.identity = {name: getattr(options, name) for name in _IDENTITY}

    def train(self) -> None:
        options = self.options
        done = self._resume() if options.resume else 0
        self._evaluate(done)
        if options.save and options.save != options.resume:
            self._save(done)  # finds a folder that cannot be written before any work is lost
        throttle = self.accelerator.throttle(2)
        for step in self.report.steps(done):
            with throttle:
                self._step(step)
            if step % options.eval_every == 0 or step == options.steps:
                self._evaluate(step)
            if options.save and (step % options.save_every == 0 or step == options.steps):
                self._save(step)
        count = (options.steps - done) * options.batch_size * self.task.units_per_example
        if self.talks_itself:
            ring = 2 * (self.ranks - 1) * 4 * self.parameter_count // self.ranks
            self.report.traffic(self.optimizer.bytes_sent, ring * (options.steps - done))
        self.report.finish(self.task.unit, count, self.timer.totals())

    def _step(self, step: int) -> None:
        options, timer = self.options, self.timer
        with timer.section("data"):
            # Every rank draws the whole batch, so the data is the same at any world size.
            generator = torch.Generator().manual_seed(options.seed * 1_000_003 + step)
            inputs, targets = (
                tensor.tensor_split(self.ranks)[self.rank]
                .to(self.device)
                .tensor_split(options.accumulate)
                for tensor in self.task.batch(options.batch_size, generator)
            )
        for number, (examples, answers) in enumerate(zip(inputs, targets, strict=True), start=1):
            # Putting off the reduction would cost stages 2 and 3 their sharded gradients.
            put_off = number < options.accumulate and self.on_ddp
            with self.model.no_sync() if put_off else contextlib.nullcontext():
                with timer.section("forward"):
                    share = len(examples) * self.ranks / options.batch_size
                    loss = _losses(self.model(examples), answers).mean() * share
                with timer.section("backward"):
                    loss.backward()
        with timer.section("optimizer"):
            self.optimizer.param_groups[0]["lr"] = options.lr * _schedule(step, options.steps)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def _evaluate(self, step: int) -> None:
        if self.talks_itself:
            self.optimizer.synchronize()
            for buffer in self.model.buffers():  # as DDP would
                _buffers.broadcast(buffer)
        self.model.eval()
        with self.timer.section("evaluation"), torch.no_grad():
            inputs, targets = self.task.held_out()
            sums = torch.zeros(2, device=self.device)
            for rows in torch.arange(len(inputs)).split(_EVALUATION_BATCH * self.ranks):
                mine = rows.tensor_split(self.ranks)[self.rank]
                # A rank with nothing left must still join the others' forward pass.
                logits = self.model(inputs[mine if len(mine) else rows[:1]].to(self.device))
                logits, answers = logits[: len(mine)], targets[mine].to(self.device)
                sums[0] += _losses(logits, answers).sum()
                sums[1] += (logits.argmax(-1) == answers).sum()
            dist.all_reduce(sums)
            loss, accuracy = (sums / targets.numel()).tolist()
        self.model.train()
        if not math.isfinite(loss):
            raise DsAccelError(f"the loss is {loss} at step {step}; lower --lr")
        self.report.evaluation(step, loss, accuracy)

    def _save(self, step: int) -> None:
        extra = {"step": step, "run": self.identity, "losses": self.report.losses}
        with self.timer.section("saving"):
            ds_train.save_checkpoint(self.options.save, self.model, self.optimizer, extra)

    def _resume(self) -> int:
        extra = ds_train.load_checkpoint(self.options.resume, self.model, self.optimizer)
        if not isinstance(extra, dict) or "run" not in extra:
            raise DsAccelError(f"{self.options.resume} was not saved by ds-accel train")
        for name, value in self.identity.items():
            if extra["run"][name] != value:
                flag = f"--{name.replace('_', '-')}"
                raise DsAccelError(f"the checkpoint was made with {flag} {extra['run'][name]}")
        if extra["step"] > self.options.steps:
            raise DsAccelError(f"the checkpoint is at step {extra['step']}; raise --steps")
        self.report.losses.update(extra["losses"])
        return int(extra["step"])


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    flat = logits.flatten(0, -2).float()
    return nn.functional.cross_entropy(flat, targets.flatten(), reduction="none")


def _schedule(step: int, steps: int) -> float:
    """A short warm-up, then a cosine down to a tenth."""
    warm_up = min(1.0, step / (0.05 * steps))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))
