"""The training loop of `ds-accel train` and `finetune`, as one rank runs it."""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import ds_accel
import ds_train
from ds_accel import DsAccelError, distributed, ops
from ds_accel.commands import fit_threads
from ds_train._cli.footprint import reserve_disk, size_text, weights_in
from ds_train._cli.interruption import deferring_signals
from ds_train._cli.optimizers import set_up
from ds_train._cli.options import ADAMWS
from ds_train._cli.report import Report
from ds_train._cli.results import Results, Score
from ds_train._cli.task import DTYPES, Scores, Share, Task
from ds_train._data.packing import MicroBatch
from ds_train._process_group import on_every_rank
from ds_train._zero import buffer_sync

_HOPELESS = 50  # steps, if all of them were skipped
_LEAST_SECONDS_UNSAVED, _TRAINED_FOR_EACH_SAVED = 120, 40  # the second is a ratio of times


@contextlib.contextmanager
def as_a_rank() -> Iterator[None]:
    fit_threads()
    distributed.init_process_group()
    try:
        yield
    finally:
        dist.destroy_process_group()


def run(
    options: argparse.Namespace,
    task: Task,
    earlier: dict[str, Any] | None,
    results: Results | None = None,
) -> None:
    """`earlier` is from the checkpoint to resume. With `results`, the run ends in an export."""
    _Run(options, task, results).train(earlier)


def measure(
    model: nn.Module,
    score: Callable[[nn.Module, MicroBatch], Scores],
    shares: Iterable[Share],
) -> tuple[float, float]:
    """The mean loss and the accuracy, over all ranks."""
    device, targets = ds_accel.get_accelerator().device(), 0
    sums = torch.zeros(2, dtype=torch.float64)
    model.eval()
    with torch.no_grad():
        for share in shares:
            targets += share.targets
            part = torch.zeros(2, device=device)
            for batch in share.micro_batches:
                losses, hits = score(model, batch.to(device))
                part += torch.stack([losses.sum(), hits.sum(dtype=torch.float32)])
            dist.all_reduce(part)
            sums += part.cpu()
    model.train()
    loss, accuracy = (sums / targets).tolist()
    return loss, accuracy


