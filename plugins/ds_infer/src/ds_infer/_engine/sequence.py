"""A request as the scheduler knows it: its tokens, and its places in the cache."""

from __future__ import annotations

from dataclasses import dataclass, field

from ds_infer._engine.blocks import BLOCK_SIZE, digest


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    prompt_length: int
    horizon: int = 0  # see `Rotations`; sequences that differ in it share no block
    computed: int = 0  # tokens whose keys are in the cache
    reused: int | None = None  # of the prompt, when it first started
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    published: int = 0  # blocks

    # With recurrent layers:
    state: int = -1  # the slot of its state after the computed tokens, if there are any
    own_slot: int = -1  # which no other sequence reads
    saves: dict[int, int] = field(default_factory=dict)  # this step's slots, by the tokens before
    marks: set[int] = field(default_factory=set)  # lengths at which other requests may take over
    latest: bytes = b""  # the digest of the last state that its reply saved

    def digest_of(self, block: int) -> bytes:
        for index in range(len(self.digests), block + 1):
            parent = self.digests[-1] if index else self.horizon.to_bytes(8)
            start = index * BLOCK_SIZE
            self.digests.append(digest(parent, self.tokens[start : start + BLOCK_SIZE]))
        return self.digests[block]
