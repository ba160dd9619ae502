"""`ds-accel generate --quantize`, which reads and quantizes a layer at a time."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_accel._cli import main
from ds_infer import Engine, accelerate
from support.language_models import bloom, decoder, gpt2
from support.pretrained import WORDS, byte_tokenizer, save_tiny_model
from support.processes import missing, run_python
from support.ranks import run_program

PROMPT, SMOL = "ABC 123", "HuggingFaceTB/SmolLM2-135M-Instruct"


def ask(model, *more):
    return ["generate", "--model", str(model), "--prompt", PROMPT, "--quantize", "int4", *more]


def expected(folder):
    engine = Engine(AutoModelForCausalLM.from_pretrained(folder), "int4")
    ids = AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
    return engine.generate([ids], max_new_tokens=12)[0].tokens


def found(folder, capsys):
    capsys.readouterr()
    assert main(ask(folder, "--max-new-tokens", "12", "--json")) == 0
    return json.loads(capsys.readouterr().out)["new_tokens"]


def rewrite(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", ["phi3", "gemma3_text", "mixtral", "qwen3_moe", gpt2, bloom])
def test_it_gives_the_tokens_of_a_model_that_was_loaded_whole(tmp_path, capsys, threads, family):
    model = family() if callable(family) else decoder(family)
    model.resize_token_embeddings(WORDS + 5, mean_resizing=False)
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="30KB")
    byte_tokenizer().save_pretrained(tmp_path)
    assert found(tmp_path, capsys) == expected(tmp_path)


def test_a_stored_head_that_differs_from_a_tied_embedding_is_used(tmp_path, capsys, threads):
    before = expected(save_tiny_model(tmp_path))
    rewrite(tmp_path, lambda tensors: tensors.update({"lm_head.weight": torch.randn(WORDS, 24)}))
    assert found(tmp_path, capsys) == expected(tmp_path) != before


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"they lack {UP}"),
        (lambda tensors: tensors[UP].fill_(math.inf), f"{UP} has a weight of inf"),
        (lambda tensors: tensors.update({UP: tensors[UP][1:]}), f"{UP} has shape (36, 24)"),
        (lambda tensors: tensors.update({UP: tensors[UP].char()}), f"{UP} is torch.int8"),
    ],
)
def test_weights_that_cannot_be_used(tmp_path, capsys, threads, edit, message):
    rewrite(save_tiny_model(tmp_path), edit)
    assert main(ask(tmp_path)) == 1
    assert message in capsys.readouterr().err


def test_a_pretrained_model_answers_on_two_ranks_and_peaks_near_its_quantized_size():
    try:
        model = AutoModelForCausalLM.from_pretrained(SMOL)
        AutoTokenizer.from_pretrained(SMOL)  # the ranks download nothing
    except OSError:
        missing(SMOL)
    largest_layer = model.lm_head.weight.nbytes
    size = accelerate(model, quantize="int4").get_memory_footprint()
    question = ask(SMOL, "--chat", "--prompt", "What is the capital of France?", "--json")
    question += ["--max-new-tokens", "12"]
    report = json.loads(run_program(2, "ds-accel", *question, "--ranks", "2").stdout)
    assert "Paris" in report["text"] and report["ranks"] == 2
    # What the libraries and the tokenizer take is no part of the model.
    done = run_python(f"""
        import ds_infer._cli.generating, ds_infer._engine.model as loading
        import transformers.models.llama.modeling_llama
        from ds_accel._cli import main
        def read(field):
            return int(open("/proc/self/status").read().partition(field)[2].split()[1]) * 1024
        def noting_memory(*arguments, real=loading.load_merged, **options):
            global start
            start = read("VmRSS")
            return real(*arguments, **options)
        loading.load_merged = noting_memory
        main({question!r})
        print(read("VmHWM") - start)
    """)
    assert size < int(done.stdout.split()[-1]) < 1.3 * size + largest_layer
