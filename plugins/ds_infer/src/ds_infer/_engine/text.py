"""A reply's text, as its tokens arrive."""

from __future__ import annotations

from collections.abc import Sequence

from ds_infer._engine.vocabulary import Vocabulary

_CONTEXT = 8  # tokens: enough for any character, and for a space that depends on what came before


class Detokenizer:
    """It holds back a token that ends within a character."""

    def __init__(self, vocabulary: Vocabulary, before: list[int]) -> None:
        self._decode, self._spell = vocabulary.decode, vocabulary.spell
        self._hidden = hidden = vocabulary.special
        self._keep([token for token in before[-_CONTEXT:] if token not in hidden])

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._window.append(token)
        text = self.rest()
        if text.endswith("\ufffd") and len(self._window) < self._given + _CONTEXT:
            return ""
        self._keep(self._window[self._given :])
        return text

    def _keep(self, given: list[int]) -> None:
        """These tokens, whose text is out already, are the context of the next."""
        self._window, self._given = given, len(given)
        self._known = self._spell(given[0]) if len(given) == 1 else self._decode(given)

    def rest(self) -> str:
        known, whole = self._known, self._decode(self._window)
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
