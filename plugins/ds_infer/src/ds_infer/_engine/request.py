"""One prompt on its way through the engine."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ds_accel import DsAccelError
from ds_infer._engine.lookup import Lookup
from ds_infer._engine.sampling import Logprob, Row, Sampler, logprob_of
from ds_infer._engine.sequence import Sequence
from ds_infer._engine.settings import Settings
from ds_infer._engine.text import Detokenizer, StopStrings

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass
class Result:
    tokens: list[int]  # the new ones, with the one that ended the reply
    text: str | None  # without special tokens or the stop string; None with no tokenizer
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which earlier requests had computed
    logprobs: list[Logprob] | None = field(default=None, repr=False)


class Update(NamedTuple):
    """A new token, with any text that it completes. One that is cut off ends with no token."""

    request: Request
    token: int | None
    text: str
    logprob: Logprob | None
    finish_reason: FinishReason | None


class Request(Sequence):
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        longest: int,
        ends: Collection[int],
        sampler: Sampler,
        detokenizer: Detokenizer | None,
    ) -> None:
        """`longest` counts the prompt too."""
        super().__init__(list(prompt), len(prompt))
        self.settings, self.longest, self.ends = settings, longest, ends
        self._sampler, self._detokenizer = sampler, detokenizer
        self._stops, self.lookup = StopStrings(settings.stops), Lookup()
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.is_submitted = False
        self.listener: Callable[[Update], object] | None = None

    def __repr__(self) -> str:
        return f"<Request of {self.prompt_length} tokens>"

    def result(self) -> Result:
        """So far. Raises whatever made the request fail."""
        if self.error is not None:
            raise self.error
        return Result(
            self.tokens[self.prompt_length :],
            "".join(self._texts) if self._detokenizer else None,
            self.finish_reason,
            self.prompt_length,
            self.reused or 0,
            None if self.settings.logprobs is None else self._logprobs.copy(),
        )

    def advance(self, logits: Row) -> Update:
        try:
            token = self._sampler.pick(logits)
        except DsAccelError as error:
            return self.fail(error)
        self.tokens.append(token)
        self.lookup.follow(self.tokens)
        logprob, text, is_end = None, "", token in self.ends
        if self.settings.logprobs is not None:
            self._logprobs.append(logprob := logprob_of(token, logits, self.settings.logprobs))
        is_last = is_end or len(self.tokens) >= self.longest
        if self._detokenizer:
            text = "" if is_end else self._detokenizer.add(token)
            text = self._stops.add(text + self._detokenizer.rest() if is_last else text, is_last)
            self._texts.append(text)
        if is_last or self._stops.is_hit:
            self.finish_reason = "stop" if is_end or self._stops.is_hit else "length"
        return Update(self, token, text, logprob, self.finish_reason)

    def tell(self, update: Update) -> None:
        if self.listener is not None:
            self.listener(update)
        if update.finish_reason is not None:  # a caller may keep many that have ended
            self.listener, self.lookup = None, Lookup()
            vars(self).pop("_sampler", None)

    def fail(self, error: BaseException) -> Update:
        self.finish_reason, self.error = "error", error
        return Update(self, None, "", None, "error")
