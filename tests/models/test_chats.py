"""Which tokens of a chat are learned, with every template that TRL ships."""

import json
import random
import re
from datetime import datetime

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ds_models.chat import ChatError, ChatFormat, read_chat
from support.templates import NAMES, shipped, tokenizer_for

NOW = datetime(2026, 3, 4, 5, 6)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<|im_start|>", "<|im_end|>"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A name"}}}
FUNCTION = {"name": "weather", "description": "Looks it up", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(content="", **more):
    return answer(
        content, tool_calls=[{"type": "function", "id": "call12345", "function": CALL}], **more
    )


RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "Rain!"}
CHATS = {
    "plain": ([user("Ask0"), answer("Say1")], None),
    "many": ([m for n in range(9) for m in (user(f"Ask{n}"), answer(f"Say{n}"))], None),
    "reasoning": (
        [
            m
            for n in "01"
            for m in (user(f"Ask{n}"), answer(f"Say{n}", reasoning_content=f"Mull{n}"))
        ],
        None,
    ),
    "inline": ([user("Ask0"), answer("<think>\nMull0\n</think>\n\nSay0")], None),
    "tools": ([user("Ask0"), calling(), RESULT, answer("Say0")], TOOLS),
}


def encode(tokenizer, messages, tools=None, stops=(), limit=10**6, now=NOW):
    return ChatFormat(tokenizer, stops, now).encode(read_chat(messages, tools), limit)[0]


def turns(tokenizer, messages, *more, **options):
    """For each run of learned tokens: the prompt's tokens, and what is written."""
    found = []
    for ids, written in encode(tokenizer, messages, *more, **options):
        for place, token in enumerate(written):
            if token is not None and (not place or written[place - 1] is None):
                found.append((ids[: place + 1], []))
            if token is not None:
                found[-1][1].append(token)
    return found


def learned(tokenizer, messages, *more, **options):
    return [tokenizer.decode(ids) for _, ids in turns(tokenizer, messages, *more, **options)]


def rendered(tokenizer, messages, tools, **options):
    """By transformers alone, trying the forms that templates want. None if it shows too little."""
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, parts):
        try:
            text = tokenizer.apply_chat_template(form, tools, tokenize=False, **options)
        except Exception:
            continue
        if "Ask0" in text:
            return text
    return None


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_is_all_that_follows_its_prompt_through_a_stop_token(name):
    tokenizer, stops = shipped(name)
    for kind, (messages, tools) in CHATS.items():
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [
            re.findall(r"Say\d|Mull\d|weather|Oslo", json.dumps(messages[n])) for n in answers
        ]
        wholes = [rendered(tokenizer, messages[: n + 1], tools) for n in answers]
        try:
            found = turns(tokenizer, messages, tools, stops, now=datetime.now())
        except ChatError:
            needed = {"reasoning": ["Mull1"], "tools": ["Looks it up", "Oslo", "Rain!"]}[kind]
            assert not all(text in (wholes[-1] or "") for text in needed), kind
            continue
        for index, texts, whole, (asked, ids) in zip(answers, wanted, wholes, found, strict=True):
            prompt, written = tokenizer.decode(asked), tokenizer.decode(ids[:-1])
            served = [
                rendered(tokenizer, messages[:index], tools, add_generation_prompt=True, **settings)
                for settings in ({}, {"enable_thinking": True, "thinking": True})
            ]
            thinks = kind in ("reasoning", "inline")
            assert prompt in served[: 1 + thinks] or "Mull0" in prompt, kind
            assert all(written.count(text) >= 1 for text in texts), kind
            assert not re.search("Ask|Rain", written) and len(re.findall("Say", written)) <= 1
            assert tokenizer.added_tokens_decoder[ids[-1]].special and not {*ids[:-1]} & {*stops}
            if whole and whole.startswith(prompt) and all(text in whole for text in texts):
                closing = whole.removeprefix(prompt + written)
                stop = tokenizer.decode(ids[-1:])
                assert kind == "inline" or not closing or closing.startswith(stop), kind
            marks = re.findall("</?think>", prompt[-20:] + written)
            assert marks in ([], ["</think>"], ["<think>", "</think>"]) or kind == "inline", kind


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("qwen3", "plain", ["<think>\n\n</think>\n\nSay1<|im_end|>"]),
        ("qwen3_5_nothink", "plain", ["Say1<|im_end|>"]),
        ("qwen3_5_think", "inline", ["Mull0\n</think>\n\nSay0<|im_end|>"]),
        ("glm4_7", "plain", ["</think>Say1<|user|>"]),
        ("gemma4_v10", "plain", ["Say1<turn|>"]),
        ("llama3_1_v2", "plain", ["Say1<|eot_id|>"]),
        ("phi3", "plain", ["Say1<|end|>"]),
        ("mistral", "plain", [" Say1<EOS>"]),
        ("smolvlm", "plain", [" Say1<end_of_utterance>"]),
        (
            "gptoss",
            "tools",
            [
                " to=functions.weather<|channel|>commentary json<|message|>"
                '{"city": "Oslo"}<|call|>',
                "<|channel|>final<|message|>Say0<|return|>",
            ],
        ),
    ],
)
def test_turns_that_are_known_by_heart(name, kind, expected):
    tokenizer, stops = shipped(name)
    assert learned(tokenizer, *CHATS[kind], stops) == expected


