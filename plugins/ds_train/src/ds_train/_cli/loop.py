"""The training loop of `ds-accel train` and `finetune`, as one rank runs it."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
from typing import Any

import torch
import torch.distributed as dist

import ds_accel
import ds_train
from ds_accel import DsAccelError, distributed, ops
from ds_accel.host import HostAccelerator
from ds_train import _buffers
from ds_train._checkpoint import opened
from ds_train._cli.optimizers import set_up
from ds_train._cli.options import ADAMWS
from ds_train._cli.report import Report
from ds_train._cli.task import IGNORED, Batch, Task, summed_loss
from ds_train._process_group import on_every_rank

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def run(options: argparse.Namespace, task: Task) -> None:
    accelerator = ds_accel.get_accelerator()
    if isinstance(accelerator, HostAccelerator) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), accelerator.core_count()))
    distributed.init_process_group()
    try:
        _Run(options, task).train()
    finally:
        dist.destroy_process_group()


class _Run:
    def __init__(self, options: argparse.Namespace, task: Task) -> None:
        self.options, self.task = options, task
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.accelerator = accelerator = ds_accel.get_accelerator()
        self.device, dtype = accelerator.device(), DTYPES[options.dtype]
        self.timer = accelerator.timer()
        torch.manual_seed(options.seed)
        try:
            self.model, self.optimizer = set_up(task, dtype, options)
        except ValueError as error:  # about the user's weights, or a model that cannot be sharded
            raise DsAccelError(str(error)) from error
        self.talks_itself = options.optimizer not in ADAMWS
        self.on_ddp = not self.talks_itself and options.stage < 2
        is_lean = options.optimizer == "lean-adamw"
        method = options.optimizer if self.talks_itself else f"stage {options.stage}"
        setup = f"{method}, {options.dtype}{', lean' * is_lean}{', offload' * options.offload}, "
        if self.talks_itself:
            kernel = ops.selected_kernel("compress_signs", self.device, torch.float32)
        else:
            home = "cpu" if options.offload else self.device
            kernel = ops.selected_kernel("lean_adamw" if is_lean else "adam", home, dtype)
        self.parameter_count = sum(param.numel() for param in self.model.parameters())
        heading = {
            "device": f"{accelerator.name} ({accelerator.device_description()})",
            "setup": f"{setup}{self.ranks} rank{'s' * (self.ranks > 1)} on {dist.get_backend()}",
            "kernel": kernel,
            "parameters": self.parameter_count,
            **task.describe_model(self.model),
            "data": task.description,
        }
        self.report = Report(options, self.rank, heading)
        self.count = 0  # of tokens or images, over all ranks
        for note in task.notes:
            self.report.note(note)

    def train(self) -> None:
        options = self.options
        done = self._resume() if options.resume else 0
        self.report.evaluation(done, *self._evaluate(done))
        if options.save and options.save != options.resume:
            self._save(done)  # finds a folder that cannot be written before any work is lost
        throttle = self.accelerator.throttle(2)
        for step in self.report.steps(done):
            with throttle:
                self._step(step)
            reports = step % options.eval_every == 0 or step == options.steps
            saves = options.save and (step % options.save_every == 0 or step == options.steps)
            if reports or saves:
                loss, accuracy = self._evaluate(step)
            if reports:
                self.report.evaluation(step, loss, accuracy)
            if saves and self._is_sound(step, loss):
                self._save(step)
        if self.task.export is not None:
            with self.timer.section("export"):
                self.report.note(self.task.export(self.model))
        if self.talks_itself:
            trained = sum(param.numel() for param in self.model.parameters() if param.requires_grad)
            ring = 2 * (self.ranks - 1) * 4 * trained // self.ranks
            self.report.traffic(self.optimizer.bytes_sent, ring * (options.steps - done))
        self.report.finish(self.task.unit, self.count, self.timer.totals(), self._peak_memory())

    def _step(self, step: int) -> None:
        options, timer = self.options, self.timer
        with timer.section("data"):
            # Every rank draws the whole batch, so the data is the same at any world size.
            batch = self.task.batch(step)
            self.count += self.task.count(batch[0])
            share = self.ranks / int((batch[1] != IGNORED).sum())
            inputs, targets = (
                tensor.tensor_split(self.ranks)[self.rank].tensor_split(options.accumulate)
                for tensor in batch
            )
        for number, part in enumerate(zip(inputs, targets, strict=True), start=1):
            put_off = number < options.accumulate and self.on_ddp
            with self.model.no_sync() if put_off else contextlib.nullcontext():
                with timer.section("forward"):
                    loss = self.task.total_loss(self.model, part, self.device) * share
                with timer.section("backward"):
                    loss.backward()
        with timer.section("optimizer"):
            self.optimizer.param_groups[0]["lr"] = options.lr * _schedule(step, options.steps)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def _evaluate(self, step: int) -> tuple[float, float]:
        if self.talks_itself:
            self.optimizer.synchronize()
            _buffers.synchronize(self.model, self.device)  # as DDP would
        loss, accuracy = self._measure(self.task.held_out())
        if not math.isfinite(loss):
            raise DsAccelError(f"the loss is {loss} at step {step}; lower --lr")
        return loss, accuracy

    def _measure(self, batch: Batch) -> tuple[float, float]:
        inputs, targets = batch
        self.model.eval()
        with self.timer.section("evaluation"), torch.no_grad():
            sums = torch.zeros(2, device=self.device)
            for rows in torch.arange(len(inputs)).split(self.task.evaluation_batch * self.ranks):
                mine = rows.tensor_split(self.ranks)[self.rank]
                # A rank with nothing left must still join the others' forward pass.
                taken = mine if len(mine) else rows[:1]
                part = inputs[taken], targets[taken]
                logits, answers = self.task.predict(self.model, part, self.device)
                if len(mine):
                    sums[0] += summed_loss(logits, answers)
                    sums[1] += (logits.argmax(-1) == answers).sum()
            dist.all_reduce(sums)
            loss, accuracy = (sums / int((targets != IGNORED).sum())).tolist()
        self.model.train()
        return loss, accuracy

    def _is_sound(self, step: int, loss: float) -> bool:
        """A model that has only overfitted still knows the batch that it has just seen."""
        best = min(self.report.losses.values())
        limit = 1.5 * best + 1
        if loss <= limit or self._measure(self.task.batch(step))[0] <= limit:
            return True
        message = f"the loss has risen from {best:.3f} to {loss:.3f}, so step {step} is not saved"
        if step == self.options.steps:
            raise DsAccelError(f"{message}; lower --lr")
        self.report.note(message)
        return False

    def _save(self, step: int) -> None:
        run, losses = self.task.identity, self.report.losses
        extra = {"step": step, "run": run, "losses": losses, "lr": self.options.lr}
        with self.timer.section("saving"):
            ds_train.save_checkpoint(
                self.options.save, self.model, self.optimizer, extra, exclude_frozen=True
            )

    def _resume(self) -> int:
        folder = self.options.resume
        with opened(folder, tensors=False) as stored:
            self._check_same_run(stored.rest["extra"])
        extra = ds_train.load_checkpoint(folder, self.model, self.optimizer)
        self.report.losses.update(extra["losses"])
        self.report.note(f"resuming from step {extra['step']} in {folder}")
        return int(extra["step"])

    def _check_same_run(self, extra: Any) -> None:
        options, identity = self.options, self.task.identity
        run = extra.get("run") if isinstance(extra, dict) else None
        if not isinstance(run, dict) or run.keys() != identity.keys():
            raise DsAccelError(f"{options.resume} was not saved by ds-accel {options.command}")
        anew = f"; to start anew, remove {options.resume} or use another folder"
        for name, value in identity.items():
            if run[name] != value and name == "weights":
                raise DsAccelError(
                    f"the weights of --model have changed since the checkpoint{anew}"
                )
            if run[name] != value:
                flag = f"--{name.replace('_', '-')}"
                given = f"with {flag} {run[name]}" if run[name] is not None else f"without {flag}"
                raise DsAccelError(f"the checkpoint was made {given}{anew}")
        is_finished = extra["step"] == options.steps and extra.get("lr", options.lr) != options.lr
        if extra["step"] > options.steps or is_finished:
            raise DsAccelError(f"the checkpoint is at step {extra['step']}; raise --steps{anew}")

    def _peak_memory(self) -> int | None:
        try:
            mine = self.accelerator.max_memory_allocated()
        except ds_accel.DeviceError:  # some sandboxes do not tell
            mine = 0
        return max(on_every_rank(lambda: mine)) or None


def _schedule(step: int, steps: int) -> float:
    """A short warm-up, then a cosine down to a tenth."""
    warm_up = min(1.0, step / (0.05 * steps))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))
