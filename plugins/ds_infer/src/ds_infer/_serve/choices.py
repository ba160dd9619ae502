"""From a request's body to the engine's requests, and from their tokens to parts of a reply."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ds_infer._engine.engine import Engine
from ds_infer._engine.request import Request, Update
from ds_infer._engine.sampling import Logprob
from ds_infer._engine.settings import Settings
from ds_infer._engine.text import StopStrings
from ds_infer._serve.protocol import MAX_CHOICES, ApiError, ChatBody, TextBody, Tool, unsupported
from ds_models.chat import Chat, ChatFormat, read_chat
from ds_models.chat.replies import Call, Piece, Reply, call_of

_TEXT_TOKENS = 16  # the protocol's default for a text completion


class Delta(NamedTuple):
    index: int  # type: ignore[assignment]
    piece: Piece
    logprob: Logprob | None
    finish_reason: str | None


class ForcedCall(Reply):
    """A reply whose schema makes it one call, in JSON."""

    _text = ""

    def add(self, token: int | None, text: str, is_last: bool) -> Piece:
        self._text += text
        try:
            return Piece(calls=(call_of({"function": json.loads(self._text)}),) if is_last else ())
        except (ValueError, RecursionError):  # it was cut short
            return Piece(content=self._text)


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        reply: Reply,
        stops: list[str],
        *,
        echoed: str = "",
        makes_one_call: bool = False,
        strict_call: Callable[..., Request] | None = None,
    ) -> None:
        """Stop strings apply to the content, and not to reasoning or calls."""
        self.index, self.request, self._reply = index, request, reply
        self._stops, self._echoed = StopStrings(stops), echoed
        self._makes_one_call, self._strict_call = makes_one_call, strict_call
        self.prompt_tokens, self.cached_tokens = request.prompt_length, 0
        self.tokens, self._has_called = 0, False

    def take(self, update: Update) -> Delta:
        finish: str | None = update.finish_reason
        if not self.tokens:
            self.cached_tokens = self.request.reused or 0
        self.tokens += 1
        token = None if update.token in self.request.ends else update.token
        piece = self._reply.add(token, update.text, finish is not None)
        content = self._echoed + self._stops.add(piece.content, finish is not None)
        calls: tuple[Call, ...] = piece.calls[:1] if self._makes_one_call else piece.calls
        self._echoed, self._has_called = "", self._has_called or bool(calls)
        if self._stops.is_hit or (calls and self._makes_one_call):
            finish = "stop"
        if finish == "stop" and self._has_called:
            finish = "tool_calls"
        return Delta(self.index, Piece(piece.reasoning, content, calls), update.logprob, finish)

    @property
    def has_begun_a_strict_call(self) -> bool:
        return self._strict_call is not None and self._reply.is_calling

    def force_call(self) -> None:
        """The model has chosen to call, and now writes the call again, held to its schema."""
        assert self._strict_call is not None
        room = self.request.longest - self.request.prompt_length - self.tokens
        self.request, self._reply = self._strict_call(max_new_tokens=room), ForcedCall()


def text_choices(engine: Engine, body: TextBody) -> list[Choice]:
    given: Any = body.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts, count = [given] if is_one else given, body.n or 1
    if len(prompts) * count > MAX_CHOICES:
        raise ApiError(400, f"a request may ask for {MAX_CHOICES} completions at most", "prompt")
    if body.echo and body.logprobs is not None:
        raise unsupported("echo", " with logprobs")
    shared = {"max_new_tokens": body.max_tokens or _TEXT_TOKENS, "logprobs": body.logprobs}
    choices: list[Choice] = []
    for prompt in prompts:
        for index in range(count):
            settings = shared | body.settings(index)
            request = engine.request(
                prompt, **settings, schema=body.schema_to_follow(), stop=body.stop
            )
            echoed = prompt if body.echo else ""
            echoed = echoed if isinstance(echoed, str) else engine.vocabulary.decode(echoed)
            choices.append(Choice(len(choices), request, Reply(), [], echoed=echoed))
    return choices


def chat_choices(engine: Engine, body: ChatBody) -> list[Choice]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")
    tools, schema = [] if body.tool_choice == "none" else body.tools or [], body.schema_to_follow()
    forced = _forced(body, tools)
    if tools and schema is not None and not forced:
        raise unsupported("response_format", ' with tools, unless tool_choice is "none"')
    chat = _chat(engine.vocabulary.chat_format, body, tools, bool(forced) or schema is not None)
    replies = engine.vocabulary.reply_format
    if tools and not forced and not replies.reads_calls:
        reason = ": this model's calls cannot be read, as its tokenizer has no response_template"
        raise unsupported("tools", reason)
    stops = Settings(stop=body.stop, schema=schema).stops
    shared = {
        "max_new_tokens": body.max_completion_tokens or body.max_tokens,
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
    }
    choices = []
    for index in range(body.n or 1):
        ask = partial(engine.request, chat, **shared, **body.settings(index))
        request, strict_call = ask(schema=_call_schema(forced) if forced else schema), None
        reply = ForcedCall() if forced else Reply()
        if not forced and schema is None:
            reply = replies.reply(request.tokens, chat.tools)
            if any(tool.function.strict for tool in tools):
                strict_call = partial(ask, schema=_call_schema(tools))
                strict_call()  # so that a schema is refused before anything is sent
        one = body.parallel_tool_calls is False
        choices.append(
            Choice(index, request, reply, stops, makes_one_call=one, strict_call=strict_call)
        )
    return choices


def _forced(body: ChatBody, tools: list[Tool]) -> list[Tool]:
    """The tools of which one must be called."""
    if body.tool_choice in (None, "none", "auto"):
        return []
    if isinstance(wanted := body.tool_choice, Tool):
        tools = [tool for tool in tools if tool.function.name == wanted.function.name]
    if not tools:
        raise ApiError(400, "tool_choice asks for a tool that is not among tools", "tool_choice")
    return tools


def _call_schema(tools: list[Tool]) -> dict[str, Any]:
    def of(number: int, tool: Tool) -> dict[str, Any]:
        given = tool.function.parameters or {"type": "object", "additionalProperties": False}
        # With an id of its own, its references still start from it.
        arguments = {"$id": f"urn:tool:{number}", **given}
        fields = {"name": {"const": tool.function.name}, "arguments": arguments}
        closed = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields, **closed}

    return {"anyOf": [of(number, tool) for number, tool in enumerate(tools)]}


def _chat(format: ChatFormat, body: ChatBody, tools: list[Tool], is_json: bool) -> Chat:
    """JSON starts with the reply's first token, which leaves no room for reasoning."""
    variables = dict(body.chat_template_kwargs or {})
    for name in variables:
        if not format.has_variable(name):
            raise unsupported("chat_template_kwargs", f": the template has no {name!r:.60}")
    effort, switches = body.reasoning_effort, format.thinking_switches
    if effort and format.has_variable("reasoning_effort"):
        variables["reasoning_effort"] = effort
    elif effort not in (None, "none") or (effort and format.markers and not switches):
        raise unsupported("reasoning_effort", f" as {effort!r:.40} by this model's template")
    if effort == "none" or is_json:
        variables = dict.fromkeys(switches, False) | variables
    shown = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
    return read_chat(body.messages, shown, variables)
