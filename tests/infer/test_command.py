"""`ds-accel generate`, on the pretrained distilgpt2."""

import json
import re

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from ds_accel._cli import main
from ds_cpu._library import best_variant
from support.language_models import gpt2
from support.processes import missing, run_cli

NAME, PROMPT = "distilbert/distilgpt2", "The café's menu for ${local_rank} day lists"
ASK = ["generate", "--model", NAME, "--prompt", PROMPT, "--max-new-tokens", "40"]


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


def test_two_ranks_give_the_same_tokens(expected):
    report = json.loads(run_cli(*ASK, "--ranks", "2", "--json").stdout)
    assert (report["new_tokens"], report["text"]) == expected
    assert (report["ranks"], report["dtype"]) == (2, "fp32") and report["tokens_per_second"] > 0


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
    LlamaConfig().save_pretrained(tmp_path / "llama")
    gpt2().save_pretrained(tmp_path / "no tokenizer")
    for arguments, message in [
        (["--model", str(tmp_path / "llama")], "it is a llama model"),
        (["--model", str(tmp_path / "no tokenizer")], "tokenizer"),
        (["--model", str(tmp_path)], "cannot use"),
        (["--model", str(tmp_path / "absent")], "no such folder"),
        (["--max-new-tokens", "1024"], "it takes 1024 tokens in all"),
    ]:
        assert main([*ASK, *arguments]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", [["--prompt", ""], ["--ranks", "0"], ["--temperature", "nan"]])
def test_bad_flags(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*ASK, *flag])
    assert flag[0] in capsys.readouterr().err.splitlines()[-1]
