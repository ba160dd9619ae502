"""Choosing the tokens of each step. It knows no tensor."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from ds_infer._engine.blocks import BLOCK_SIZE, BlockPool, blocks_for
from ds_infer._engine.sequence import Sequence
from ds_infer._engine.states import SavedStates

MAX_RUNNING = 64


class Chunk(NamedTuple):
    """The tokens that follow a sequence's computed ones. The last `outputs` need logits."""

    sequence: Sequence
    tokens: list[int]
    outputs: int


_Sequence = TypeVar("_Sequence", bound=Sequence)


class Scheduler(Generic[_Sequence]):
    """First come, first served. When blocks run out, the latest gives up its own and waits."""

    def __init__(self, blocks: int, step_tokens: int | None, state_slots: int = 0) -> None:
        """Without `step_tokens`, prompts are neither split nor shared."""
        self.pool, self._step_tokens = BlockPool(blocks), step_tokens
        self._states = SavedStates(state_slots) if state_slots else None
        self.running: list[_Sequence] = []
        self.waiting: deque[_Sequence] = deque()
        self.preemptions = 0

    def schedule(self, guess: Callable[[_Sequence], list[int]]) -> list[Chunk]:
        """`guess` is asked for the tokens that may follow, when a step has only replies."""
        self._grow()
        if self._states:
            self._states.start_step(self.running)
        replying = [each for each in self.running if each.computed == len(each.tokens) - 1]
        prompts = [each for each in self.running if each.computed < len(each.tokens) - 1]
        budget = self._step_tokens or 1
        if replying and self._step_tokens:  # shorter steps, so that the replies keep streaming
            budget = max(budget // 4 - len(replying), budget // 8, 1)
        chunks = []
        while budget > 0 and (sequence := prompts.pop(0) if prompts else self._admit()):
            end = len(sequence.tokens)
            end = min(end, sequence.computed + budget) if self._step_tokens else end
            tokens = sequence.tokens[sequence.computed : end]
            if self._states:
                self._states.plan(sequence, end, guesses=0)
            chunks.append(Chunk(sequence, tokens, int(end == len(sequence.tokens))))
            # A layer stores all of a step's keys before it attends, so they can be shared already.
            self._publish(sequence, end)
            budget -= len(tokens)
        may_guess = not chunks
        for sequence in replying:
            room = len(sequence.blocks) * BLOCK_SIZE - len(sequence.tokens)
            guessed = guess(sequence)[:room] if may_guess else []
            if self._states:
                guessed = guessed[: self._states.plan(sequence, len(sequence.tokens), len(guessed))]
            tokens = sequence.tokens[-1:] + guessed
            chunks.append(Chunk(sequence, tokens, len(tokens)))
            self._publish(sequence, len(sequence.tokens))
        return chunks

    def remove(self, sequence: _Sequence) -> None:
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self._publish(sequence, sequence.computed)
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        if self._states:
            self._states.release(sequence)
        sequence.blocks, sequence.digests, sequence.computed = [], [], 0

    def restart(self, sequence: _Sequence) -> None:
        """It goes to the front of the queue, and later computes whatever the cache has lost."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def forget(self) -> None:
        """With nothing running, for when the cache's contents cannot be trusted."""
        self.pool = BlockPool(self.pool.count)
        self._states = self._states and SavedStates(self._states.pool.count)

    def _grow(self) -> None:
        for sequence in self.running:  # which loses only those at its end
            while sequence.blocks and len(sequence.blocks) < blocks_for(len(sequence.tokens)):
                if more := self.pool.take(1):
                    sequence.blocks += more
                else:
                    self.restart(self.running[-1])
                    self.preemptions += 1

    def _admit(self) -> _Sequence | None:
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return None
        sequence = self.waiting[0]
        count = len(sequence.tokens)
        # The last token is always computed, since its logits are needed.
        known = self.pool.find(map(sequence.digest_of, range((count - 1) // BLOCK_SIZE)))
        usable = self._states.usable(sequence, len(known)) if self._states else len(known)
        if usable is None or (blocks := self.pool.take(blocks_for(count), known[:usable])) is None:
            return None
        if self._states:
            self._states.admit(sequence, usable, len(known))
        sequence.blocks, sequence.published = blocks, usable
        sequence.computed = usable * BLOCK_SIZE
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _publish(self, sequence: _Sequence, tokens: int) -> None:
        while self._step_tokens and (index := sequence.published) < tokens // BLOCK_SIZE:
            self.pool.publish(sequence.blocks[index], sequence.digest_of(index))
            sequence.published += 1
