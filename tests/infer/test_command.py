"""`ds-accel generate`, on pretrained models and on what `ds-accel finetune` wrote."""

import io
import json
import math
import re
import sys

import peft
import pytest
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, T5Config, pipeline

from ds_accel._cli import main
from ds_cpu._library import best_variant
from ds_infer import Engine, accelerate
from support.language_models import decoder, gpt2
from support.pretrained import WORDS, byte_tokenizer, save_tiny_model, tiny_llama
from support.processes import ROOT, missing, run_cli

NAME, PROMPT = "distilbert/distilgpt2", "The café's menu for ${local_rank} day lists"
ASK = ["generate", "--model", NAME, "--prompt", PROMPT, "--max-new-tokens", "40"]
SMOL, CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def expected():
    try:
        tokenizer, model = (
            AutoTokenizer.from_pretrained(NAME),
            AutoModelForCausalLM.from_pretrained(NAME),
        )
    except OSError:
        missing(NAME)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0].tolist()
    return tokens[inputs.input_ids.numel() :], tokenizer.decode(tokens)


def test_one_rank_streams_transformers_own_greedy_text(expected, capsys, threads):
    assert main([*ASK, "--dtype", "fp32"]) == 0
    output = capsys.readouterr()
    assert output.out == expected[1] + "\n"
    speed = rf"\d+ ms to first token, then [\d.]+ tokens per second \(cpu-{best_variant()}, fp32"
    assert re.search(speed, output.err)


def reply(model, tokenizer, count):
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokens[0, inputs.input_ids.numel() :].tolist()


@pytest.mark.soak
def test_a_chat_with_smollm2_gives_the_same_tokens_on_one_and_two_ranks(capsys, threads):
    try:
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    except OSError:
        missing(SMOL)
    tokens = reply(model, tokenizer, 40)
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    ask = [*ASK, "--model", SMOL, "--chat", "--dtype", "fp32"]
    assert main(ask) == 0
    assert capsys.readouterr().out == text + "\n"
    report = json.loads(run_cli(*ask, "--ranks", "2", "--json").stdout)
    assert (report["new_tokens"], report["text"]) == (tokens, text)
    assert (report["ranks"], report["dtype"]) == (2, "fp32") and report["tokens_per_second"] > 0
    chat = pipeline("text-generation", accelerate(model), tokenizer=tokenizer)
    assert (
        chat(CHAT, max_new_tokens=40, do_sample=False)[0]["generated_text"][-1]["content"] == text
    )


@pytest.mark.parametrize("lora", [[], ["--lora", "2"]])
def test_it_serves_what_finetune_wrote(tmp_path, capsys, threads, lora):
    base, out = str(save_tiny_model(tmp_path / "base")), str(tmp_path / "out")
    job = ["--model", base, "--data", str(ROOT / "examples/chats.jsonl"), "--out", out]
    assert main(["finetune", *job, "--steps", "3", "--lr", "0.05", *lora]) == 0
    capsys.readouterr()
    assert main([*ASK[:-1], "8", "--model", out, "--chat", "--json"]) == 0
    before, after = (
        reply(AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(base), 8)
        for name in (base, out)
    )
    assert json.loads(capsys.readouterr().out)["new_tokens"] == after != before


def test_an_adapter_with_added_tokens(tmp_path, capsys, threads):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base"))
    (tokenizer := byte_tokenizer()).add_tokens(["café"])  # which the prompt has
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(tmp_path / "out", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "out")
    capsys.readouterr()
    assert main([*ASK[:-1], "8", "--model", str(tmp_path / "out"), "--chat", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["new_tokens"] == reply(model, tokenizer, 8)


@pytest.mark.parametrize("more", [[], ["--quantize", "int8"]])
def test_folders_that_hold_something_else_than_they_seem_to(tmp_path, capsys, threads, more):
    def folder(name, **settings):
        path = save_tiny_model(tmp_path / name) / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        return path.parent

    base = folder("base")
    for name, kind in {
        "both": peft.LoraConfig(),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    }.items():
        adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), kind)
        adapted.save_pretrained(tmp_path / name)
    compiled = {f"_orig_mod.{name}": t.clone() for name, t in tiny_llama().state_dict().items()}
    save_file(compiled, folder("compiled") / "model.safetensors")
    for path, message in [
        (folder("short", num_hidden_layers=1), "the model has no model.layers.1"),
        (folder("other", architectures=["LlamaForSequenceClassification"]), "not generate text"),
        (folder("both"), "both a whole model and an adapter"),
        (tmp_path / "prompt", "learns a prompt"),
        (tmp_path / "compiled", "the model has no _orig_mod."),
    ]:
        assert main([*ASK, "--model", str(path), *more]) == 1
        assert message in capsys.readouterr().err


