"""LoRA on int8 and int4 weights, beside transformers in float64 on the decoded weights."""

import copy
import json
import pickle

import peft
import pytest
import torch
import torch.distributed as dist

import ds_models
import ds_train
from ds_accel import DsAccelError, ops
from ds_accel._cli import main
from ds_infer import Engine
from ds_models.formats import matrices
from support.finetuning import CHATS, job, refusal, report, write
from support.fusing import assert_matches, packed, plain, results, steps_of, together, unpacked
from support.language_models import FAMILIES, decoder, error, gpt2, words
from support.pretrained import byte_tokenizer, save_tiny_model
from support.quantized import FORMATS, pinned, with_weights_of
from support.ranks import run_ranks

EXPERTS = ["gate_up_proj", "down_proj"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data.jsonl", CHATS[:4])


def adapted(model, **options):
    """B starts at zero, which would hide A's gradient."""
    has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
    options = {"target_modules": "all-linear", "target_parameters": EXPERTS * has_experts} | options
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **options))
    for name, param in model.named_parameters():
        if "lora_B" in name:
            param.data.normal_(0, 0.05)
    return model.train()


def twins(family="llama", format="int4", fuses_first=True, lora=None, **options):
    (floats := gpt2(**options) if family == "gpt2" else decoder(family, **options)).save_pretrained(
        "base"
    )
    ours = ds_models.load("base", quantize=format)
    exact = adapted(with_weights_of(ours, floats), **lora or {}).double()
    ours = adapted(ds_train.fuse(ours) if fuses_first else ours, **lora or {})
    peft.set_peft_model_state_dict(
        ours, peft.get_peft_model_state_dict(exact, save_embedding_layers=False)
    )
    return ours if fuses_first else ds_train.fuse(ours), exact


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_each_family_has_the_gradients_of_its_stored_weights(family):
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"] * (family == "gpt2"), 0)
    ours, exact = twins(family, fuses_first=len(family) % 2, **dropouts)
    with pinned("reference"):  # which does not round, so that any other error shows
        assert "LinearCrossEntropy" in steps_of(ours(**plain()).loss)
        assert_matches(results(ours, packed()), results(exact, unpacked()), 1e-3)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["fp32", "bf16", "autocast"])
def test_integer_gradients_are_close_and_no_weight_is_decoded(format, mode, monkeypatch):
    ours, exact = twins(format=format)
    ours.to(torch.bfloat16 if mode == "bf16" else torch.float32)
    monkeypatch.setattr(matrices, "dequantize", None)
    kernel = ops.selected_kernel("linear_backward[int4]", "cpu", torch.float32)
    assert kernel.startswith("cpu-")
    with pinned(kernel), torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        found, output = results(ours, plain()), ours(**plain())
        assert "Projections" in steps_of(output.loss)
        assert error(output.logits.detach(), exact(**plain()).logits.detach()) < 0.08
    assert error(together(found), together(results(exact, plain()))) < 0.15


def test_an_input_is_saved_once_and_the_gated_activation_not_at_all():
    (ours, _), saved = twins(), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer = ours.base_model.model.model.layers[0]
        layer.mlp(torch.randn(1, 7, 42, requires_grad=True))
    assert sorted(t.shape[1] for t in saved.values() if len(t) == 7) == [3, 6, 42, 53, 53]


@pytest.mark.parametrize(
    "lora", [{"use_dora": True}, {"use_rslora": True}, {"target_modules": ["k_proj", "lm_head"]}]
)
@pytest.mark.filterwarnings("ignore")
def test_other_adapters(lora):
    ours, exact = twins(lora=lora)
    with pinned("reference"):
        assert_matches(results(ours, plain()), results(exact, plain()), 1e-3)


def _look(*_):
    pass


def test_what_users_do_to_a_peft_model():
    (ours, exact), seen = twins("qwen3_moe"), []
    with pinned("reference"):
        with ours.disable_adapter(), exact.disable_adapter():
            assert error(ours(words(2, 5)).logits, exact(words(2, 5)).logits) < 1e-4
        ours.base_model.model.model.layers[0].self_attn.q_proj.register_forward_hook(_look)
        for model in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours):
            model.base_model.model.activation_checkpointing_enable({"use_reentrant": False})
            assert_matches(results(model, plain()), results(exact, plain()), 1e-3)
        inner = ours.base_model.model.model.layers[1].self_attn.v_proj.lora_A["default"]
        inner.register_forward_hook(lambda *_: seen.append(1))
        before = ours(words(2, 5)).logits
        assert seen
        with pytest.raises(DsAccelError, match="export --merge"):
            ours.merge_and_unload()
        assert torch.equal(ours(words(2, 5)).logits, before)


