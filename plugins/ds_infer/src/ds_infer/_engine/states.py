"""The slots of recurrent states: who holds them, and which prefixes they are saved after.

A state cannot be cut back as keys can. So a prefix is reused only up to a state that was saved at
the end of one of its blocks, and each guessed token leaves its state in a slot of its own.
"""

from __future__ import annotations

from collections.abc import Iterable

from ds_infer._engine.blocks import BLOCK_SIZE, BlockPool
from ds_infer._engine.sequence import Sequence

_FEWEST_SLOTS, _MOST_SLOTS = 8, 256
_REWRITTEN = 16  # tokens at a prompt's end, which a template may change in the next turn


def count_slots(budget: int, state_bytes: int) -> int:
    return state_bytes and max(_FEWEST_SLOTS, min(budget // state_bytes, _MOST_SLOTS))


class SavedStates:
    """A running sequence needs one slot. Saving and guessing take more only if there are any."""

    def __init__(self, slots: int) -> None:
        self.pool = BlockPool(slots)
        self._coming: set[bytes] = set()  # what this step will save

    def start_step(self, running: Iterable[Sequence]) -> None:
        self._coming.clear()
        for sequence in running:
            self._settle(sequence)

    def usable(self, sequence: Sequence, known: int) -> int | None:
        """How many of its known blocks it can skip, or None if it is to wait for a step."""
        for count in range(known, 0, -1):
            if (digest := sequence.digest_of(count - 1)) in self._coming:
                return None
            if self.pool.block_of(digest) is not None:
                return count if self.pool.free > 1 else None
        return 0 if self.pool.free else None

    def admit(self, sequence: Sequence, usable: int, known: int) -> None:
        saved = self.pool.block_of(sequence.digest_of(usable - 1)) if usable else None
        shared = [] if saved is None else [saved]
        slots = self.pool.take(len(shared) + 1, shared)
        assert slots is not None
        sequence.state, sequence.own_slot = slots[0] if shared else -1, slots[-1]
        # Where it leaves an earlier request's tokens, as after a system prompt, and near its end
        near_end = (sequence.prompt_length - _REWRITTEN) // BLOCK_SIZE
        sequence.marks = {known * BLOCK_SIZE, near_end * BLOCK_SIZE}

    def plan(self, sequence: Sequence, end: int, guesses: int) -> int:
        """For a step up to `end`, and some guesses. Returns how many of those there is room for."""
        sequence.saves = {end: sequence.own_slot}
        ends_block = end >= sequence.prompt_length and end % BLOCK_SIZE == 0
        for length in sorted(sequence.marks | {end} if ends_block else sequence.marks):
            if sequence.computed < length <= end and (slots := self.pool.take(1)):
                sequence.saves[length] = slots[0]
                self._coming.add(sequence.digest_of(length // BLOCK_SIZE - 1))
        slots = self.pool.take(min(guesses, self.pool.free)) or []
        sequence.saves.update(enumerate(slots, end + 1))
        return len(slots)

    def release(self, sequence: Sequence) -> None:
        self._settle(sequence)
        self.pool.release(list({sequence.state, sequence.own_slot} - {-1}))
        sequence.state = sequence.own_slot = -1

    def _settle(self, sequence: Sequence) -> None:
        """After a step, when it is known how many of its tokens count."""
        saves, sequence.saves = sequence.saves, {}
        held = [slot for slot in (sequence.state, *saves.values()) if slot != -1]
        sequence.state = saves.get(sequence.computed, sequence.state)
        for length, slot in saves.items():
            if (
                slot != sequence.own_slot
                and length <= sequence.computed
                and not length % BLOCK_SIZE
            ):
                self.pool.publish(slot, digest := sequence.digest_of(length // BLOCK_SIZE - 1))
                if length not in sequence.marks:  # of a reply's, the next turn needs only the last
                    self.pool.drop(sequence.latest)
                    sequence.latest = digest
        self.pool.release(
            [slot for slot in held if slot not in (sequence.state, sequence.own_slot)]
        )
