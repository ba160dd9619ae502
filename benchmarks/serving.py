"""The engine and `ds-accel serve`, beside llama.cpp's fastest 4-bit format on the same weights.

llama.cpp runs in this process, with its requests batched continuously, and pays for no server.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import BuiltinMethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoTokenizer

import ds_accel
import ds_infer
import ds_models
import harness
from decoders import TEXT, bytes_per_step, hold_to_avx2
from ds_infer._kernels import Program

FORMATS = ["Q4_0", "IQ4_XS", "Q4_K_M"]
USUAL_WINNER = "llama.cpp Q4_0, flash"
PROMPT, TOKENS = 256, 48  # of one request
CROWD, CROWD_TOKENS, GAP = [32, 96, 48, 80, 64, 40, 88, 64], 128, 0.25  # GAP is in seconds


class Job(NamedTuple):
    arrival: float
    prompt: list[int]
    tokens: int


Times = list[list[float]]  # of each job's tokens, in seconds from the start
Contender = Callable[[list[Job]], Times]


def in_steps(
    jobs: list[Job], submit: Callable[[int], None], step: Callable[[], list[int]]
) -> Times:
    """`step` gives the jobs that got a token."""
    times: Times = [[] for _ in jobs]
    start, arrived = time.perf_counter(), 0
    while any(len(own) < job.tokens for own, job in zip(times, jobs, strict=True)):
        while arrived < len(jobs) and jobs[arrived].arrival <= time.perf_counter() - start:
            submit(arrived)
            arrived += 1
        for number in step():
            times[number].append(time.perf_counter() - start)
    return times


def through_engine(engine: ds_infer.Engine, jobs: list[Job]) -> Times:
    numbers = {}

    def submit(number: int) -> None:
        _, prompt, tokens = jobs[number]
        request = engine.request(prompt, max_new_tokens=tokens, temperature=0, ignore_eos=True)
        numbers[request] = number
        engine.submit(request)

    return in_steps(jobs, submit, lambda: [numbers[update.request] for update in engine.step()])


def through_llama_cpp(peer: Any, jobs: list[Job]) -> Times:
    peer.reset()
    pending, left = {}, [job.tokens for job in jobs]

    def step() -> list[int]:
        numbers = list(pending)
        for number, row in zip(numbers, peer.step(pending) if pending else (), strict=True):
            pending[number], left[number] = [int(row[0].argmax())], left[number] - 1
            if not left[number]:
                del pending[number]
        return numbers

    return in_steps(jobs, lambda number: pending.update({number: jobs[number].prompt}), step)


def through_http(port: int, name: str, jobs: list[Job]) -> Times:
    def ask(job: Job) -> list[float]:
        time.sleep(job.arrival)
        body = {"model": name, "prompt": job.prompt, "max_tokens": job.tokens, "temperature": 0}
        body |= {"stream": True, "ignore_eos": True}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            lines = connection.getresponse()
            return [time.perf_counter() - start for line in lines if line.startswith(b"data: {")]

    with ThreadPoolExecutor(len(jobs)) as clients:
        start = time.perf_counter()
        return list(clients.map(ask, jobs))


@contextlib.contextmanager
def server(options: Any) -> Iterator[Contender]:
    command = [sys.executable, "-m", "ds_accel", "serve", "--model", options.model, "--port", "0"]
    with subprocess.Popen([*command, "--quantize", "int4"], stderr=subprocess.PIPE) as process:
        try:
            port = int(re.search(rb":(\d+)/v1", process.stderr.readline())[1])
            yield partial(through_http, port, options.model)
        finally:
            process.terminate()


def peers(options: Any) -> dict[str, Contender]:
    import llama_cpp_peer  # only now, when the environment names the build to load

    if options.avx2 and llama_cpp_peer.uses_avx512():
        raise SystemExit("this llama.cpp was built with AVX-512")
    found = {}
    with tempfile.TemporaryDirectory() as temporary:
        floats = Path(options.gguf or temporary, "model.gguf")
        if not floats.exists():
            llama_cpp_peer.write_gguf(options.model, floats)
        for kind, flash in itertools.product(options.formats, (False, True)):
            if not (path := floats.with_stem(kind)).exists():
                llama_cpp_peer.quantize_gguf(floats, kind)
            peer = llama_cpp_peer.LlamaCpp(path, PROMPT + TOKENS, flash, len(CROWD))
            found[f"llama.cpp {kind}{', flash' * flash}"] = partial(through_llama_cpp, peer)
    return found


class Workloads:
    """Every prompt starts at another place in the text, so that no cache has it."""

    def __init__(self, words: list[int]) -> None:
        self._words, self._places = words * 3, itertools.count(0, 7)

    def prompt(self, length: int) -> list[int]:
        start = next(self._places)
        return self._words[start : start + length]

    def one(self, share: float = 1) -> list[Job]:
        return [Job(0, self.prompt(int(PROMPT * share)), int(TOKENS * share))]

    def eight(self, share: float = 1) -> list[Job]:
        return [
            Job(n * GAP * share, self.prompt(int(length * share)), int(CROWD_TOKENS * share))
            for n, length in enumerate(CROWD)
        ]


def rates(run: Contender, jobs: list[Job]) -> dict[str, float]:
    times = run(jobs)
    if len(jobs) > 1:
        return {"eight requests": sum(job.tokens for job in jobs) / max(map(max, times))}
    (first, *_, last), (_, prompt, tokens) = times[0], jobs[0]
    return {"prefill": len(prompt) / first, "decoding": (tokens - 1) / (last - first)}


def fastest(contenders: dict[str, Contender], jobs: list[Job]) -> dict[str, Contender]:
    """The best at each measure in a short trial. That is noisy, so the usual winner stays too."""
    found = {name: rates(run, jobs) for name, run in contenders.items()}
    best = {max(found, key=lambda name: found[name][key]) for key in next(iter(found.values()))}
    return {name: run for name, run in contenders.items() if name in {*best, USUAL_WINNER}}


def race(
    contenders: dict[str, Contender], make: Callable[[], list[Job]], rounds: int
) -> tuple[dict[str, dict[str, float]], float]:
    """Each measure's medians, and the memory's bandwidth meanwhile."""
    samples: dict[str, dict[str, list[float]]] = {}
    names, data, limits = list(contenders), torch.rand(2, 2**27), []
    for number in range(rounds):
        jobs, shift = make(), number % len(names)  # nobody always goes first
        for name in names[shift:] + names[:shift]:
            limits.append(data.nbytes / harness.race({"sum": data.sum}, 3)["sum"])
            for measure, rate in rates(contenders[name], jobs).items():
                samples.setdefault(measure, {}).setdefault(name, []).append(rate)
    medians = {m: {n: statistics.median(v) for n, v in each.items()} for m, each in samples.items()}
    return medians, statistics.median(limits)


def python_per_token(engine: ds_infer.Engine, jobs: list[Job]) -> float:
    """The time of a decoding step outside the native kernels, with torch's small operators."""
    spent, steps = [0.0], []

    def timed(program: Program) -> None:
        for each in program._calls:
            start = time.perf_counter()
            each()
            if not isinstance(each, partial | BuiltinMethodType):
                spent[0] += time.perf_counter() - start

    (job,) = jobs
    with mock.patch.object(Program, "__call__", timed):
        start = time.perf_counter()
        for _ in engine.stream(job.prompt, max_new_tokens=job.tokens, ignore_eos=True):
            steps.append(time.perf_counter() - start - spent[0])
            start, spent[0] = time.perf_counter(), 0.0
    return statistics.median(steps[2:])


