"""The engine's tokens: against transformers, and under every kind of scheduling."""

import copy
import itertools
import json
import random
import threading
from collections import Counter

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from ds_accel import DsAccelError, FallbackWarning
from ds_cpu._library import best_variant, runnable_variants
from ds_infer import Engine, accelerate
from ds_infer._engine.sampling import Sampler
from ds_infer._engine.settings import Settings
from ds_infer._engine.text import StopStrings
from support.language_models import (
    FAMILIES,
    TOWERS,
    WORDS,
    bloom,
    decoder,
    gpt2,
    with_a_tower,
    words,
)
from support.pretrained import byte_tokenizer, save_tiny_model, tiny_llama
from support.ranks import run_ranks

BUILDS = {
    **{family: lambda family=family: decoder(family) for family in FAMILIES},
    **{kind: lambda kind=kind: with_a_tower(kind) for kind in TOWERS},
    **{"gpt2": gpt2, "bloom": bloom},
}
PROMPTS = [[token + 6 for token in (words(1, n)[0] % 200).tolist()] for n in (1, 5, 70, 33)]


def theirs(model, prompt, count, **settings):
    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, **settings}
    return model.generate(ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


@torch.no_grad()
def check_against(model, prompts, results):
    """One plain pass over each prompt and its reply."""
    for prompt, result in zip(prompts, results, strict=True):
        logits = model(torch.tensor([prompt + result.tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert logits.argmax(1).tolist() == result.tokens
        ours = torch.tensor([each.logprob for each in result.logprobs])
        torch.testing.assert_close(ours, logits.log_softmax(1).amax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", BUILDS)
def test_every_family_gives_transformers_tokens(name):
    engine = Engine(BUILDS[name](), step_tokens=24, cache_tokens=160)
    results = engine.generate(PROMPTS, max_new_tokens=12, logprobs=0, ignore_eos=True)
    check_against(BUILDS[name](), PROMPTS, results)
    assert {(len(r.tokens), r.finish_reason, r.text) for r in results} == {(12, "length", None)}


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("name", ["phi3", "gemma4_text", "qwen3_5_moe_text", "lfm2", "gpt2"])
def test_quantized_weights_give_what_accelerate_gives(name, format):
    results = Engine(BUILDS[name](), format).generate(PROMPTS, max_new_tokens=6, logprobs=0)
    check_against(accelerate(BUILDS[name](), quantize=format), PROMPTS, results)


@pytest.mark.parametrize(
    ("family", "longest", "rope"),
    [
        ("llama", 20, {"rope_type": "dynamic", "factor": 4.0}),
        ("phi3", 128, {"rope_type": "longrope", "short_factor": [1] * 3, "long_factor": [7] * 3}),
    ],
)
def test_rotations_that_change_with_the_length(family, longest, rope):
    def build():
        more = {"original_max_position_embeddings": 36} if family == "phi3" else {}
        settings = {"rope_theta": 50.0, **rope, **more}
        more["hidden_size"] = 60
        return decoder(family, max_position_embeddings=longest, rope_parameters=settings, **more)

    prompts = [*PROMPTS, PROMPTS[2][:34], PROMPTS[2][:60]]
    results = Engine(build(), step_tokens=16).generate(prompts, max_new_tokens=20)
    assert [r.tokens for r in results] == [theirs(build(), prompt, 20) for prompt in prompts]


def random_jobs(rng, count, longest):
    """Prompts that share stems and repeat themselves, with all kinds of sampling."""
    stems = [[rng.randrange(1, 9) for _ in range(longest)] for _ in range(2)]
    for seed in range(count):
        prompt = [*rng.choice(stems)[: rng.randrange(1, longest)], rng.randrange(WORDS)]
        sampling = [{}, {}, {"temperature": 0.1}, {"temperature": 1, "top_p": 0.9, "top_k": 30}]
        settings = {"max_new_tokens": rng.randrange(1, 50), "seed": seed, "logprobs": 2}
        yield prompt, settings | rng.choice(sampling)


CROWDS = [
    *((best_variant(), name, torch.bfloat16, None) for name in ("qwen3_moe", "bloom", "olmo3")),
    *((best_variant(), "llama", torch.float32, format) for format in (None, "int4")),
    (best_variant(), "gemma3_text", torch.float16, "int8"),
    *((best_variant(), name, torch.bfloat16, None) for name in ("qwen3_5_moe_text", "lfm3")),
    *((best_variant(), name, torch.float32, "int4") for name in ("qwen3_5_text", "gemma4_text")),
    *((variant, "llama", torch.bfloat16, None) for variant in runnable_variants()),
]


@pytest.mark.parametrize(
    ("kernel", "name", "dtype", "format"),
    [(f"cpu-{variant}", *rest) for variant, *rest in CROWDS],
    indirect=["kernel"],
)
def test_no_bit_depends_on_the_batch_the_chunks_or_the_cache(name, dtype, format):
    rng, model = random.Random(f"{name}{dtype}"), BUILDS[name]()
    alone = Engine(model, format, dtype=dtype, speculate=False, cache_tokens=256)
    jobs, expected = list(random_jobs(rng, 24, 150)), []
    for prompt, settings in jobs:
        alone._scheduler.forget()
        expected += alone.generate([prompt], **settings)
    # A later turn starts from keys that were decoded one at a time.
    jobs.append((jobs[0][0] + expected[0].tokens + [3], jobs[0][1] | {"max_new_tokens": 4}))
    alone._scheduler.forget()
    expected += alone.generate([jobs[-1][0]], **jobs[-1][1])

    engine, requests = Engine(model, cache_tokens=256, step_tokens=rng.randrange(5, 60)), []
    while len(requests) < len(jobs) or not engine.is_idle:
        if len(requests) < len(jobs) and rng.random() < 0.2:
            prompt, settings = jobs[len(requests)]
            requests.append(engine.request(prompt, **settings))
            engine.submit(requests[-1])
        if requests and rng.random() < 0.03:
            engine.cancel(rng.choice(requests))
        engine.step()
    for request, right in zip(requests, expected, strict=True):
        result = request.result()
        count = len(result.tokens) if result.finish_reason == "cancelled" else None
        assert (result.tokens, result.logprobs) == (right.tokens[:count], right.logprobs[:count])
    assert engine.load.preemptions and any(r.result().cached_tokens for r in requests)
    assert engine.load.cache_usage == 0


def test_a_long_context_gives_the_same_bits_on_any_number_of_threads():
    found, prompt = [], words(1, 1100)[0].tolist()
    for count, step_tokens in [(1, 2000), (2, 1), (3, 100)]:
        torch.set_num_threads(count)
        engine = Engine(decoder(num_hidden_layers=1), step_tokens=step_tokens)
        found += engine.generate([prompt], max_new_tokens=4, logprobs=3)
    assert found[0] == found[1] == found[2]
    check_against(decoder(num_hidden_layers=1), [prompt], found[:1])


def count_steps(engine, prompt, **settings):
    engine.submit(request := engine.request(prompt, **settings))
    steps = 0
    while not engine.is_idle:
        engine.step()
        steps += 1
    return steps, request.result()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_guesses_save_steps_and_change_nothing(family):
    settings = {"max_new_tokens": 90, "logit_bias": {7: 50, 8: 50}, "logprobs": 1}
    (fewer, ours), (steps, plain) = (
        count_steps(Engine(decoder(family), speculate=on), PROMPTS[1], **settings)
        for on in (True, False)
    )
    assert ours == plain and fewer < 0.8 * steps == 72


def test_a_long_prompt_does_not_stop_a_reply_and_is_computed_once():
    engine, prompt = Engine(decoder(), step_tokens=64), words(1, 300)[0].tolist()
    engine.submit(reply := engine.request([1], max_new_tokens=200))
    engine.step()
    waiting = [engine.request(prompt, max_new_tokens=1) for _ in range(3)]
    for request in waiting:
        engine.submit(request)
    while not waiting[-1].finish_reason:
        assert reply in [update.request for update in engine.step()]
    assert [request.result().cached_tokens for request in waiting] == [0, 288, 288]


def test_threads_share_an_engine_and_leaving_a_stream_frees_its_blocks():
    engine, found = Engine(decoder()), {}

    def ask(index):
        found[index] = engine.generate([PROMPTS[index]], max_new_tokens=30)[0].tokens

    threads = [threading.Thread(target=ask, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert found == {index: theirs(decoder(), PROMPTS[index], 30) for index in range(4)}
    assert next(engine.stream(PROMPTS[2])).token == found[2][0]
    assert engine.is_idle and engine.load.cache_usage == 0


@pytest.mark.parametrize("how", ["step", "data", "setting"])
def test_the_cache_does_not_outlive_an_edit_to_the_model(how):
    engine = Engine(model := decoder())
    before = engine.generate(PROMPTS[2:3])[0].tokens
    attention = model.model.layers[0].self_attn
    with torch.no_grad():
        if how == "setting":
            attention.scaling *= 5
        else:
            weight = attention.v_proj.weight
            (weight if how == "step" else weight.data)[1:, 1:].neg_()
    assert engine.generate(PROMPTS[2:3])[0].tokens == theirs(model, PROMPTS[2], 64) != before


def test_a_step_that_is_interrupted_leaves_no_half_written_block(monkeypatch):
    engine = Engine(decoder())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._runner, "run", interrupt)
        engine.generate(PROMPTS)
    (result,) = engine.generate(PROMPTS[2:3], max_new_tokens=5)
    assert (result.tokens, result.cached_tokens) == (theirs(decoder(), PROMPTS[2], 5), 0)


def interrupt(chunks):
    raise KeyboardInterrupt


def test_logits_that_are_not_finite_fail_only_their_own_request():
    model = decoder()
    model.model.embed_tokens.weight.data[3] = torch.nan
    engine = Engine(model)
    bad, good = (engine.request(prompt, max_new_tokens=1) for prompt in ([3], [4]))
    engine.submit(bad), engine.submit(good), engine.step()
    assert good.result().tokens == theirs(model, [4], 1)
    with pytest.raises(DsAccelError, match="not finite"):
        bad.result()


def test_what_the_kernels_would_skip_runs_on_the_models_own_code(monkeypatch):
    hooked = decoder()
    hooked.lm_head.register_forward_hook(lambda module, given, logits: -logits)
    recurrent = transformers.MambaConfig(
        vocab_size=WORDS, hidden_size=16, num_hidden_layers=2, eos_token_id=None
    )
    models = [hooked, decoder("seed_oss"), transformers.MambaForCausalLM(recurrent)]
    own = transformers.MistralForCausalLM.forward

    def patched(*arguments, **options):
        output = own(*arguments, **options)
        output.logits = -output.logits
        return output

    monkeypatch.setattr(transformers.MistralForCausalLM, "forward", patched)
    for model in [*models, decoder("mistral")]:
        with pytest.warns(FallbackWarning, match="transformers' own code"):
            engine = Engine(model, cache_tokens=128)
        results = engine.generate(PROMPTS, max_new_tokens=8, logprobs=0)
        check_against(model, PROMPTS, results)


def test_settings_default_to_the_models_own():
    model = decoder()
    model.generation_config.update(repetition_penalty=1.7, eos_token_id=[9999])
    expected = theirs(model, PROMPTS[2], 20)
    assert Engine(model).generate([PROMPTS[2]], max_new_tokens=20)[0].tokens == expected
    model.generation_config.update(eos_token_id=[expected[6]], do_sample=True, top_k=1)
    engine = Engine(model)
    (result,) = engine.generate([PROMPTS[2]])
    assert (result.tokens, result.finish_reason) == (expected[:7], "stop")
    free = [engine.generate([PROMPTS[2]], top_k=0, seed=s)[0].tokens for s in (1, 1, 2, None, None)]
    assert free[0] == free[1] and len(set(map(tuple, free))) == 4


@pytest.mark.parametrize(
    "given",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.9, "min_p": 0.3}],
)
def test_draws_follow_transformers_distribution(given):
    logits = scores = torch.randn(1, 24, generator=torch.Generator().manual_seed(0))
    for name, value in {"temperature": 1.3, **given}.items():
        kind = getattr(transformers, f"{name.title().replace('_', '')}LogitsWarper")
        scores = kind(value)(None, scores)
    chances = scores.double().softmax(1)[0].numpy()
    sampler = Sampler(Settings(temperature=1.3, **given).filled(None), [0], 0, None)
    drawn = np.bincount([sampler.pick(logits[0].numpy()) for _ in range(3000)], minlength=24)
    assert ((drawn > 0) == (chances > 0)).all()
    assert stats.chisquare(drawn[drawn > 0], 3000 * chances[drawn > 0]).pvalue > 1e-3


def test_penalties_count_only_the_reply():
    logits, counts = np.linspace(0, 2, 6, dtype=np.float32), Counter()
    settings = Settings(frequency_penalty=0.31, presence_penalty=0.7).filled(None)
    sampler = Sampler(settings, [5, 5, 4], 0, None)
    for _ in range(30):
        right = max(range(6), key=lambda t: logits[t] - 0.31 * counts[t] - 0.7 * bool(counts[t]))
        assert sampler.pick(logits) == right
        counts[right] += 1


def test_stop_strings_cut_at_the_same_place_however_the_text_arrives():
    rng = random.Random(0)
    for _ in range(300):
        text, *stops = ("".join(rng.choices("abc", k=k)) for k in (12, 3, 4))
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        cuts, cutter = [0, *sorted(rng.sample(range(12), 4)), 12], StopStrings(stops)
        parts = [cutter.add(text[a:b], b == 12) for a, b in itertools.pairwise(cuts)]
        assert "".join(parts) == (text[: min(ends)[1]] if ends else text)


def test_texts_chats_and_stop_strings(tmp_path):
    engine, tokenizer = Engine(save_tiny_model(tmp_path)), byte_tokenizer()
    chat = [{"role": "user", "content": "Olá"}]
    asked = [
        tokenizer("Olá").input_ids,
        tokenizer.apply_chat_template(chat, None, None, None, True),
    ]
    settings = {"temperature": 2, "seed": 1, "max_new_tokens": 200, "ignore_eos": True}
    for prompt, ids in zip(["Olá", chat], [asked[0], asked[1].input_ids], strict=True):
        result, from_ids = engine.generate([prompt, ids], **settings)
        assert result.tokens == from_ids.tokens
        assert result.text == tokenizer.decode(result.tokens, skip_special_tokens=True)
        assert "".join(each.text for each in engine.stream(prompt, **settings)) == result.text
    stop = result.text[40:43]
    (cut,) = engine.generate([chat], stop=["never said", stop], **settings)
    assert (cut.text, cut.finish_reason) == (result.text.partition(stop)[0], "stop")


SCHEMA = {
    "type": "object",
    "properties": {
        "team": {"enum": ["billing", "café"]},
        "scores": {"type": "array", "items": {"$ref": "#/$defs/score"}, "maxItems": 3},
    },
    "required": ["team", "scores"],
    "additionalProperties": False,
    "$defs": {"score": {"type": "integer", "minimum": 1, "maximum": 50}},
}


def test_a_random_model_is_held_to_its_schema():
    engine, texts = Engine(tiny_llama(), tokenizer=byte_tokenizer()), set()
    for result in engine.generate(["a"] * 12, schema=SCHEMA, temperature=1.5):
        jsonschema.validate(json.loads(result.text), SCHEMA)
        texts.add(result.text)
    assert len(texts) > 3
    assert engine.generate(["a"], schema={"const": ["<end>", 1]})[0].text == '["<end>", 1]'


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([1, 9999], {}, "no token 9999"),
        ([1.5], {}, "no token 1.5"),
        ("a" * 500, {}, "the model takes 512 tokens in all"),
        ("a" * 100, {}, "the cache takes 128 tokens in all"),
        ("a" * 10**6, {}, "1000000 characters"),
        ("\ud800", {}, "half of a character"),
        ([{"role": "robot", "content": "a"}], {}, "the role 'robot'"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_k": 1.5}, "top_k must be a whole number"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens must be"),
        ("a", {"stop": [""]}, "stop takes"),
        ("a", {"logit_bias": {9999: 1}}, "logit_bias names"),
        ("a", {"schema": {"enum": [[2**53 + 1]]}}, "make it a string"),
        ("a", {"schema": {}, "stop": ","}, "cannot go with stop"),
        ("a", {"schema": {"$ref": "#"}}, "cannot be enforced"),
        ("a", {"schema": {"type": "nothing"}}, "cannot be enforced"),
        ("a", {"schema": {"$ref": "http://localhost:1/a.json"}}, "cannot be enforced"),
        ("a", {"schema": {"description": "a" * 10**6}}, "over the limit"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_bad_requests_are_refused_before_any_starts(prompt, settings, message):
    engine = Engine(tiny_llama(), tokenizer=byte_tokenizer(), cache_tokens=128)
    with pytest.raises(ValueError, match=message):
        engine.generate([[1], prompt], **settings)
    assert engine.is_idle


def on_ranks(rank, folder):
    for model in (folder, decoder("qwen3_moe")):
        plain = tiny_llama().eval() if model == folder else copy.deepcopy(model)
        engine = Engine(model, tensor_parallel=True, step_tokens=40)
        check_against(plain, PROMPTS, engine.generate(PROMPTS, max_new_tokens=9, logprobs=0))
    with pytest.raises(ValueError, match="checksum"):
        engine.generate([[1 + rank]])
    return engine.generate(PROMPTS, temperature=1)


def test_tensor_parallelism(tmp_path):
    first, second = run_ranks(on_ranks, 2, str(save_tiny_model(tmp_path)))
    assert first == second