def _train_at_each_stage(rank, folder):
    losses = {}
    for stage in (None, 0, 1, 2, 3):
        model, batch = adapted(ds_train.fuse(ds_models.load(folder, quantize="int4"))), plain(2, 9)
        if stage is None:
            optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
        else:
            model, optimizer = ds_train.prepare(model, stage, lr=0.01, weight_decay=0.01)
            batch = {name: rows[rank : rank + 1] for name, rows in batch.items()}
        with pinned("reference"):
            for _ in range(3):
                (loss := model(**batch).loss).backward()
                optimizer.step(), optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        losses[stage] = loss.item()
    return losses


def test_every_stage_trains_as_one_process_does(tmp_path):
    decoder("qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    for losses in run_ranks(_train_at_each_stage, 2, str(tmp_path / "base")):
        assert list(losses.values()) == pytest.approx([losses[None]] * 5, rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_5_moe_text", "gemma4_text", "lfm2"])
def test_the_engine_runs_an_export_unmerged_on_its_base(family):
    ours, exact = twins(family)
    ds_train.export("adapter", ours)
    prompts, settings = words(3, 6).tolist(), {"max_new_tokens": 4, "logprobs": 0, "temperature": 0}
    with pinned("reference"), ops.pin("linear", "reference"):
        engine = Engine("adapter", tokenizer=byte_tokenizer())
        (reply,) = engine.generate(prompts[:1], **settings)
    expected = exact(torch.tensor([prompts[0] + reply.tokens])).logits[0, 5:-1].log_softmax(1)
    found = torch.tensor([each.logprob for each in reply.logprobs])
    assert not engine.notes and error(found, expected.max(1).values) < 1e-3
    alone, batched = (
        Engine("adapter", tokenizer=byte_tokenizer()).generate(prompts[:n], **settings)[0]
        for n in (1, 3)
    )
    assert alone.logprobs == batched.logprobs


def test_the_commands_from_training_to_a_merged_model(capsys):
    save_tiny_model("base")
    arguments = job("base", "--lora", 4, "--eval-data", "data.jsonl", "--lr", 0.01, "--steps")
    first = report(capsys, [*arguments, "2", "--quantize", "int4"])
    assert "made with --quantize int4" in refusal(capsys, [*arguments, "4"])
    resumed = report(capsys, [*arguments, "4", "--quantize", "int4"])
    scores = report(capsys, ["evaluate", "--model", "out", "--data", "data.jsonl"])
    assert (
        first["weights"] == "int4" and resumed["held_out_loss"]["4"] < first["held_out_loss"]["2"]
    )
    assert scores["loss"] == pytest.approx(resumed["held_out_loss"]["4"], rel=1e-3)
    assert main(["generate", "--model", "out", "--prompt", "Hi", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["quantize"] == "int4"
    assert report(capsys, job("out", "--steps", 1, out="further"))["weights"] == "int4"

    assert main(["export", "--merge", "out", "merged"]) == 0
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("out").merge_and_unload()
    torch.testing.assert_close(ds_models.load("merged").state_dict(), theirs.state_dict())
    capsys.readouterr()
    assert "weights" not in report(capsys, [*arguments, "1", "--overwrite"])
    assert (
        Engine("out").dtype == torch.float32
        and not ds_models.pretrained.Pretrained("out").base_format
    )
    assert "needs --lora" in refusal(capsys, job("base", "--quantize", "int8", out="other"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "lora",
    [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["embed_tokens", "lm_head"]}],
)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_pefts_own_save_of_a_trained_head_opens_on_a_float_base(family, lora):
    ours, exact = twins(family, lora=lora, tie_word_embeddings=False)
    with pinned("reference"):
        assert_matches(results(ours, plain()), results(exact, plain()), 1e-3)
    ours.save_pretrained("adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert error(ds_models.load("adapter")(words(2, 5)).logits, theirs(words(2, 5)).logits) < 1e-4


def test_an_adapter_on_top_of_another_does_not_open_without_it():
    ds_train.export("first", twins()[0], byte_tokenizer())
    ds_train.export("second", second := adapted(ds_models.load("first")).eval())
    with pytest.raises(DsAccelError, match=r"on top of the adapter .*first"):
        ds_models.load("second")
    assert main(["export", "--merge", "first", "merged"]) == 0
    opened = ds_models.load("second", base="merged")
    assert error(opened(words(2, 5)).logits, second(words(2, 5)).logits) < 1e-4
