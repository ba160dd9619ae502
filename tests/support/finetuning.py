"""Running `finetune` in the test's own process and folder, and an oracle for its losses."""

import json

import torch
import transformers

from ds_accel._cli import main
from support.pretrained import byte_tokenizer

CHATS = [
    {
        "messages": [
            {"role": ("user", "assistant")[turn % 2], "content": f"It is café{'.' * n * turn}"}
            for turn in range(2 + n % 2 * 2)
        ]
    }
    for n in range(10)
]


def write(name, records):
    with open(name, "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return name


def job(model, *more, data="data.jsonl", out="out"):
    return list(map(str, ["finetune", "--model", model, "--data", data, "--out", out, *more]))


def report(capsys, arguments):
    capsys.readouterr()
    assert main([*arguments, "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def refusal(capsys, arguments):
    assert main(arguments) == 1
    return capsys.readouterr().err.splitlines()[-1]


def loss_by_transformers(model, records):
    """With the accuracy. Each chat runs alone, and its answers are found by counting bytes."""
    if not isinstance(model, torch.nn.Module):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    tokenizer, logits, targets = byte_tokenizer(), [], []
    for record in records:
        tokens, counts = [], []
        for message in record["messages"]:
            head = tokenizer(f"<start>{message['role']}\n").input_ids
            body = tokenizer(f"{message['content']}<end>").input_ids
            tokens += head + body + tokenizer("\n").input_ids
            counts += [False] * len(head) + [message["role"] == "assistant"] * len(body) + [False]
        tokens, counts = torch.tensor(tokens), torch.tensor(counts)
        logits.append(model(input_ids=tokens[None]).logits[0, :-1][counts[1:]])
        targets.append(tokens[counts])
    logits, targets = torch.cat(logits), torch.cat(targets)
    accuracy = (logits.argmax(1) == targets).float().mean().item()
    return torch.nn.functional.cross_entropy(logits, targets), accuracy
