"""huggingface.setup() and attach(), against the plain Trainer. Run as a script, it is a rank."""

import copy
import math
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

import ds_accel
import ds_models
import ds_train
from ds_accel import DsAccelError
from ds_accel.optim import FusedAdamW
from ds_train import huggingface
from support.fusing import FUSED_STEPS, steps_of
from support.pretrained import WORDS, byte_tokenizer, save_tiny_model, tiny_llama
from support.ranks import run_program

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
ARGUMENTS = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-2,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
SAVING = {"save_strategy": "steps", "save_steps": 2, "weight_decay": 0.5}
CASES = {
    "saving": SAVING,
    "accumulation": {"gradient_accumulation_steps": 3, "adam_beta2": 0.8, "adam_epsilon": 1e-3},
    "no clipping": {"max_grad_norm": 0, "adam_epsilon": 1e-2},
    "autocast": {"bf16": True},
    "lora": {"lora": True, "weight_decay": 0.5},
    "sft": {"sft": True, "bf16": False, "gradient_accumulation_steps": 2},
    "sft with lora and autocast": {"sft": True, "lora": True},
}


def lora():
    return LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)


def examples():
    tokens = torch.randint(3, WORDS, (24, 12), generator=torch.Generator().manual_seed(0)).tolist()
    masked = [[-100] * (index % 7) + row[index % 7 :] for index, row in enumerate(tokens)]
    return [
        {"input_ids": row, "labels": labels} for row, labels in zip(tokens, masked, strict=True)
    ]


def make(folder, model=None, sft=False, kind=Trainer, given=None, **arguments):
    model = tiny_llama() if model is None else model
    adapters = lora() if arguments.pop("lora", False) else None
    if sft:
        return SFTTrainer(
            model,
            SFTConfig(str(folder), **ARGUMENTS | arguments),
            train_dataset=Dataset.from_list(examples()),
            processing_class=byte_tokenizer(),
            peft_config=adapters,
        )
    model = get_peft_model(model, adapters) if adapters else model
    args = TrainingArguments(str(folder), **ARGUMENTS | arguments)
    return kind(model, args, train_dataset=examples(), **given or {})


def attached(folder, **arguments):
    trainer = make(folder, **arguments)
    huggingface.attach(trainer)
    return trainer


def weights_of(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def train(trainer, resume=None):
    with mock.patch("gc.collect"):  # accelerate's collections take longer than the training
        trainer.train(resume and str(resume))
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    log = {key: [step[key] for step in steps] for key in ("loss", "grad_norm", "learning_rate")}
    return {**log, "weights": weights_of(trainer.model)}


def assert_same(actual, expected, tolerance=1e-4):
    assert len(actual["loss"]) == ARGUMENTS["max_steps"]
    assert actual["learning_rate"] == expected["learning_rate"]
    assert actual["loss"] == pytest.approx(expected["loss"], rel=tolerance)
    assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=tolerance)
    assert (actual["weights"] - expected["weights"]).abs().mean() < tolerance / 100


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def train_plainly(folder):
    results = {
        name: train(make(folder / "plain", use_cpu=True, **case)) for name, case in CASES.items()
    }
    forget_accelerate()
    return results


def train_with_us(folder):
    huggingface.setup()
    results = {}
    with mock.patch.object(Accelerator, "clip_grad_norm_", side_effect=AssertionError):
        for name, case in CASES.items():
            trainer = attached(folder / "ours", **case)
            results[name] = train(trainer)
            assert type(trainer.optimizer.optimizer) is FusedAdamW
        results["use_cpu"] = train(attached(folder / "again", use_cpu=True, **SAVING))
        for source in ("ours", "plain"):
            trainer = attached(folder / "again", **SAVING)
            results[f"from {source}"] = train(trainer, folder / source / "checkpoint-2")
    results["to plain"] = train(make(folder / "again", **SAVING), folder / "ours/checkpoint-2")
    return results


def assert_all_same(ours, plain):
    assert min(plain["saving"]["grad_norm"]) > 1  # so every step is clipped
    for name in CASES:
        assert_same(ours[name], plain[name], 2e-2 if "autocast" in name else 1e-4)
    for name in ("use_cpu", "from ours", "from plain", "to plain"):
        assert_same(ours[name], plain["saving"])
    assert torch.equal(ours["from ours"]["weights"], ours["saving"]["weights"])


def poison(trainer, step):
    def spoil(grad):
        return grad * math.inf if trainer.state.global_step + 1 == step else grad

    trainer.model.model.norm.weight.register_hook(spoil)