class _Run:
    def __init__(self, options: argparse.Namespace, task: Task, results: Results | None) -> None:
        self.options, self.task, self.results = options, task, results
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.accelerator = accelerator = ds_accel.get_accelerator()
        self.device, dtype = accelerator.device(), DTYPES[options.dtype]
        self.timer = accelerator.timer()
        torch.manual_seed(options.seed)
        model = task.model()
        disk = reserve_disk(model, options) if options.save else 0
        try:
            self.model, self.optimizer = set_up(model, task, dtype, options)
        except ValueError as error:  # about the user's weights, or a model that cannot be sharded
            raise DsAccelError(str(error)) from error
        self.talks_itself = options.optimizer not in ADAMWS
        self.on_ddp = not self.talks_itself and options.stage < 2
        is_lean = options.optimizer == "lean-adamw"
        method = options.optimizer
        method = method if self.talks_itself else f"stage {options.stage}, {method}"
        setup = f"{method}, {options.dtype}{', offload' * options.offload}, "
        if self.talks_itself:
            kernel = ops.selected_kernel("compress_signs", self.device, torch.float32)
        else:
            home = "cpu" if options.offload else self.device
            kernel = ops.selected_kernel("lean_adamw" if is_lean else "adam", home, dtype)
        heading = {
            "device": f"{accelerator.name} ({accelerator.device_description()})",
            "setup": f"{setup}{self.ranks} rank{'s' * (self.ranks > 1)} on {dist.get_backend()}",
            "kernel": kernel,
            "parameters": weights_in(self.model),
            **task.start(self.model),
            **({"disk": f"up to {size_text(disk)}"} if disk else {}),
            "data": task.description,
        }
        self.report = Report(options, self.rank, heading)
        self.count = self.skipped = 0  # of tokens or images over all ranks, and of steps
        self.metrics: dict[str, Any] = {}  # of the latest step
        self.is_time_to_save = self.must_stop = False
        self.signals: list[int] = []
        self.save_at = time.monotonic() + _LEAST_SECONDS_UNSAVED
        for note in task.notes:
            self.report.note(note)

    def train(self, earlier: dict[str, Any] | None) -> None:
        options = self.options
        done = self._resume() if earlier else 0
        if self.results:
            self.results.start(done)
        self._log({"step": done}, self._evaluate(done), is_new=not done)
        throttle = self.accelerator.throttle(2)
        with deferring_signals(bool(options.save)) as self.signals:
            for step in self.report.steps(done):
                with throttle:
                    self._step(step)
                self._after_step(step)
        if self.skipped:
            self.report.skipped(self.skipped)
        if self.results:
            with self.timer.section("export"):
                self.results.export(self.model, self.task.companions())
            self.report.exported(self.results.best)
        if self.talks_itself:
            trained = sum(param.numel() for param in self.model.parameters() if param.requires_grad)
            ring = 2 * (self.ranks - 1) * 4 * trained // self.ranks
            self.report.traffic(self.optimizer.bytes_sent, ring * (options.steps - done))
        self.report.finish(self.task.unit, self.count, self.timer.totals(), self._peak_memory())

    def _after_step(self, step: int) -> None:
        options, is_last = self.options, step == self.options.steps
        if self.skipped == step and (is_last or step == _HOPELESS):
            raise DsAccelError(
                f"all {step} steps were skipped, since their gradients were not finite; "
                "the model's weights may be damaged"
            )
        is_due = step % options.save_every == 0 if options.save_every else self.is_time_to_save
        saves = options.save and (is_due or is_last or self.must_stop) and self.skipped < step
        reports = step % options.eval_every == 0 or is_last
        self.report.training(step, self.metrics["loss"])
        score = self._evaluate(step, reports) if reports or saves else None
        self._log(self.metrics, score if reports else None)
        if saves and self._is_sound(score):
            self._save(step)
            if self.must_stop:
                self.report.note(f"stopped, and saved step {step} in {options.save}")
        if self.must_stop:
            raise SystemExit(128 + (self.signals or [signal.SIGINT])[0])

    def _step(self, step: int) -> None:
        options, timer = self.options, self.timer
        with timer.section("data"):
            share = self.task.batch(step)
            self.count += share.size
        totals = torch.zeros(3, device=self.device)
        for number, batch in enumerate(share.micro_batches, start=1):
            put_off = number < len(share.micro_batches) and self.on_ddp
            with self.model.no_sync() if put_off else contextlib.nullcontext():
                with timer.section("forward"):
                    losses, _ = self.task.score(self.model, batch.to(self.device))
                    loss = losses.sum() / share.targets
                with timer.section("backward"):
                    (loss * self.ranks).backward()
            totals[0] += loss.detach()
        rate = options.lr * _schedule(step, options.steps, options.warmup)
        with timer.section("optimizer"):
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.step()
            self.optimizer.zero_grad()
            totals[1], totals[2] = time.monotonic() > self.save_at, len(self.signals)
            dist.all_reduce(totals)
        (mean, *flags), skipped = totals.tolist(), self.optimizer.step_skipped
        self.skipped += skipped
        self.is_time_to_save, self.must_stop = map(bool, flags)  # if any rank says so
        self.metrics = {"step": step, "loss": mean, "lr": rate}
        self.metrics |= {"tokens": share.size, "skipped": skipped}
        if (norm := getattr(self.optimizer, "grad_norm", None)) is not None:
            self.metrics["grad_norm"] = float(norm)

    def _evaluate(self, step: int, reports: bool = True) -> Score | None:
        if self.talks_itself:
            self.optimizer.synchronize()
            buffer_sync.synchronize(self.model, self.device)  # as DDP would
        score = None
        if self.task.holds_out:
            score = Score(step, *self._measure(self.task.held_out()))
            if not math.isfinite(score.loss):
                advice = "lower --lr" if step else "the model's weights may be damaged"
                raise DsAccelError(f"the loss is {score.loss} at step {step}; {advice}")
        if reports:
            self.report.evaluation(step, score)
        if reports and score and self.results and self.skipped < step:
            with self.timer.section("saving"):
                self.results.consider(self.model, score, self._extra(step))
        return score

    def _measure(self, shares: Iterable[Share]) -> tuple[float, float]:
        with self.timer.section("evaluation"):
            return measure(self.model, self.task.score, shares)

    def _log(self, metrics: dict[str, Any], score: Score | None, is_new: bool = True) -> None:
        if score:
            metrics |= {"held_out_loss": score.loss, "held_out_accuracy": score.accuracy}
        if self.results and self.rank == 0 and is_new and len(metrics) > 1:
            self.results.record(metrics)

    def _is_sound(self, score: Score | None) -> bool:
        """A model that has only overfitted still knows the batch that it has just seen."""
        if score is None:
            return True
        best = min(self.report.losses.values())
        limit = 1.5 * best + 1
        if score.loss <= limit or self._measure([self.task.batch(score.step)])[0] <= limit:
            return True
        message = f"the loss has risen from {best:.3f} to {score.loss:.3f}"
        message += f", so step {score.step} is not saved"
        kept = self.results and self.results.best
        if score.step == self.options.steps and not (kept and kept.loss <= limit):
            raise DsAccelError(f"{message}; lower --lr")
        self.report.note(message)
        return False

    def _extra(self, step: int) -> dict[str, Any]:
        progress = {"step": step, "skipped": self.skipped, "losses": self.report.losses}
        extra = {**progress, "run": self.task.identity, "lr": self.options.lr}
        return extra | self.task.remembered() | (self.results.remembered() if self.results else {})

    def _save(self, step: int) -> None:
        options, start = self.options, time.monotonic()
        with self.timer.section("saving"):
            if step == options.steps:  # the files' pages can take the activations' place
                self.accelerator.empty_cache()
            ds_train.save_checkpoint(
                options.save,
                self.model,
                self.optimizer,
                self._extra(step),
                exclude_frozen=options.is_adapter,
            )
        end = time.monotonic()
        self.save_at = end + max(_LEAST_SECONDS_UNSAVED, _TRAINED_FOR_EACH_SAVED * (end - start))

    def _resume(self) -> int:
        folder = self.options.resume
        extra = ds_train.load_checkpoint(folder, self.model, self.optimizer)
        self.report.losses.update(extra["losses"])
        self.skipped = extra.get("skipped", 0)
        self.report.note(f"resuming from step {extra['step']} in {folder}")
        return int(extra["step"])

    def _peak_memory(self) -> int | None:
        try:
            mine = self.accelerator.max_memory_allocated()
        except ds_accel.DeviceError:  # some sandboxes do not tell
            mine = 0
        return max(on_every_rank(lambda: mine)) or None


def _schedule(step: int, steps: int, warmup: float) -> float:
    """A warm-up of so many steps, or of that share of them, and a cosine down to a tenth."""
    rising = warmup * steps if warmup < 1 else warmup
    return (step / rising if step < rising else 1) * (
        0.55 + 0.45 * math.cos(math.pi * step / steps)
    )
