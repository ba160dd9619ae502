"""Tool calls and reasoning, written by real chat templates and read back through the server."""

import json
from datetime import datetime

import openai
import pydantic
import pytest
from trl.chat_template_utils import add_response_schema

from ds_models.chat import ChatFormat, read_chat
from ds_models.chat.replies import ReplyFormat
from support.serving import scripted, served
from support.templates import NAMES, shipped

TYPES = {"city": {"type": "string", "enum": ["Oslo", "Lima"]}, "days": {"type": "integer"}}
TYPES["days"] |= {"minimum": 1, "maximum": 9}
SCHEMA = {
    "type": "object",
    "properties": TYPES,
    "required": [*TYPES],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up"}}]
TOOLS[0]["function"]["parameters"] = SCHEMA
ARGUMENTS = [{"city": "Oslo", "days": 3}, {"city": "Lima", "days": 1}]
ASKED = [{"role": "user", "content": "Rain?"}]


def written(tokenizer, stops, calls, **answer):
    """What training would teach the model to write, but for its end token."""
    listed = [
        {"id": f"call0000{n}", "name": "weather", "arguments": each} for n, each in enumerate(calls)
    ]
    message = {"role": "assistant", "content": "", "tool_calls": listed, **answer}
    chat = read_chat([*ASKED, message], TOOLS)
    ((_, targets),), _ = ChatFormat(tokenizer, stops, datetime.now()).encode(chat, 10**5)
    return [token for token in targets if token is not None][:-1]


def both_ways(client, **given):
    """The whole reply, once the streamed one is known to say the same."""
    asked = {"model": "tiny", "messages": ASKED, "tools": TOOLS, **given}
    (whole,), said = client.chat.completions.create(**asked).choices, []
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    for parts in ([whole.message], [chunk.delta for chunk in chunks]):
        calls = [call for part in parts for call in part.tool_calls or ()]
        said.append(
            (
                "".join(getattr(part, "reasoning_content", "") for part in parts),
                "".join(part.content or "" for part in parts),
                [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            )
        )
    assert said[0] == said[1] and chunks[-1].finish_reason == whole.finish_reason
    assert [call.index for call in calls] == list(range(len(calls)))
    return (*said[0], whole.finish_reason)


@pytest.mark.parametrize(
    ("name", "has_own", "count"),
    [("qwen2_5", False, 2), ("qwen3", True, 2), ("llama3_1", False, 1), ("gemma4", True, 2)],
)
def test_calls_come_back_and_their_results_go_in(name, has_own, count):
    tokenizer, stops = shipped(name)
    engine = scripted(add_response_schema(tokenizer) if has_own else tokenizer, stops)
    engine.script = written(tokenizer, stops, ARGUMENTS[:count])
    with served(engine) as client:
        calls = [("weather", each) for each in ARGUMENTS[:count]]
        assert both_ways(client) == ("", "", calls, "tool_calls")
        assert both_ways(client, parallel_tool_calls=False)[2:] == (calls[:1], "tool_calls")
        asked = {"model": "tiny", "tools": TOOLS}
        message = client.chat.completions.create(**asked, messages=ASKED).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "Wet"}
            for call in message.tool_calls
        ]
        engine.script = tokenizer.encode("It rains.", add_special_tokens=False)
        reply = both_ways(client, messages=[*ASKED, message, *results])
        assert reply == ("", "It rains.", [], "stop")


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_6", "mistral_nemo", "mistral_large_4"])
def test_a_form_is_found_for_the_usual_templates(name):
    tokenizer, stops = shipped(name)
    assert ReplyFormat(tokenizer, ChatFormat(tokenizer, stops, datetime.now())).reads_calls


class Place(pydantic.BaseModel):
    is_north: bool


class Forecast(pydantic.BaseModel):
    place: Place


def test_reasoning_forced_calls_and_calls_gone_wrong():
    tokenizer, stops = shipped("qwen3")
    engine, calls = scripted(tokenizer, stops), [("weather", ARGUMENTS[0])]
    engine.script = written(
        tokenizer, stops, ARGUMENTS[:1], reasoning_content="Hm, é.", content="One moment."
    )
    with served(engine) as client:
        assert both_ways(client) == ("Hm, é.", "One moment.", calls, "tool_calls")
        assert both_ways(client, stop=["m"]) == ("Hm, é.", "One ", [], "stop")
        _, content, none, _ = both_ways(client, tool_choice="none")
        assert "<tool_call>" in content and not none
        _, content, none, finish = both_ways(client, max_tokens=len(engine.script) - 20)
        assert '{"name": "weather"' in content and (none, finish) == ([], "length")

        for choice in ("required", {"type": "function", "function": {"name": "weather"}}):
            _, _, ((name, arguments),), finish = both_ways(client, tool_choice=choice)
            assert (name, [*arguments], finish) == ("weather", ["city", "days"], "tool_calls")
        strict = [openai.pydantic_function_tool(Forecast)]
        _, content, ((name, arguments),), _ = both_ways(client, tools=strict)
        assert (content, name) == ("One moment.", "Forecast") and Forecast(**arguments)


def test_reasoning_that_the_prompt_opens():
    tokenizer, stops = shipped(next(name for name in NAMES if "thinking" in name or "r1" in name))
    engine = scripted(tokenizer, stops)
    engine.script = tokenizer.encode("Hm.\n</think>\n\nNo.", add_special_tokens=False)
    with served(engine) as client:
        assert both_ways(client, tools=None) == ("Hm.", "No.", [], "stop")