def be_a_rank(folder):
    rank = int(os.environ["RANK"])
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=2
    )
    plain = train_plainly(folder)
    dist.destroy_process_group()
    ours = train_with_us(folder)
    assert dist.get_backend() == "ds_shm"

    trainer = attached(folder)
    if rank == 1:
        poison(trainer, 2)
    ours["poisoned"] = train(trainer)
    assert [entry.get("skipped_steps") for entry in trainer.state.log_history[:3]] == [
        None,
        1,
        None,
    ]

    with pytest.raises(DsAccelError, match="ddp_backend='gloo' cannot apply"):
        make(folder, ddp_backend="gloo")
    make(folder, ddp_timeout=500)
    assert dist.group.WORLD.sequencer.timeout.total_seconds() == 500
    with pytest.raises(DsAccelError, match="does not work with FSDP"):
        attached(folder, fsdp=True)
    with mock.patch.dict(os.environ), pytest.raises(DsAccelError, match="would train apart"):
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        make(folder)
    (folder / f"{rank}.result").write_bytes(pickle.dumps((ours, plain)))


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface, "_is_set_up", False)
    monkeypatch.setattr(TrainingArguments, "__post_init__", TrainingArguments.__post_init__)
    had_group = dist.is_initialized()
    forget_accelerate()
    yield
    forget_accelerate()
    if dist.is_initialized() and not had_group:
        dist.destroy_process_group()


def test_one_process_trains_and_resumes_as_the_plain_trainer_does(tmp_path):
    plain = train_plainly(tmp_path)
    assert_all_same(train_with_us(tmp_path), plain)


def test_two_ranks_train_and_resume_as_the_plain_trainer_does(tmp_path):
    run_program(2, __file__, tmp_path)
    first, second = (pickle.loads((tmp_path / f"{rank}.result").read_bytes()) for rank in (0, 1))
    assert_all_same(*first)
    for name, result in first[0].items():
        assert torch.equal(result["weights"], second[0][name]["weights"]), name


def test_lean_adamw_follows_adamw_and_resumes_bit_exactly(tmp_path):
    def lean(folder):
        trainer = make(folder, tiny_llama().bfloat16(), **SAVING)
        huggingface.attach(trainer, ds_train.LeanAdamW)
        return trainer

    huggingface.setup()
    trainer = lean(tmp_path / "first")
    straight = train(trainer)
    assert "remainder" in trainer.optimizer.state[trainer.model.lm_head.weight]
    plain = train(attached(tmp_path / "plain", model=tiny_llama().bfloat16(), **SAVING))
    assert_same(straight, plain, 2e-2)
    resumed = train(lean(tmp_path / "second"), tmp_path / "first/checkpoint-2")
    assert torch.equal(resumed["weights"], straight["weights"])


def test_an_8_bit_adamw_becomes_ours_and_a_resume_without_attach_is_explained(tmp_path):
    huggingface.setup()
    train(trainer := attached(tmp_path, optim="adamw_8bit", **SAVING))
    assert type(trainer.optimizer.optimizer) is ds_train.LeanAdamW
    with pytest.raises(DsAccelError, match=r"8-bit state.*attach\(trainer\)"):
        train(make(tmp_path, **SAVING), tmp_path / "checkpoint-2")


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_trains_an_adapter_without_decoding_its_quantized_base(tmp_path, method, monkeypatch):
    huggingface.setup()
    pairs = [{"prompt": "Say a", "chosen": " aaa", "rejected": " b"}] * 2
    settings = {"max_steps": 6, "learning_rate": 0.02, "logging_steps": 1, "report_to": []}
    trainer = getattr(trl, f"{method}Trainer")(
        ds_models.load(save_tiny_model(tmp_path / "base"), quantize="int8"),
        args=getattr(trl, f"{method}Config")(tmp_path, **settings),
        train_dataset=Dataset.from_list(pairs if method == "DPO" else [{"text": "aaa"}] * 2),
        processing_class=byte_tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    monkeypatch.setattr("ds_models.formats.matrices.dequantize", None)
    huggingface.attach(trainer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.97 * losses[0]
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6").peft_config


@pytest.mark.parametrize("method", ["DPO", "KTO", "GRPO", "precomputed DPO"])
def test_a_policy_and_its_reference_agree_until_it_is_trained(tmp_path, method):
    huggingface.setup()
    save_tiny_model(tmp_path / "base", hidden_size=64, initializer_range=0.3)
    texts = ["".join(chr(97 + (n + i * i) % 26) for i in range(120)) for n in range(4)]
    rows = [{"prompt": "Go: ", "chosen": text, "rejected": text[::-1].upper()} for text in texts]
    settings, given = ARGUMENTS | {"learning_rate": 0.0, "max_steps": 2}, {}
    if method == "GRPO":
        settings |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 24}
        given["reward_funcs"] = lambda completions, **_: [float(len(c)) for c in completions]
    elif method == "precomputed DPO":
        settings["precompute_ref_log_probs"] = True
    name = method.split()[-1]
    args = getattr(trl, f"{name}Config")(str(tmp_path), **settings)
    kind, data = getattr(trl, f"{name}Trainer"), Dataset.from_list(rows)
    huggingface.attach(
        trainer := kind(str(tmp_path / "base"), args=args, train_dataset=data, **given)
    )
    assert ("forward" in vars(trainer.model.model.norm)) == (method == name)
    with mock.patch("gc.collect"):
        trainer.train()
    keys = ["kl"] if method == "GRPO" else ["rewards/chosen", "rewards/rejected"]
    found = [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]
    assert found and max(map(abs, found)) < (1e-7 if method == "GRPO" else 2e-3)


@pytest.mark.parametrize("max_grad_norm", [0, 0.5])
def test_another_optimizer_matches_the_plain_trainer_and_resumes(tmp_path, max_grad_norm):
    huggingface.setup()
    arguments = {**SAVING, "max_grad_norm": max_grad_norm}
    given = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 1e-2, "momentum": 0.9})}
    expected = train(make(tmp_path / "plain", given=given, **arguments))
    for resume in (None, tmp_path / "plain/checkpoint-2"):
        trainer = make(tmp_path, **arguments)
        huggingface.attach(trainer, torch.optim.SGD, momentum=0.9)
        assert_same(train(trainer, resume), expected)


