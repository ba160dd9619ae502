"""A reply's text, as its tokens arrive."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

_CONTEXT = 8  # tokens: enough for any character, and for a space that depends on what came before


class Detokenizer:
    """It holds back a token that ends within a character."""

    def __init__(
        self, decode: Callable[[list[int]], str], hidden: Collection[int], before: list[int]
    ) -> None:
        self._decode, self._hidden = decode, hidden
        self._window = [token for token in before[-_CONTEXT:] if token not in hidden]
        self._given = len(self._window)  # of the window's tokens

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._window.append(token)
        text = self.rest()
        if text.endswith("\ufffd") and len(self._window) < self._given + _CONTEXT:
            return ""
        self._window = self._window[self._given :]
        self._given = len(self._window)
        return text

    def rest(self) -> str:
        known, whole = self._decode(self._window[: self._given]), self._decode(self._window)
        if whole.startswith(known):
            return whole[len(known) :]
        # Some decoders spoil a whole run of bytes for one that is out of place.
        return self._decode(self._window[self._given :])


class StopStrings:
    """It holds back text that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._starts = {stop[0] for stop in stops}
        self.is_hit = False

    def add(self, text: str, is_last: bool = False) -> str:
        if self.is_hit or not self._stops:
            return "" if self.is_hit else text
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.is_hit = True
            return text[: min(found)[1]]
        starts = (at for at, letter in enumerate(text) if letter in self._starts and not is_last)
        open_ended = (at for at in starts if any(s.startswith(text[at:]) for s in self._stops))
        end = next(open_ended, len(text))
        self._held = text[end:]
        return text[:end]