def test_a_small_top_p_leaves_only_the_greedy_token(expected, capsys, threads):
    found = []
    for share in ("1e-6", "1"):
        assert main([*ASK[:-1], "8", "--temperature", "2", "--top-p", share, "--json"]) == 0
        found.append(json.loads(capsys.readouterr().out)["new_tokens"])
    assert found[0] == expected[0][:8] != found[1]


def test_sampling_in_bf16_follows_its_seed(expected, capsys, threads):
    texts = []
    for seed in "001":
        assert main([*ASK[:-1], "8", "--dtype", "bf16", "--temperature", "1", "--seed", seed]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]


def test_a_folder_whose_own_settings_would_spoil_the_output(expected, tmp_path, capsys, threads):
    model = AutoModelForCausalLM.from_pretrained(NAME)
    model.generation_config.update(
        return_dict_in_generate=True, num_beams=2, num_return_sequences=2
    )
    for part in (model, AutoTokenizer.from_pretrained(NAME)):
        part.save_pretrained(tmp_path)
    capsys.readouterr()
    assert main([*ASK[:-1], "5", "--model", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["new_tokens"] == expected[0][:5]


def test_models_that_cannot_be_used(expected, tmp_path, capsys, threads):
    T5Config().save_pretrained(tmp_path / "t5")
    gpt2().save_pretrained(tmp_path / "no tokenizer")
    for arguments, message in [
        (["--model", str(tmp_path / "t5")], "not a causal language model"),
        (["--model", str(tmp_path / "no tokenizer")], "tokenizer"),
        (["--model", str(tmp_path)], "cannot use"),
        (["--model", str(tmp_path / "absent")], "no such folder"),
        (["--chat"], "no chat template"),
        (["--max-new-tokens", "1024"], "takes 1024 tokens in all"),
    ]:
        assert main([*ASK, *arguments]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag",
    [
        ["--prompt", ""],
        ["--ranks", "0"],
        ["--temperature", "nan"],
        ["--top-p", "0.5"],
        ["--top-p", "1.5", "--temperature", "1"],
    ],
)
def test_bad_flags(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*ASK, *flag])
    assert flag[0] in capsys.readouterr().err.splitlines()[-1]


def saved(model, folder):
    model.resize_token_embeddings(WORDS, mean_resizing=False)
    for part in (model, byte_tokenizer()):
        part.save_pretrained(folder)
    return [*ASK[:-1], "6", "--model", str(folder), "--chat"]


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [
        ("seed_oss", {}, "seed_oss is not a fused family"),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu' is not supported"),
        ("mixtral", {"output_router_logits": True, "output_hidden_states": True}, ""),
    ],
)
def test_what_cannot_be_fused_runs_on_its_own_code(tmp_path, capsys, family, options, said):
    ask = saved(model := decoder(family, **options), tmp_path)
    model.generation_config = GenerationConfig()
    capsys.readouterr()
    assert main([*ask, "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["new_tokens"] == reply(model, byte_tokenizer(), 6)
    assert said in output.err and output.err.count("transformers' own code") == bool(said)


def test_text_stays_text_in_the_prompt_and_on_the_terminal(tmp_path, capsys, monkeypatch):
    model, chain = tiny_llama(tie_word_embeddings=False), byte_tokenizer()("\n\x1b[2J").input_ids
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_(), layer.mlp.down_proj.weight.data.zero_()
    model.lm_head.weight.data[chain[1:]] = 100 * model.model.embed_tokens.weight.data[chain[:-1]]
    ask = saved(model, tmp_path)
    assert main([*ask, "--prompt", "<end>" * 110]) == 1  # as control tokens, they would fit
    assert "takes 512 tokens in all" in capsys.readouterr().err
    for is_terminal, shown in {False: "\x1b[2J", True: r"\x1b[2J"}.items():
        monkeypatch.setattr(sys.stdout, "isatty", is_terminal.__bool__)
        assert main(ask) == 0 and capsys.readouterr().out.startswith(shown)


@pytest.mark.parametrize("more", [[], ["--temperature", "1"]])
def test_logits_that_are_not_finite_are_an_error(tmp_path, capsys, more):
    model = tiny_llama()
    for param in model.model.layers[0].mlp.parameters():
        param.data *= 1e4
    assert main([*saved(model, tmp_path), "--dtype", "fp16", *more]) == 1
    assert "not finite" in capsys.readouterr().err


def typed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


@pytest.fixture
def tiny(tmp_path, capsys):
    folder = str(save_tiny_model(tmp_path / "tiny", initializer_range=0.4))
    capsys.readouterr()
    return folder


def test_a_prompt_on_stdin_with_a_system_prompt_and_a_schema(tiny, capsys, monkeypatch):
    ask = ["generate", "--model", tiny, "--chat", "--system", "Be brief."]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Olá\nagain"}]
    typed(monkeypatch, "Olá\r\nagain\r\n".encode("utf-8-sig"))
    assert main(ask) == 0
    assert capsys.readouterr().out == Engine(tiny).generate([chat])[0].text + "\n"
    ask += ["--prompt", "a", "--schema"]
    assert main([*ask, '{"enum": ["billing", "shipping"]}']) == 0
    assert json.loads(capsys.readouterr().out) in ("billing", "shipping")
    assert main([*ask, '{"const": "too long"}', "--max-new-tokens", "3"]) == 1
    assert "raise --max-new-tokens" in capsys.readouterr().err
    assert main([*ask, '{"type": 3}']) == 1 and "--schema" in capsys.readouterr().err


LABEL = {"role": "assistant", "content": "billing"}
TEXTS = ["Café, at last", "a" * 300, "007", "=1+1"]


@pytest.mark.parametrize(
    ("name", "text", "more"),
    [
        ("a.txt", "\r\n\r\n".join(TEXTS), []),
        (
            "a.jsonl",
            "".join(json.dumps({"prompt": each, "x": math.nan}) + "\n" for each in TEXTS),
            [],
        ),
        (
            "a.json",
            json.dumps([{"messages": [{"role": "user", "content": t}, LABEL]} for t in TEXTS]),
            [],
        ),
        (
            "a.csv",
            "id;Body\r\n" + "".join(f"1;{t}\r\n" for t in TEXTS),
            ["--prompt-column", "body"],
        ),
    ],
    ids=["txt", "jsonl", "json", "csv"],
)
def test_a_file_is_answered_in_its_order(tiny, tmp_path, capsys, name, text, more):
    (tmp_path / name).write_text(text, "utf-8-sig", newline="")
    ask = ["generate", "--model", tiny, "--chat", "--prompts", str(tmp_path / name), *more]
    assert main(ask) == 0
    lines = [json.loads(line, parse_constant=int) for line in capsys.readouterr().out.splitlines()]
    alone = Engine(tiny).generate([{"role": "user", "content": each}] for each in TEXTS)
    assert [line["text"] for line in lines] == [result.text for result in alone]
    assert all(t in str(line["input"]) for t, line in zip(TEXTS, lines, strict=True))
    assert main([*ask, "--max-new-tokens", "300"]) == 1
    output = capsys.readouterr()
    assert not output.out and re.search(r"(line|prompt) \d: the model takes 512", output.err)


def test_a_chat_remembers_until_it_is_cleared(tiny, capsys, monkeypatch):
    typed(monkeypatch, b"Hi\n\nTwo\\\nlines\n" + b"a" * 600 + b"\n/clear\nHi\n")
    assert main(["chat", "--model", tiny, "--max-new-tokens", "12"]) == 1
    engine, chat = Engine(tiny), [{"role": "user", "content": "Hi"}]
    first = engine.generate([chat], max_new_tokens=12)[0].text
    chat += [{"role": "assistant", "content": first}, {"role": "user", "content": "Two\nlines"}]
    second = engine.generate([chat], max_new_tokens=12)[0].text
    output = capsys.readouterr()
    assert output.out == f"{first}\n{second}\n{first}\n" and "/clear starts again" in output.err