def turns(engine: ds_infer.Engine, text: str) -> tuple[float, float, int]:
    """The waits for the first two replies of a long chat, and its first prompt's length."""
    chat, waits, lengths = [], [], []
    for said in (f"{text}\n\nSummarize this.", "Who is the licensor?"):
        chat.append({"role": "user", "content": said})
        start, updates = time.perf_counter(), engine.stream(chat, max_new_tokens=40, temperature=0)
        request = next(updates).request
        waits.append(time.perf_counter() - start), lengths.append(request.prompt_length)
        list(updates)
        chat.append({"role": "assistant", "content": request.result().text})
    return *waits, lengths[0]


def speculation(engines: list[ds_infer.Engine], said: str) -> float:
    """The two engines take turns, a token at a time."""
    chat, seconds, replies = [{"role": "user", "content": said}], [0.0, 0.0], [[], []]
    streams = [engine.stream(chat, max_new_tokens=96, ignore_eos=True) for engine in engines]
    for place, (side, stream) in itertools.product(range(96), enumerate(streams)):
        start = time.perf_counter()
        replies[side].append(next(stream).token)
        seconds[side] += (time.perf_counter() - start) * bool(place)
    assert replies[0] == replies[1]
    return seconds[0] / seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="llama.cpp's to try")
    parser.add_argument("--gguf", metavar="FOLDER", help="keep llama.cpp's files here")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the eight requests")
    parser.add_argument("--avx2", action="store_true", help="hold everyone to AVX2")
    options = parser.parse_args()
    hold_to_avx2(options.avx2)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model, others = ds_models.load(options.model, quantize="int4"), peers(options)
    plain, default = (
        ds_infer.Engine(model, tokenizer=tokenizer, speculate=s) for s in (False, True)
    )
    words = tokenizer(TEXT.read_text()).input_ids
    work, ours = Workloads(words), {"ds-accel, not speculating": partial(through_engine, plain)}
    print(ds_accel.get_accelerator().device_description(), "- tokens a second")

    with server(options) as served:
        ours |= {"ds-accel": partial(through_engine, default), "ds-accel serve": served}
        workloads = [(work.one, 1 / 4, options.rounds + 2), (work.eight, 1 / 10, options.rounds)]
        for make, share, rounds in workloads[: 1 if options.alone else 2]:
            for run in (*ours.values(), *others.values()):
                run([Job(0, work.prompt(4), 2)])
            contenders = ours | fastest(others, make(share))
            medians, limit = race(contenders, make, rounds)
            for measure, found in medians.items():
                peer = max(rate for name, rate in found.items() if name in others)
                for name, rate in found.items():
                    print(f"{measure:<15} {name:<26} {rate:6.1f}  {rate / peer:.2f}x", flush=True)
            if "decoding" in medians:
                read = medians["decoding"][next(iter(ours))] * bytes_per_step(model, PROMPT + 24)
                print(f"it reads {read / 1e9:.1f} GB/s, {read / limit:.0%} of {limit / 1e9:.1f}")

    print(f"Python takes {python_per_token(plain, work.one()) * 1e3:.2f} ms for each token")
    first, second, length = turns(default, tokenizer.decode(words[:1960]))
    print(f"a chat of {length} tokens starts in {first:.2f} s, and goes on in {second:.2f} s")
    passage = " ".join(tokenizer.decode(words[40:200]).split())
    for task, said in {
        "editing": f"Repeat this text, with 'Owner' in place of 'Licensor':\n\n{passage}",
        "free writing": "Write a story about a lighthouse keeper.",
    }.items():
        print(f"speculation in {task}: {speculation([plain, default], said):.2f}x")


if __name__ == "__main__":
    main()