def test_each_model_from_model_init_gets_a_new_optimizer(tmp_path):
    huggingface.setup()
    args = TrainingArguments(str(tmp_path), **ARGUMENTS)
    given = {"train_dataset": examples(), "model_init": lambda: tiny_llama()}
    expected, trainer = train(Trainer(None, args, **given)), Trainer(None, args, **given)
    huggingface.attach(trainer)
    for _ in range(2):
        assert_same(train(trainer), expected)
        assert is_fused(trainer.model)


def is_fused(model):
    ids = torch.arange(3, 9)[None]
    return steps_of(model(ids, labels=ids).loss) >= FUSED_STEPS


@pytest.mark.parametrize("fuse", [False, True])
def test_attach_fuses_and_says_so_unless_told_not_to(tmp_path, capsys, fuse):
    huggingface.setup()
    trainer = make(tmp_path, bf16=True)
    huggingface.attach(trainer, fuse=fuse)
    assert ("the model is fused" in capsys.readouterr().err) == fuse
    with mock.patch("ds_train._fuse.logits.LazyLogits._tensor", side_effect=AssertionError):
        train(trainer)
    assert is_fused(trainer.model) == fuse
    assert len(trainer.predict(examples()).predictions) == len(examples())


@pytest.mark.parametrize("optimizer", [None, torch.optim.SGD])
def test_a_non_finite_step_is_skipped_and_reported(tmp_path, optimizer):
    weights, reported = [], []

    class Watcher(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            weights.append(weights_of(model))

        def on_log(self, *_, logs, **__):
            reported.append(logs.get("skipped_steps"))

    huggingface.setup()
    trainer = make(tmp_path, max_grad_norm=0, given={"callbacks": [Watcher()]})
    huggingface.attach(trainer, optimizer)
    poison(trainer, 3)
    with pytest.warns(RuntimeWarning, match="step 3 was skipped"):
        norms = train(trainer)["grad_norm"]
    assert list(map(math.isfinite, norms)) == [True, True, False, True]
    assert reported == [None, None, 1, None, None]
    assert trainer.state.log_history[2]["skipped_steps"] == 1
    assert torch.equal(weights[2], weights[1])
    assert weights[3].isfinite().all() and not torch.equal(weights[3], weights[2])


def test_setup_only_ever_switches_speed_ups_on():
    kind = type(ds_accel.get_accelerator())
    with mock.patch.object(kind, "fast_bf16") as bf16, mock.patch.object(kind, "fast_fp32") as fp32:
        huggingface.setup(fast_fp32=False)
        huggingface.setup(fast_bf16=False)
    assert bf16.call_args_list == fp32.call_args_list == [mock.call()]


def test_a_late_or_missing_setup_is_refused(tmp_path):
    trainer = make(tmp_path, use_cpu=True)
    with pytest.raises(DsAccelError, match="came too late"):
        huggingface.setup()
    assert "ACCELERATE_USE_CPU" not in os.environ
    with pytest.raises(DsAccelError, match=r"call huggingface\.setup\(\) first"):
        huggingface.attach(trainer)


def test_another_device_than_ours_is_refused(tmp_path, monkeypatch):
    huggingface.setup()
    monkeypatch.setattr(ds_accel, "get_accelerator", lambda: mock.Mock(device_type="cuda"))
    with pytest.raises(DsAccelError, match=r"would use cpu.*DS_ACCEL_DEVICE"):
        make(tmp_path, use_cpu=True)


class OwnOptimizer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters())


