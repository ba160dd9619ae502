"""The server, as the openai client and a bare socket meet it."""

import http.client
import json
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from ds_accel._cli import main
from ds_infer import Engine
from support.pretrained import byte_tokenizer, save_tiny_model, tiny_llama
from support.ranks import eventually
from support.serving import served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Olá, " * 9}]
ASK = {"model": "tiny", "messages": CHAT, "max_tokens": 30}
ENDLESS = {**ASK, "max_tokens": 60_000, "ignore_eos": True}


def new_engine(**options):
    model = tiny_llama(max_position_embeddings=2**16, initializer_range=0.4)
    return Engine(model, tokenizer=byte_tokenizer(), **{"cache_tokens": 2**17, **options})


@pytest.fixture(scope="module")
def engine():
    return new_engine()


@pytest.fixture(scope="module")
def client(engine):
    with served(engine) as client:
        yield client


def send(client, body, path="/v1/chat/completions", method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def fetch(*arguments, **options):
    response = send(*arguments, **options).getresponse()
    assert not any(name.lower().startswith("access-control") for name in response.headers)
    return response.status, response.read().decode()


def metrics(client):
    families = text_string_to_metric_families(fetch(client, None, "/metrics", "GET")[1])
    return {s.name: s.value for family in families for s in family.samples}


def test_a_chat_gives_transformers_reply_whole_and_streamed(client):
    tokenizer, model = byte_tokenizer(), tiny_llama(initializer_range=0.4)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**ids, max_new_tokens=30)[0, (count := ids.input_ids.numel()) :]
    whole = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
    ChatCompletion.model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (count, len(tokens))
    first, exact = choice.logprobs.content[0], model(**ids).logits[0, -1].log_softmax(0).topk(2)
    assert [e.logprob for e in first.top_logprobs] == pytest.approx(exact.values.tolist(), abs=1e-4)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == tokenizer.decode(tokens)

    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**ASK, stream=True, **usage)
    deltas = [ChatCompletionChunk.model_validate(c.to_dict()).choices[0] for c in chunks]
    assert "".join(each.delta.content or "" for each in deltas) == choice.message.content
    assert deltas[0].delta.role == "assistant" and deltas[-1].finish_reason == choice.finish_reason
    assert last.usage.prompt_tokens_details.cached_tokens == (count - 1) // 32 * 32
    assert metrics(client)["ds_accel_generated_tokens_total"] >= 2 * len(tokens)


def test_choices_seeds_and_stop_strings(client, engine):
    sampling = {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 0.5, "logit_bias": {2: -100}}
    whole = client.chat.completions.create(**ASK, **sampling, n=3, seed=4)
    alone = [engine.generate([CHAT], **sampling, max_new_tokens=30, seed=s)[0] for s in (4, 5, 6)]
    assert [choice.message.content for choice in whole.choices] == [each.text for each in alone]
    assert whole.usage.prompt_tokens == alone[0].prompt_tokens
    stop = alone[0].text[9:12]
    (cut,) = client.chat.completions.create(**ASK, **sampling, seed=4, stop=stop).choices
    assert (cut.message.content, cut.finish_reason) == (alone[0].text.partition(stop)[0], "stop")


def test_text_completions(client, engine):
    expected = [result.text for result in engine.generate(["ab", "c"], max_new_tokens=16)]
    whole = client.completions.create(model="tiny", prompt=["ab", "c"], n=2, logprobs=1)
    Completion.model_validate(whole.to_dict())
    assert [choice.text for choice in whole.choices] == [expected[n] for n in (0, 0, 1, 1)]
    assert whole.usage.prompt_tokens == 3 and len(whole.choices[0].logprobs.tokens) == 16
    ids = byte_tokenizer()("ab").input_ids
    chunks = client.completions.create(model="tiny", prompt=ids, stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "ab" + expected[0]
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]


class Part(pydantic.BaseModel):
    urgent: bool


