"""One epoch of SmolLM2-135M over uneven chats, as whole processes: `finetune` beside TRL.

Time and peak memory cover imports, loading, two evaluations, a checkpoint and the saved model.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from harness import AVX2_ONLY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED, HELD_OUT = 96, 10
MODULES = (
    "argparse asyncio calendar collections configparser csv datetime decimal difflib fractions "
    "functools heapq inspect ipaddress json logging pathlib pickle random shutil statistics "
    "subprocess tarfile tempfile textwrap threading zipfile"
)
OURS = {
    "ds-accel": [],
    "ds-accel-adamw": ["--optimizer", "adamw"],
    "ds-accel-fp32": ["--dtype", "fp32"],
    "ds-accel-fp32-lean": ["--dtype", "fp32", "--optimizer", "lean-adamw"],
}
TUNED = {"padding_free": True, "gradient_checkpointing": False, "max_length": None}
PEERS = {
    "trl": {"bf16": True},
    "trl-tuned": {"bf16": True, **TUNED},
    "trl-fp32": {"bf16": False},
    "trl-fp32-tuned": {"bf16": False, **TUNED},
}


class Result(NamedTuple):
    seconds: float
    mebibytes: float
    output: str | None  # None if it ran out of time


def write_chats(folder: Path) -> None:
    """Questions about the standard library, answered by its docstrings."""
    answers = {
        f"{module}.{name}": text
        for module in MODULES.split()
        for name, member in vars(importlib.import_module(module)).items()
        if name[0] != "_" and getattr(member, "__module__", "") in (module, f"_{module}")
        if 30 < len(text := inspect.getdoc(member) or "") < 2200
    }
    lines = [
        json.dumps({"messages": [{"role": "user", "content": f"What does {name} do?"}, answer]})
        for name in random.Random(0).sample(sorted(answers), TRAINED + HELD_OUT)
        for answer in [{"role": "assistant", "content": answers[name]}]
    ]
    (folder / "train.jsonl").write_text("\n".join(lines[:TRAINED]))
    (folder / "held_out.jsonl").write_text("\n".join(lines[TRAINED:]))


def train_with_trl(name: str) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    train, held_out = (
        Dataset.from_list(list(map(json.loads, Path(f"{part}.jsonl").read_text().splitlines())))
        for part in ("train", "held_out")
    )
    settings = {"num_train_epochs": 1, "eval_strategy": "epoch", "eval_on_start": True}
    config = SFTConfig("out", use_cpu=True, report_to=[], **settings, **PEERS[name])
    trainer = SFTTrainer(MODEL, config, train_dataset=train, eval_dataset=held_out)
    trainer.train()
    trainer.save_model()


def measure(name: str, folder: Path, patience: float) -> Result:
    command = [sys.executable, os.path.abspath(__file__), "--peer", name]
    if name in OURS:
        command = [sys.executable, "-m", "ds_accel", "finetune", "--model", MODEL, "--out", "out"]
        command += ["--data", "train.jsonl", "--eval-data", "held_out.jsonl"]
        command += ["--epochs", "1", "--json", *OURS[name]]
    shutil.rmtree(folder / "out", ignore_errors=True)
    os.sync()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=log)
        (alarm := threading.Timer(patience, process.kill)).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        alarm.cancel()
        output.seek(0), log.seek(0)
        if status and seconds < patience:
            raise SystemExit(f"{name} failed:\n{log.read()}")
        return Result(seconds, usage.ru_maxrss / 1024, None if status else output.read())


def describe(name: str, result: Result) -> str:
    line = f"{name:<19}{result.seconds:6.1f} s {result.mebibytes:7,.0f} MiB"
    if result.output is None:
        return f"{line}  stopped unfinished"
    if name in PEERS:
        return line
    report = json.loads(result.output)
    first, *_, last = report["held_out_loss"].values()
    beside = sum(report["seconds"].get(part, 0) for part in ("evaluation", "saving", "export"))
    return (
        f"{line}  {report['tokens_per_second']:.0f} tokens/s, held-out loss {first:.4f} to "
        f"{last:.4f}, {beside / result.seconds:.1%} saving and evaluating; {report['device']}"
    )


def peers_in_reach() -> list[str]:
    """Without native bf16, TRL takes hours in its default precision."""
    probe = "import ds_accel; print(ds_accel.get_accelerator().native_dtypes())"
    is_native = b"bfloat16" in subprocess.check_output([sys.executable, "-c", probe])
    return [name for name, settings in PEERS.items() if settings["bf16"] == is_native]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=[*OURS, *PEERS], help="by default, those in reach")
    add("--rounds", type=int, default=3)
    add("--patience", type=float, default=900, help="seconds after which a run is stopped")
    add("--avx2", action="store_true", help="hold everyone to AVX2")
    add("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return train_with_trl(options.peer)
    os.environ.update(AVX2_ONLY if options.avx2 else {}, DS_ACCEL_DEVICE="cpu")
    results: dict[str, list[Result]] = {
        name: [] for name in options.contenders or ["ds-accel", *peers_in_reach()]
    }
    with tempfile.TemporaryDirectory() as folder:
        write_chats(Path(folder))
        for _ in range(options.rounds):
            for name, found in results.items():
                found.append(measure(name, Path(folder), options.patience))
                print(describe(name, found[-1]), flush=True)
    medians = {
        name: [statistics.median(result[column] for result in found) for column in (0, 1)]
        for name, found in results.items()
    }
    for peer in (name for name in medians if name in PEERS and "ds-accel" in medians):
        (seconds, memory), (our_seconds, our_memory) = medians[peer], medians["ds-accel"]
        print(f"{seconds / our_seconds:.2f}x {peer}, in {our_memory / memory:.0%} of its memory")


if __name__ == "__main__":
    main()