SPARE = torch.optim.SGD([torch.zeros(1)])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"optim": "adafactor"}, {}, "would replace optim='adafactor'"),
        ({"optim_args": "a=1"}, {}, "would ignore optim_args="),
        ({"given": {"optimizers": (SPARE, None)}}, {}, "already has an optimizer"),
        ({"given": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}}, {}, "already has an opt"),
        ({"given": {"optimizers": (None, mock.Mock())}}, {}, "already has a scheduler"),
        ({"kind": OwnOptimizer}, {}, "OwnOptimizer has its own create_optimizer"),
        ({}, {"lr": 1.0}, "TrainingArguments has learning_rate"),
        ({}, {"weight_decay": 1.0}, "TrainingArguments has weight_decay"),
        ({}, {"max_grad_norm": 1.0}, "TrainingArguments has max_grad_norm"),
        ({"adam_epsilon": 0.1}, {"eps": 1.0}, "TrainingArguments has adam_epsilon"),
        ({"adam_beta1": 0.5}, {"optimizer": torch.optim.SGD}, "cannot make .* lr, betas"),
        ({}, {"momentun": 0.9}, "cannot make .*momentun"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_before_any_change(
    tmp_path, arguments, options, message
):
    huggingface.setup()
    trainer = make(tmp_path, **arguments)
    before, callbacks = dict(vars(trainer)), list(trainer.callback_handler.callbacks)
    with pytest.raises(DsAccelError, match=message):
        huggingface.attach(trainer, **options)
    assert vars(trainer) == before
    assert trainer.callback_handler.callbacks == callbacks


def test_deepspeed_is_refused(tmp_path):
    huggingface.setup()
    trainer = make(tmp_path)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(DsAccelError, match="does not work with DeepSpeed"):
        huggingface.attach(trainer)


@pytest.mark.parametrize("name", ["_clip_grad_norm", "_get_grad_norm"])
def test_a_transformers_without_the_private_methods_is_refused(tmp_path, monkeypatch, name):
    huggingface.setup()
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(DsAccelError, match=f"has no {name}"):
        attached(tmp_path)


def test_attaching_twice_or_replacing_the_optimizer_is_refused(tmp_path):
    huggingface.setup()
    trainer = attached(tmp_path)
    with pytest.raises(DsAccelError, match="already attached"):
        huggingface.attach(trainer)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    with pytest.raises(DsAccelError, match="replaced after attach"):
        trainer.train()


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("stage", range(4))
def test_a_prepared_model_is_refused(tmp_path, stage, has_lora):
    model = get_peft_model(tiny_llama(), lora()) if has_lora else tiny_llama()
    prepared, _ = ds_train.prepare(model, stage=stage)
    for given in (prepared, model, torch.compile(prepared, backend="eager")):
        for sft in (False, True):
            with pytest.raises(DsAccelError, match=r"leave out prepare\(\).*attach\(trainer\)"):
                make(tmp_path, given, sft=sft, use_cpu=True, bf16=False)
        with pytest.raises(DsAccelError, match="give accelerate the plain model"):
            Accelerator(cpu=True).prepare(given)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_prepared_model_is_refused_when_trl_adds_the_adapters(tmp_path, stage):
    prepared, _ = ds_train.prepare(tiny_llama(), stage=stage)
    with pytest.raises(DsAccelError, match=r"leave out prepare\(\)"):
        make(tmp_path, prepared, sft=True, lora=True, use_cpu=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_wrapper_is_refused_and_a_copy_of_its_module_trains(tmp_path, duplicate):
    expected = train(make(tmp_path, use_cpu=True))
    prepared, _ = ds_train.prepare(tiny_llama(), stage=1)
    with pytest.raises(DsAccelError, match=r"leave out prepare\(\)"):
        make(tmp_path, duplicate(prepared), use_cpu=True)
    assert_same(train(make(tmp_path, duplicate(prepared.module), use_cpu=True)), expected)


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1]))
