import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ds_accel import DsAccelError
from ds_accel._cli import main
from ds_cpu._library import best_variant
from ds_train._cli import examples
from ds_train._cli.records import Record, read_data
from support.pretrained import TEMPLATE, byte_tokenizer, save_tiny_model, tiny_llama
from support.processes import ROOT, run_cli

CHATS = ROOT / "examples/chats.jsonl"
CHAT = [
    {"role": "system", "content": "Yes"},
    {"role": "user", "content": "Say Yes"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "Oui, café"},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"))


def job(base, out, *more, data=CHATS):
    return list(map(str, ["finetune", "--model", base, "--data", data, "--out", out, *more]))


def report(capsys, arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def loss_by_transformers(folder, chat):
    """On the answers and their end tokens, found by counting bytes."""
    tokenizer, labels, tokens = byte_tokenizer(), [], []
    for message in chat:
        head = tokenizer(f"<start>{message['role']}\n").input_ids
        body = tokenizer(f"{message['content']}<end>").input_ids
        tokens += head + body + tokenizer("\n").input_ids
        labels += [-100] * len(head) + [t if message["role"] == "assistant" else -100 for t in body]
        labels.append(-100)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()


@pytest.mark.parametrize("lora", [[], ["--lora", "2"]])
def test_the_reported_losses_are_those_of_the_base_and_of_the_export(base, tmp_path, capsys, lora):
    (data := tmp_path / "same.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n" * 5)
    arguments = job(base, tmp_path / "out", "--steps", 8, "--lr", 0.01, *lora, data=data)
    result = report(capsys, arguments)
    first, *_, last = result["held_out_loss"].values()
    assert first == pytest.approx(loss_by_transformers(base, CHAT), abs=1e-4)
    assert last == pytest.approx(loss_by_transformers(tmp_path / "out", CHAT), abs=1e-4)
    assert last < first - 0.2 and result["kernel"] == f"cpu-{best_variant()}"
    assert result["tokens_per_second"] > 0 and result["peak_memory_bytes"] > 2**20
    assert (result["trained"] < result["parameters"] / 10) == bool(lora)
    assert (
        main(
            [
                "export",
                str(tmp_path / ("out" if lora else "out/checkpoint")),
                str(tmp_path / "again"),
            ]
        )
        == 0
    )
    assert {*os.listdir(tmp_path / "again"), "checkpoint"} == {*os.listdir(tmp_path / "out")}


def test_it_fuses_unless_told_not_to_and_learns_the_same(base, tmp_path, capsys):
    settings = ["--steps", 3, "--lr", 0.003, "--accumulate", 2]
    fused = report(capsys, job(base, tmp_path / "fused", *settings))
    stock = report(capsys, job(base, tmp_path / "stock", *settings, "--no-fuse"))
    assert (fused["fused"], stock["fused"]) == (f"with cpu-{best_variant()} kernels", "no")
    assert fused["held_out_loss"] == pytest.approx(stock["held_out_loss"], abs=1e-4)


def test_a_killed_run_resumes_to_the_same_weights(base, tmp_path, capsys):
    settings = ["--steps", 16, "--lr", 0.003, "--save-every", 2, "--batch-size", 5]
    straight = report(capsys, job(base, tmp_path / "straight", *settings))
    sharded = job(base, out := tmp_path / "out", *settings, "--ranks", 2, "--stage", 3)
    command = [sys.executable, "-m", "ds_accel", *sharded]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        next(line for line in launcher.stdout if line.startswith("step     4"))
        launcher.send_signal(signal.SIGKILL)
    assert not (out / "model.safetensors").exists()
    assert main([*job(base, out, *settings, "--accumulate", 2), "--json"]) == 0
    output = capsys.readouterr()
    assert "resuming from step" in output.err and "from step 0" not in output.err
    assert json.loads(output.out)["held_out_loss"]["16"] == pytest.approx(
        straight["held_out_loss"]["16"], abs=1e-4
    )
    weights = (load_file(folder / "model.safetensors") for folder in (out, tmp_path / "straight"))
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)
    for change, message in [("--seed 1", "with --seed 0"), ("--lr 1", "raise --steps")]:
        assert main(job(base, out, *settings, *change.split())) == 1
        assert message in capsys.readouterr().err


def test_a_run_does_not_resume_on_other_weights(tmp_path, capsys):
    report(capsys, job(base := save_tiny_model(tmp_path / "base"), tmp_path / "out", "--steps", 1))
    tiny_llama(seed=1).save_pretrained(tmp_path / "other")
    (tmp_path / "other/model.safetensors").replace(base / "model.safetensors")
    assert main(job(base, tmp_path / "out", "--steps", 2)) == 1
    assert "the weights of --model have changed" in capsys.readouterr().err


def test_plain_text_texts_and_long_examples(base, tmp_path, capsys):
    (text := tmp_path / "book.txt").write_text("abcdefg\n" * 50)
    result = report(capsys, job(base, tmp_path / "a", "--max-length", 33, "--epochs", 1, data=text))
    assert "12 examples with 359 tokens to learn, and 2 held out" in result["data"]
    assert list(result["held_out_loss"])[-1] == "2"
    records = [{"text": "ab"}, {"text": "cd"}, {"text": "long" * 9}, {"messages": CHAT}]
    (array := tmp_path / "array.json").write_text(json.dumps(records, indent=1))
    assert main(job(base, tmp_path / "b", "--max-length", 9, "--steps", 1, data=array)) == 0
    assert "2 of 4 examples were cut to --max-length 9; 1 of them had" in capsys.readouterr().err


def learned_text(template, chat=CHAT):
    tokenizer = byte_tokenizer(template)
    example = examples.from_record(tokenizer, Record(1, messages=chat))
    return tokenizer.decode(example.tokens[example.learned])


def test_only_the_assistants_turns_are_learned():
    assert learned_text(TEMPLATE) == "Yes<end>Oui, café<end>"
    thinking = TEMPLATE.replace(
        "+ message['content']", "+ ('<t>' if loop.last else '') + message['content']"
    )
    assert learned_text(thinking + "<pad>") == "Yes<end>\nOui, café<end>\n<pad>"
    plain = "{% for m in messages %}{{ m.role + ': ' + m.content | trim + '\n' }}{% endfor %}"
    assert learned_text(plain) == "Yes\nOui, café\n"
    assert (
        learned_text(TEMPLATE, [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]) == "Oui, café<end>"
    )
    with pytest.raises(ValueError, match="ignores tool_calls"):
        learned_text(TEMPLATE, [CHAT[1], CHAT[2] | {"tool_calls": [{"name": "f"}]}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("form", ["\n{0}\n \n{1}\n\n", "\n[\n{0},\n\n{1}]\n"])
def test_records_read_the_same_however_they_were_saved(tmp_path, encoding, newline, form):
    lines = [json.dumps(r, ensure_ascii=False) for r in [{"messages": CHAT}, {"text": "a\u2028b"}]]
    (path := tmp_path / "data").write_text(form.format(*lines), encoding, newline=newline)
    first = 2 + ("[" in form)
    assert read_data(path) == [Record(first, messages=CHAT), Record(first + 2, text="a\u2028b")]


@pytest.mark.parametrize("in_array", [False, True])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b'{"text": "a" "b"}', "not JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a"}', 'has "prompt"'),
        (b'{"text": 3}', "must be a string"),
        (b'"text"', "must be an object"),
        (b'{"messages": "hi"}', "must be a list"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant's turn"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "role 'gpt'"),
        (b'{"messages": [{"role": "assistant"}]}', '"content" of message 1'),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "0 or 1"),
        (b'{"text": "a \\ud83d"}', "half of a character"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, record, message, in_array):
    form = b'[{"text": "a"},\n\n%b]' if in_array else b'{"text": "a"}\n\n%b\n'
    (path := tmp_path / "data.json").write_bytes(form % record)
    with pytest.raises(DsAccelError, match=f"line 3: .*{message}"):
        read_data(path)


def test_what_cannot_be_fine_tuned_gets_one_sentence(base, tmp_path, capsys):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    byte_tokenizer(None).save_pretrained(save_tiny_model(bare := tmp_path / "bare"))
    (bare / "chat_template.jinja").unlink()
    (save_tiny_model(empty := tmp_path / "empty") / "model.safetensors").unlink()
    (one := tmp_path / "one.jsonl").write_text('{"text": "a"}')
    out = tmp_path / "out"
    for arguments, message in [
        (job(tmp_path / "nowhere", out), "no such folder"),
        (job(tmp_path / "bert", out), "not a causal language model"),
        (job(bare, out), "line 1: the model has no chat template"),
        (job(empty, out), "has no model.safetensors"),
        (job(base, base), "the folder of --model"),
        (job(base, bare), "not from an earlier export of a whole model"),
        (job(base, out, "--max-length", 513), "limit of 512"),
        (job(base, out, data=one), "2 usable examples, and has 1"),
    ]:
        assert main(arguments) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert not out.exists()


@pytest.mark.soak
def test_the_readmes_job_with_a_kill(tmp_path):
    name, out = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "tuned"
    arguments = job(name, out, "--ranks", 2, "--stage", 3, "--dtype", "bf16", "--epochs", 6)
    arguments += ["--optimizer", "lean-adamw", "--lr", "3e-4"]
    command = [sys.executable, "-m", "ds_accel", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        next(line for line in launcher.stdout if line.startswith("step    20"))
        time.sleep(1)  # into the save
        launcher.send_signal(signal.SIGKILL)
    done = run_cli(*arguments, "--json")
    first, *_, last = json.loads(done.stdout)["held_out_loss"].values()
    assert "resuming from step" in done.stderr and last < first - 0.5
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    prompt = ["--chat", "--prompt", "How do I count the lines in report.txt?"]
    reply = run_cli("generate", "--model", out, "--quantize", "int8", *prompt).stdout
    assert reply.startswith("Run `wc -l report.txt`.")
