"""The cache's blocks: who holds them, and which prefixes they are known by."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

BLOCK_SIZE = 32  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def digest(parent: bytes, tokens: list[int]) -> bytes:
    """It stands for a block with all that came before, and no request can forge another's."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    """A full block stays known after its last holder has gone, until its room is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))  # the last used is the next, as memory is lazy
        self._idle: OrderedDict[int, None] = OrderedDict()  # known blocks, the least recent first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is known."""
        found = []
        for each in digests:
            if each not in self._by_digest:
                break
            found.append(self._by_digest[each])
        return found

    def take(self, count: int, shared: Iterable[int] = ()) -> list[int] | None:
        """`count` blocks that start with the shared ones, or None if there are too few."""
        blocks = list(shared)
        if count - len(blocks) > self.free - sum(block in self._idle for block in blocks):
            return None
        for block in blocks:
            self._idle.pop(block, None)
        while len(blocks) < count:
            if not self._blank:
                self.drop(self._digests[next(iter(self._idle))])
            blocks.append(self._blank.pop())
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def block_of(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def drop(self, digest: bytes) -> None:
        """Its room is the next to be used, unless somebody holds it."""
        if (block := self._by_digest.get(digest, -1)) in self._idle:
            del self._idle[block], self._by_digest[digest], self._digests[block]
            self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        if self._by_digest.setdefault(digest, block) == block:
            self._digests[block] = digest

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlasts its continuations
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._digests:
                self._idle[block] = None
            else:
                self._blank.append(block)