def test_a_model_that_stops_at_the_next_header_learns_the_right_one():
    tokenizer, stops = shipped("glm4moe")
    first, second = learned(tokenizer, *CHATS["tools"], stops)
    assert first.endswith("</tool_call><|observation|>") and second.endswith("Say0<|user|>")


@pytest.mark.parametrize(("name", "count"), [("qwen2_5", 1), ("gptoss", 1), ("qwen3", 9)])
def test_turns_share_a_sequence_unless_the_template_rewrites_them(name, count):
    tokenizer, stops = shipped(name)
    assert len(encode(tokenizer, *CHATS["many"], stops)) == count


def test_a_turn_is_found_after_earlier_messages_have_been_rewritten():
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + ': ' if loop.last }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}<EOS>{% endif %}{% endfor %}"
    )
    tokenizer = tokenizer_for(moving, ["[INST]", "[/INST]"])
    chat = [{"role": "system", "content": "Be kind"}, *[user("Hi"), answer("Hi")] * 2]
    found = [tuple(map(tokenizer.decode, turn)) for turn in turns(tokenizer, chat)]
    asked = "[INST]Be kind: Hi[/INST]"
    assert found == [(asked, "Hi<EOS>"), (f"[INST]Hi[/INST]Hi<EOS>{asked}", "Hi<EOS>")]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma4_v5", "glm5_3", "mistral_large_4"])
def test_a_long_chat_takes_few_renderings_all_of_its_own_prefixes(name, monkeypatch):
    tokenizer, stops = shipped(name)
    chat = [
        message
        for n in range(60)
        for message in (user(f"a{n}"), *[calling(), RESULT] * (n % 3 == 0), answer("b" * (n + 1)))
    ]
    chat, apply, seen = read_chat(chat).messages, tokenizer.apply_chat_template, []
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda c, *a, **k: seen.extend(c) or apply(c, *a, **k)
    )
    quick = encode(tokenizer, chat, TOOLS, stops)
    assert len(seen) < 40 and all(prefix == chat[: len(prefix)] for prefix in seen)
    monkeypatch.setattr("ds_models.chat.format._PROOFS", 1000)
    assert quick == encode(tokenizer, chat, TOOLS, stops) and len(seen) > 160


@pytest.mark.parametrize("seed", range(5))
def test_no_text_moves_the_mask_or_becomes_a_control_token(seed):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    plain = plain.replace("assistant: ", "{{ 'assistant: ' if add_generation_prompt }}")
    pieces = [
        *SPECIALS,
        "<EOS>",
        "assistant",
        "assistant: ",
        "\n",
        " ",
        "\U0010fffd",
        "\0",
        "é",
        "<|",
    ]
    draw = random.Random(seed)
    texts = ["".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(24)]
    chat = [(user, answer)[n % 2](text) for n, text in enumerate(texts)]
    for template, end, controls in [(CHATML, "<|im_end|>", 47), (plain, "\n<EOS>", 0)]:
        tokenizer = tokenizer_for(template, SPECIALS)
        assert learned(tokenizer, chat) == [text + end for text in texts[1::2]]
        (sequence,) = encode(tokenizer, chat)
        assert sum(token in tokenizer.added_tokens_decoder for token in sequence.ids) == controls


