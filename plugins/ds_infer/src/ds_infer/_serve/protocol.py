"""The requests of OpenAI's protocol, and its errors."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

MAX_CHOICES = 128  # in one request

# They label a request or hint at how to serve it, and change no result.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"]}  # the only value that is served
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty"),
    *("presence_penalty", "logit_bias", "ignore_eos"),
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Part):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(_Part):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(_Part):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Part):
    type: Literal["function"]
    function: Function


class Body(BaseModel):
    """What both kinds of completion take. A null is the same as leaving a parameter out."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:200] or "the body"
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{place}: {first['msg']}", param) from None
        for name, value in (body.model_extra or {}).items():
            if name not in _HARMLESS and value not in (None, _NEUTRAL.get(name)):
                raise unsupported(name[:100])
        return body

    def settings(self, index: int) -> dict[str, Any]:
        """For the engine. The choices of one prompt have seeds that follow each other."""
        given = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        if given.get("top_k") == -1:  # as other servers say "all"
            given["top_k"] = 0
        return given | {"seed": None if self.seed is None else self.seed + index}

    def schema_to_follow(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise ApiError(400, "response_format needs its json_schema", "response_format")
        return wanted.json_schema.definition


class ChatBody(Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class TextBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: int | None = None
    echo: bool | None = None


def unsupported(name: str, reason: str = "") -> ApiError:
    return ApiError(400, f"{name} is not supported{reason}", name, "unsupported_parameter")
