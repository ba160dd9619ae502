"""Prompt lookup: guessing that a reply goes on as its last words did before.

A guess is checked in the step that would have made one token, and only saves time.
"""

from __future__ import annotations

STEP_ROWS = 4  # these cost far less together than apart, since memory is what limits a step
_MATCH = 3  # tokens


class Lookup:
    """It guesses only while its guesses have been coming true, whether or not they were used."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._indexed = _MATCH
        self._source: int | None = None  # the place of the token that is expected next
        self._streak = 0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        """Without AVX-512 a guessed token is far from free, so each must be earned."""
        earned = min(most, self._streak // 2)
        return [] if self._source is None else tokens[self._source : self._source + earned]

    def follow(self, tokens: list[int]) -> None:
        """After each new token."""
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - _MATCH : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        if self._source is not None and tokens[self._source] == tokens[-1]:
            self._source, self._streak = self._source + 1, self._streak + 1
        else:
            self._source, self._streak = self._ends.get(tuple(tokens[-_MATCH:])), 0