def test_only_an_assistants_reasoning_markers_are_control_tokens():
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]") + "{# <think> #}"
    tokenizer = tokenizer_for(template, SPECIALS, plain=["<think>", "</think>"])
    chat = [user("<think>a</think>b"), answer("<think>c<|im_end|></think>d</think>")]
    ((asked, written),) = turns(tokenizer, chat)
    added = tokenizer.added_tokens_decoder
    assert [added[n].content for n in written if n in added] == [
        "<think>",
        "</think>",
        "<|im_end|>",
    ]
    assert tokenizer.decode(written) == chat[1]["content"] + "<|im_end|>"
    assert chat[0]["content"] in tokenizer.decode(asked) and sum(n in added for n in asked) == 3


def test_the_prompt_has_the_tokens_that_it_has_when_served():
    tokenizer = tokenizer_for(CHATML, SPECIALS, merges=[("Ċ", "Ċ"), ("a", "b")])
    ((asked, written),) = turns(tokenizer, chat := [user("ab\n\nab"), answer("\nab")])
    assert asked == tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids
    assert tokenizer.convert_ids_to_tokens(written) == ["Ċ", "ab", "<|im_end|>"]


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_sentencepiece_tokenizer_gives_its_own_tokens(scheme):
    symbols = ["<unk>", "<s>", "</s>", *"▁[]/INSTHioYes<>", "▁H", "▁Y"]
    vocabulary = {symbol: n for n, symbol in enumerate(dict.fromkeys(symbols))}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "H"), ("▁", "Y")], unk_token="<unk>"))
    core.normalizer = normalizers.NFKC()
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.decoder = decoders.Metaspace()
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    template = shipped("mistral")[0].chat_template
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)
    (sequence,) = encode(tokenizer, chat := [user("Hi"), answer("Yes"), user("Ho"), answer("No")])
    assert [*sequence.ids, sequence.written[-1]] == tokenizer.apply_chat_template(chat).input_ids
    (sequence,) = encode(tokenizer, [user("\uff1cs\uff1e</s>"), answer("Yes")])
    assert (sequence.ids.count(1), sequence.ids.count(2)) == (1, 0)


def test_what_has_an_equivalent_is_mapped():
    tokenizer, _ = shipped("qwen2_5")
    plain = [{"role": "system", "content": "Be kind"}, *CHATS["tools"][0]]
    other = [
        {"role": "developer", "content": [{"type": "text", "text": "Be kind"}], "name": None},
        user("Ask0"),
        answer(None, function_call=CALL | {"arguments": json.dumps(CALL["arguments"])}),
        {"role": "function", "name": "weather", "content": "Rain!"},
        answer(None, refusal="Say0"),
    ]
    assert encode(tokenizer, other, json.dumps([FUNCTION])) == encode(tokenizer, plain, TOOLS)
    wants_text, _ = shipped("deepseekv3_v2")
    assert '\n{"city": "Oslo"}\n' in learned(wants_text, CHATS["tools"][0])[0]


@pytest.mark.parametrize(
    ("name", "chat", "tools", "message"),
    [
        ("llama3", CHATS["reasoning"][0], None, "drop the reasoning of message 2"),
        ("llama3", CHATS["plain"][0], TOOLS, 'drop the "tools"'),
        ("llama3", CHATS["tools"][0], None, "drop the tool_calls"),
        ("llama3_1", [user("a"), calling("I will look")], None, "drop the content of message 2"),
        ("phi4", [user("Say Rain!"), RESULT, answer("b")], None, r"message 2 \(tool\)"),
        ("gptoss", [user("a"), answer("", tool_calls=[CALL] * 2)], None, "drop the tool_calls"),
        ("qwen3", [user("a") | {"name": "Ann"}, answer("b")], None, 'drop the "name"'),
        ("gemma", [user("a"), user("b"), answer("c")], None, "refuses .* must alternate"),
        ("qwen3", [user([{"type": "image"}]), answer("c")], None, "only text is supported"),
        ("qwen3", [user("a"), answer("b", weight=0)], None, "no assistant's turn"),
    ],
)
def test_what_a_template_would_drop_is_refused(name, chat, tools, message):
    with pytest.raises(ChatError, match=message):
        encode(shipped(name)[0], chat, tools)


def test_weights_greetings_and_the_limit():
    tokenizer = tokenizer_for(CHATML, SPECIALS)
    chat = [answer("Hello"), user("a"), answer("b", weight=0), user("c"), answer("d")]
    assert learned(tokenizer, chat) == ["Hello<|im_end|>", "d<|im_end|>"]
    assert learned(shipped("qwen2_5")[0], chat) == ["d<|im_end|>"]  # it cannot ask for a greeting
    assert learned(tokenizer, chat, limit=14) == ["Hel"]


def test_a_template_prints_the_time_that_it_is_given():
    form = "%A, %-d %b %Y %H:%M"
    tokenizer = tokenizer_for(f"{{{{ strftime_now('{form}') }}}}{CHATML}", SPECIALS)
    ((asked, _),) = turns(tokenizer, CHATS["plain"][0])
    assert tokenizer.decode(asked).startswith(NOW.strftime(form))
