"""llama.cpp's own converter takes a merged export. `make soak` installs both."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ds_accel._cli import main
from ds_infer import Engine

CONVERTER = Path(sys.prefix, "llama-source", "convert_hf_to_gguf.py")
TICKETS = Path(__file__).parents[2] / "examples/tickets.csv"


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_merged_export_gives_the_same_greedy_reply(tmp_path, monkeypatch):
    from llama_cpp import Llama

    monkeypatch.chdir(tmp_path)
    model, data = "HuggingFaceTB/SmolLM2-135M-Instruct", str(TICKETS)
    tuning = ["--lora", "16", "--quantize", "int8", "--steps", "12", "--lr", "1e-3"]
    assert main(["finetune", "--model", model, "--data", data, "--out", "adapter", *tuning]) == 0
    assert main(["export", "--merge", "adapter", "merged"]) == 0
    subprocess.run([sys.executable, CONVERTER, "merged", "--outfile", "merged.gguf"], check=True)

    chat = [{"role": "user", "content": "I was charged twice for my order."}]
    (ours,) = Engine("merged", dtype=torch.float32).generate([chat], temperature=0)
    theirs = Llama("merged.gguf", verbose=False).create_chat_completion(chat, temperature=0)
    assert ours.text.startswith("team:") and theirs["choices"][0]["message"]["content"] == ours.text
