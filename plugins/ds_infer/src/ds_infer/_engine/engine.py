"""`Engine`: taking requests, and running the steps that answer them."""

from __future__ import annotations

import gc
import hashlib
import os
import random
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple, cast

import torch

import ds_accel
from ds_accel import FallbackWarning, distributed
from ds_infer import _accelerate, _reading
from ds_infer._engine import model as models
from ds_infer._engine import paged, states, unfused
from ds_infer._engine.blocks import BLOCK_SIZE, blocks_for
from ds_infer._engine.grammar import Grammar
from ds_infer._engine.request import Request, Result, Update
from ds_infer._engine.sampling import Row, Sampler
from ds_infer._engine.scheduler import MAX_RUNNING, Chunk, Scheduler
from ds_infer._engine.settings import Settings
from ds_infer._engine.text import Detokenizer
from ds_infer._engine.vocabulary import Vocabulary, context_limit, longest
from ds_models.chat import Chat
from ds_models.pretrained import Pretrained, stop_ids_of

_MEMORY_SHARE = 0.5  # of what is available once the weights are loaded


def _default_step_tokens() -> int:
    """More for a device that wants larger tiles."""
    return max(512, ds_accel.get_accelerator().tile_elements() // 8192)


class Load(NamedTuple):
    running: int
    waiting: int
    cache_usage: float  # the share of its blocks that requests hold
    preemptions: int  # so far


class Engine:
    """Generates for many prompts at once. Any thread may call it.

    `model` is a hub name, a folder, or a transformers model, which is moved to the device and
    changed in place. With `tensor_parallel`, every rank makes the same calls.
    """

    def __init__(
        self,
        model: Any,
        quantize: str | None = None,
        *,
        dtype: torch.dtype | None = None,
        tokenizer: Any = None,
        base: str | None = None,
        cache_tokens: int | None = None,
        step_tokens: int | None = None,
        speculate: bool = True,
        tensor_parallel: bool = False,
        capture_graph: bool = False,
    ) -> None:
        for name, count in {"cache_tokens": cache_tokens, "step_tokens": step_tokens}.items():
            if count is not None and (type(count) is not int or count < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
        _accelerate.check_capture(capture_graph, tensor_parallel)
        if isinstance(model, str | os.PathLike):
            model = Pretrained(model, base)
        elif base is not None:
            raise ValueError("base= is for an adapter that is given by name")
        self._is_own = isinstance(model, Pretrained)  # so that nobody else can edit it
        if self._is_own:
            tokenizer = model.tokenizer if tokenizer is None else tokenizer
        make = models.loaded if self._is_own else models.adopted
        self._served = make(model, dtype, quantize, tensor_parallel)
        self._speculates, self._captures = speculate, capture_graph
        self._step_tokens = step_tokens or _default_step_tokens()
        self._cache_tokens, self._blocks = cache_tokens, 0
        self._lock = threading.RLock()
        self._seeds = random.Random(self._lowest(random.SystemRandom().getrandbits(62)))
        self._tokenizer = tokenizer
        self._read_model()

    def generate(self, prompts: Iterable[Any], **settings: Any) -> list[Result]:
        """A result for each text, chat or token list, in their order."""
        if isinstance(prompts, str | Mapping | Chat):
            raise TypeError("generate() takes a list of prompts; put a single one in a list")
        listed = list(prompts)
        if listed and isinstance(listed[0], Mapping) and "role" in listed[0]:
            raise TypeError("generate() takes a list of prompts; put a single chat in a list")
        requests = [self.request(prompt, **settings) for prompt in listed]
        for _ in self.run(requests):
            pass
        return [request.result() for request in requests]

    def stream(self, prompt: Any, **settings: Any) -> Generator[Update]:
        """One prompt's tokens, as they come."""
        return self.run([self.request(prompt, **settings)])

    def run(self, requests: list[Request]) -> Generator[Update]:
        """Submits the requests, and steps until they end. Leaving early cancels them."""
        inbox: list[Update] = []
        unfinished = len(requests)
        try:
            with self._lock:
                for request in requests:
                    self.submit(request, inbox.append)
            while unfinished:
                with self._lock:
                    if not inbox:  # another thread's steps may have filled it
                        self.step()
                    updates, inbox[:] = inbox[:], []
                for update in updates:
                    if update.request.error is not None:
                        raise update.request.error
                    unfinished -= update.finish_reason is not None
                    yield update
        finally:
            for request in requests:
                self.cancel(request)

    def request(self, prompt: Any, **settings: Any) -> Request:
        """Checks and tokenizes a prompt, and changes nothing in the engine."""
        chosen, vocabulary = Settings.of(settings).filled(self.generation_config), self.vocabulary
        tokens, is_chat = vocabulary.encode(prompt, self.max_tokens)
        longest(len(tokens), chosen.max_new_tokens, self._model_limit)
        end = longest(len(tokens), chosen.max_new_tokens, self.max_tokens, "the cache")
        if max(chosen.logit_bias or [0]) >= vocabulary.words:
            raise ValueError(f"logit_bias names a token beyond the model's {vocabulary.words}")
        grammar = None if chosen.schema is None else Grammar(vocabulary.in_bytes, chosen.schema)
        detokenizer = None
        if vocabulary.has_tokenizer or chosen.stops:
            before = [] if is_chat else tokens  # whose last word a reply may go on with
            detokenizer = Detokenizer(vocabulary, before)
        seed = self._seeds.getrandbits(64) if chosen.seed is None else chosen.seed
        ends = () if chosen.ignore_eos else vocabulary.ends(is_chat)
        sampler = Sampler(chosen, tokens, seed, grammar)
        return Request(tokens, chosen, end or self.max_tokens, ends, sampler, detokenizer)

    def submit(self, request: Request, listener: Callable[[Update], object] | None = None) -> None:
        """`listener` is called with each update, by whichever thread makes the step."""
        with self._lock:
            if request.is_submitted:
                raise ValueError("a request can be submitted only once")
            if self.is_idle and self._has_changed():
                self._read_model()
            if (share := self._served.share).size > 1:
                facts = repr((request.tokens, request.settings)).encode()
                distributed.require_agreement(
                    [f"a request with the checksum {hashlib.sha256(facts).hexdigest()[:8]}"],
                    share.group,
                )
            request.horizon = self._runner.horizon(request.prompt_length, request.prompt_length)
            request.is_submitted, request.listener = True, listener
            self._scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        with self._lock:
            if request.is_submitted and request.finish_reason is None:
                self._scheduler.remove(request)
                request.finish_reason = "cancelled"
                request.tell(Update(request, None, "", None, "cancelled"))

    def step(self) -> list[Update]:
        """One pass through the model. If it raises, the requests that were in it have failed."""
        with self._lock:
            scheduler, updates = self._scheduler, list[Update]()
            try:
                chunks = scheduler.schedule(self._guess)
                logits, first = self._runner.run(chunks) if chunks else None, 0
                for chunk in chunks:
                    assert logits is not None
                    updates += self._advance(chunk, logits[first : first + chunk.outputs])
                    first += chunk.outputs
            except BaseException as error:  # an interrupt too, since blocks may be half written
                for request in scheduler.running[:]:
                    scheduler.remove(request)
                    updates.append(request.fail(error))
                scheduler.forget()
                raise
            finally:
                for update in updates:
                    update.request.tell(update)
            return updates

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.waiting)

    @property
    def load(self) -> Load:
        scheduler, pool = self._scheduler, self._scheduler.pool
        counts = len(scheduler.running), len(scheduler.waiting)
        return Load(*counts, 1 - pool.free / pool.count, scheduler.preemptions)

    def _advance(self, chunk: Chunk, logits: Row) -> list[Update]:
        """A guess is kept for as long as it is what would have been chosen."""
        request, updates = cast(Request, chunk.sequence), []
        guessed = chunk.tokens[len(chunk.tokens) - chunk.outputs + 1 :] if chunk.outputs else []
        request.computed += len(chunk.tokens) - len(guessed)
        for index, row in enumerate(logits):
            updates.append(update := request.advance(row))
            if update.finish_reason is not None:
                self._scheduler.remove(request)
                break
            horizon = self._runner.horizon(request.prompt_length, len(request.tokens))
            if horizon != request.horizon:
                self._scheduler.restart(request)
                request.horizon = horizon
                break
            if guessed[index : index + 1] != [update.token]:
                break
            request.computed += 1
        return updates

    def _guess(self, request: Request) -> list[int]:
        room = self._runner.guessed_rows // len(self._scheduler.running) - 1
        room = min(room, request.longest - len(request.tokens) - 1)
        return request.lookup.guess(request.tokens, room) if self._speculates and room > 0 else []

    def _has_changed(self) -> bool:
        is_edited = not self._is_own and self._served.weights_state() != self._weights_state
        return bool(self._lowest(int(not is_edited and self._runner.is_current())) == 0)

    def _read_model(self) -> None:
        """It starts with an empty cache."""
        served, model = self._served, self._served.model
        self._runner: paged.PagedRunner | unfused.UnfusedRunner = unfused.UnfusedRunner(model)
        if self._blocks:
            gc.collect()  # the old cache must go before the new one comes
        with torch.inference_mode(False):
            served.examine()
            read = _reading.read(*served.fused, served.share) if served.fused else None
            sizes = paged.cache_bytes(read[0]) if read else (unfused.token_bytes(model), 0)
            self._model_limit = context_limit(model.config)
            self._blocks = blocks = self._blocks or self._count_blocks(*sizes)
            slots = states.count_slots(blocks * BLOCK_SIZE * sizes[0], sizes[1])
            slots = self._lowest(slots)
            self.max_tokens = min(blocks * BLOCK_SIZE, self._model_limit or 2**20)
            if served.fused and read:
                self._runner = paged.PagedRunner(
                    model,
                    *served.fused,
                    served.share,
                    *read,
                    blocks=blocks,
                    state_slots=slots,
                    longest=self.max_tokens,
                    step_tokens=self._step_tokens,
                    captures=self._captures,
                )
        self._scheduler = Scheduler[Request](blocks, self._step_tokens if read else None, slots)
        self._weights_state = None if self._is_own else served.weights_state()
        self.generation_config, self.notes = model.generation_config, served.notes
        self.device, self.dtype, self.cache_tokens = model.device, model.dtype, blocks * BLOCK_SIZE
        stop_ids = stop_ids_of(self.generation_config)
        words = model.config.get_text_config().vocab_size
        self.vocabulary = Vocabulary(self._tokenizer, words, stop_ids)
        for note in self.notes:
            warnings.warn(note, FallbackWarning, stacklevel=3)

    def _count_blocks(self, token_bytes: int, state_bytes: int) -> int:
        """Where there are states, they get as much memory as the keys and values."""
        accelerator = ds_accel.get_accelerator()
        available = accelerator.available_memory() // max(1, token_bytes * (1 + bool(state_bytes)))
        if self._cache_tokens is None:
            # Ranks may share their memory, and nothing is gained beyond full contexts for all.
            tokens = int(available * _MEMORY_SHARE / self._served.share.size)
            tokens = min(tokens, MAX_RUNNING * (self._model_limit or 2**14), 2**24)
        elif (tokens := self._cache_tokens) > available:
            raise ValueError(
                f"a cache of {tokens} tokens does not fit; there is room for {available}"
            )
        return self._lowest(max(1, blocks_for(tokens)))

    def _lowest(self, number: int) -> int:
        """Among the ranks, which must decide alike."""
        if (share := self._served.share).size == 1:
            return number
        mine = torch.tensor([number], device=self._served.model.device)
        return int(distributed.extremes(mine, share.group)[0][0])