class Ticket(pydantic.BaseModel):
    level: int = pydantic.Field(ge=1, le=5)
    part: Part


def test_a_response_format_is_enforced(client):
    given = {**ASK, "max_tokens": 200, "temperature": 2, "n": 4}
    choices = client.chat.completions.parse(**given, response_format=Ticket).choices
    assert all(isinstance(choice.message.parsed, Ticket) for choice in choices)
    free = client.chat.completions.create(**ASK, response_format={"type": "json_object"})
    assert free.choices[0].message.content.startswith("{")


def test_a_message_cannot_spell_a_control_token(client):
    def count(text):
        asked = {**ASK, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
        return client.chat.completions.create(**asked).usage.prompt_tokens

    assert count("<end>") == count("12345")


IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}
TOOL = {"type": "function", "function": {"name": "look_up"}}


@pytest.mark.parametrize(
    ("change", "status", "said"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"messages": []}, 400, "no messages"),
        ({"messages": "a"}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "only text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Invalid JSON"),
        ({"max_tokens": 10**6}, 400, "context_length_exceeded"),
        ({"temperature": -1}, 400, "temperature must be"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"max_completion_tokens": 2}, 400, "differ"),
        ({"response_format": {"type": "json_object"}, "stop": ","}, 400, "cannot go with stop"),
        ({"n": 129}, 400, "128"),
        ({"top_logprobs": 3}, 400, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, 400, "logit_bias"),
        ({"typical_p": 0.5}, 400, "typical_p is not supported"),
        ({"modalities": ["audio"]}, 400, "modalities"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"chat_template_kwargs": {"mood": 1}}, 400, "no 'mood'"),
        ({"tools": [TOOL]}, 400, "tools is not supported"),
        ({"tools": [TOOL], "tool_choice": "required"}, 400, "would drop"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema"),
        ({"user": "a", "store": False, "stop": None, "audio": None}, 200, "choices"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_parameter_is_honoured_or_refused(client, change, status, said):
    found, body = fetch(client, ASK | change)
    assert found == status and said in body
    assert status == 200 or json.loads(body)["error"].keys() == {"message", "type", "param", "code"}


def test_who_may_ask(engine):
    right = {"Authorization": "Bearer secret"}
    with served(engine, key="secret") as client:
        assert client.chat.completions.create(**ASK).choices
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer sécret"}, 401),
            ({**right, "Host": "example.com"}, 403),
            ({**right, "Host": "localhost.example.com:80"}, 403),
            ({**right, "Origin": "http://example.com"}, 403),
            ({**right, "Origin": "null"}, 403),
            ({**right, "Host": "localhost:80", "Origin": "http://localhost:3000"}, 403),
            ({**right, "Host": "[::1]:80"}, 200),
        ]:
            assert fetch(client, ASK, **headers)[0] == status
        paths = ["/health", "/metrics", "/v1/models"]
        assert [fetch(client, None, path, "GET")[0] for path in paths] == [200, 401, 401]
        assert [
            fetch(client, None, p, "GET", **right)[0] for p in ("/docs", "/v1/completions")
        ] == [
            404,
            405,
        ]


def test_bodies_that_are_too_large_or_not_json(client):
    assert fetch(client, None, **{"Content-Length": str(2**40)})[0] == 413
    assert fetch(client, iter([b" " * 2**20] * 9))[0] == 413
    for body in (b"", b"\xff", b"[" * 10**5, b"[]"):
        assert fetch(client, body)[0] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(engine, stream):
    with served(engine, max_requests=2) as client:
        holder = send(client, ENDLESS | {"stream": stream, "n": 2})
        eventually(lambda: engine.load.running == 2)
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(**ASK)
        holder.close()
        eventually(lambda: engine.is_idle)
        assert metrics(client)["ds_accel_generated_tokens_total"] < 60_000
        assert client.chat.completions.create(**ASK, n=2).choices


def test_a_client_that_does_not_read_stalls_nobody(client, engine):
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        slow.connect(("127.0.0.1", client.base_url.port))
        wordy = {"stream": True, "logprobs": True, "top_logprobs": 20, "max_tokens": 300, "n": 16}
        body = json.dumps(ENDLESS | wordy)
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length:"
        slow.sendall(f"{head} {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: not engine.is_idle), eventually(lambda: engine.is_idle)
        assert client.chat.completions.create(**ASK).choices


def test_damaged_weights_are_an_error_and_no_prompt_is_logged(caplog):
    model = tiny_llama(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[byte_tokenizer()("O").input_ids] = torch.nan
    with served(Engine(model, tokenizer=byte_tokenizer())) as client:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            client.chat.completions.create(**ASK)
        with pytest.raises(openai.APIError, match="not finite"):
            list(client.chat.completions.create(**ASK, stream=True))
        assert client.completions.create(model="tiny", prompt="a").choices
    assert "Olá" not in caplog.text


def start(folder, *more):
    command = [sys.executable, "-m", "ds_accel", "serve", "--model", folder, "--port", "0", *more]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline())[0]
    return process, openai.OpenAI(base_url=url, api_key="none", max_retries=0)


def test_the_command_serves_under_the_given_name_and_drains(tmp_path):
    process, client = start(name := str(save_tiny_model(tmp_path)))
    with process:
        try:
            asked = {**ASK, "model": name, "max_tokens": 400, "n": 8}
            stream = client.chat.completions.create(
                **asked, stream=True, extra_body={"ignore_eos": True}
            )
        finally:
            process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 8
        assert (process.wait(), process.stderr.read()) == (0, "")


def test_mistakes_show_before_a_model_loads(capsys, monkeypatch):
    monkeypatch.delenv("DS_ACCEL_API_KEY", raising=False)
    for flags, said in [(["--host", "0.0.0.0"], "--api-key"), (["--api-key", ""], "not empty")]:
        with pytest.raises(SystemExit, match="2"):
            main(["serve", "--model", "./absent", *flags])
        assert said in capsys.readouterr().err.splitlines()[-1]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "./absent", "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use" in capsys.readouterr().err


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_many_clients_get_their_own_replies_in_flat_memory(tmp_path):
    name, rng = str(save_tiny_model(tmp_path, initializer_range=0.4)), random.Random(0)
    stems, kinds = ["".join(rng.choices("abc ", k=300)) for _ in range(5)], []
    for seed in range(200):
        chat = [{"role": "user", "content": rng.choice(stems)[: rng.randrange(1, 300)]}]
        settings = {
            "seed": seed,
            "temperature": rng.choice([0, 1]),
            "stop": rng.choice([None, "e"]),
        }
        kinds.append((chat, settings, rng.randrange(1, 120)))
    alone = Engine(name, speculate=False)
    expected = [alone.generate([c], **s, max_new_tokens=n)[0].text for c, s, n in kinds]
    process, client = start(name, "--cache-tokens", "4096")

    def ask(number):
        own = random.Random(number)
        (chat, settings, count), right = own.choice(list(zip(kinds, expected, strict=True)))
        body = {"model": name, "messages": chat, "max_tokens": count, **settings}
        if (way := own.random()) < 0.15:
            connection = send(client, body | {"stream": own.random() < 0.5})
            time.sleep(own.random() / 20)
            connection.close()
        elif way < 0.6:
            chunks = client.chat.completions.create(**body, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == right
        else:
            assert client.chat.completions.create(**body).choices[0].message.content == right

    with process, ThreadPoolExecutor(32) as clients:
        try:
            sizes = []
            for first in range(0, 2000, 500):
                list(clients.map(ask, range(first, first + 500)))
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024)
            eventually(lambda: metrics(client)["ds_accel_cache_usage"] == 0)
            assert metrics(client)["ds_accel_preemptions"] > 0
        finally:
            process.terminate()
        assert process.stderr.read() == ""
    print("MiB after each 500 requests:", sizes)
    assert sizes[-1] - sizes[1] < 8
