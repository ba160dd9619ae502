"""The examples of docs/integrations.md, and its stated limits. As a script, it is a rank."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ds_accel
import ds_train
from ds_accel import DsAccelError
from ds_accel.optim import FusedAdamW
from support.manual import MODEL, blocks, example
from support.pretrained import save_tiny_model
from support.processes import ROOT, missing, run
from support.ranks import run_program

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONPATH": str(ROOT / "tests"),
}


def read_examples():
    page = "docs/integrations.md"
    return {block.heading: example(page, block.heading) for block in blocks(page, "python")}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_ranks_agree(model):
    if dist.is_initialized():
        assert dist.get_backend() == "ds_shm"
        for param in model.parameters():
            ours = whole(param.detach())
            first = ours.clone()
            dist.broadcast(first, 0)
            assert torch.equal(ours, first)


def assert_stepped(optimizer, steps):
    assert type(optimizer) is FusedAdamW
    assert {int(whole(state["step"])) for state in optimizer.state.values()} == {steps}


def check_trainer(trainer, **_):
    losses = [entry["loss"] for entry in trainer.state.log_history[:4]]
    assert losses[-1] < losses[0]
    assert trainer.args.world_size == int(os.environ.get("WORLD_SIZE", 1))
    assert_stepped(trainer.optimizer.optimizer, 4)
    assert_ranks_agree(trainer.model)


def check_accelerate(model, optimizer, **_):
    assert_stepped(optimizer.optimizer, 8 // int(os.environ.get("WORLD_SIZE", 1)))
    assert_ranks_agree(model)


def check_lightning(lightning, model, trainer, ranks, **_):
    assert_stepped(trainer.optimizers[0], 8 // ranks)
    assert_ranks_agree(model)

    def fit(model, **options):
        strategy = "ddp" if ranks > 1 else "auto"
        options |= {"devices": ranks, "strategy": strategy, "logger": False, "max_steps": 1}
        batches = torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=8)
        lightning.Trainer(accelerator="cpu", **options).fit(model, batches)

    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit(type(model)(), precision="bf16-mixed", gradient_clip_val=1.0)
    for stage in range(4):
        plain = type(model)()
        prepared, _ = ds_train.prepare(plain, stage=stage)
        with pytest.raises(DsAccelError, match=r"leave out prepare\(\).*configure_optimizers"):
            fit(plain)
        if stage < 2:
            with pytest.raises(TypeError, match="must be a `LightningModule`"):
                fit(prepared)


def check_peft(model, optimizer, name, batch, **_):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    assert_stepped(optimizer, 4)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    with torch.no_grad():
        before = base(**batch).logits
        exported = PeftModel.from_pretrained(base, "adapter", autocast_adapter_dtype=False)
        trained = model(**batch).logits
        assert not torch.equal(trained, before)
        torch.testing.assert_close(exported(**batch).logits, trained)
        for param in optimizer.param_groups[0]["params"]:
            param.zero_()
        ds_train.load_checkpoint("checkpoint", model, optimizer)
        assert torch.equal(model(**batch).logits, trained)


def check_compile(model, optimizer, **_):
    from torch._dynamo.utils import counters

    assert counters["stats"]["unique_graphs"] > 0
    assert_stepped(optimizer, 4)
    block = type(model[0])

    def train(stage, what):
        torch._dynamo.reset()
        counters.clear()
        torch.manual_seed(dist.get_rank())
        model = torch.nn.Sequential(block(16, 16), block(16, 16))
        for part in {"blocks": model, "model": [model]}.get(what, []):
            part.compile(backend="eager")
        model, optimizer = ds_train.prepare(model, stage=stage, lr=1e-2)
        for _ in range(2):
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert (counters["stats"]["unique_graphs"] > 0) == (what is not None)
        return [whole(param.detach()) for param in model.parameters()]

    expected = train(0, None)
    for stage in range(4):
        for what in ("blocks", "model"):
            torch.testing.assert_close(train(stage, what), expected)


CHECKS = {
    "Trainer": check_trainer,
    "TRL": check_trainer,
    "accelerate": check_accelerate,
    "Lightning": check_lightning,
    "peft": check_peft,
    "torch.compile": check_compile,
}


def be_a_rank(model, *titles):
    from accelerate.state import AcceleratorState

    if model != MODEL:
        ds_accel.get_accelerator().set_compile_backend("aot_eager")
    examples = read_examples()
    for title in titles:
        script = Path(f"example-{os.getpid()}.py")
        script.write_text(examples[title].replace(MODEL, model))
        with mock.patch("gc.collect"):  # the trainers' collections take longer than the training
            CHECKS[title](**runpy.run_path(str(script), run_name="example"))
        AcceleratorState._reset_state(reset_partial_state=True)  # as between two programs
        Path(f"{title}.{os.environ.get('RANK', 0)}.done").touch()


def test_the_examples_train_on_two_ranks(tmp_path):
    assert read_examples().keys() == CHECKS.keys()
    model = save_tiny_model(tmp_path / "model")
    run_program(2, __file__, model, *CHECKS, cwd=tmp_path, **ENVIRONMENT)
    assert len(list(tmp_path.glob("*.done"))) == 2 * len(CHECKS)


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("title", CHECKS)
def test_an_example_as_written(tmp_path, title, ranks):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str):
        missing(f"{MODEL} in the hub's cache")
    launcher = ["-m", "ds_accel", "launch", "-n", ranks] if ranks > 1 else []
    run([sys.executable, *launcher, __file__, MODEL, title], cwd=tmp_path, **ENVIRONMENT)
    assert len(list(tmp_path.glob("*.done"))) == ranks


if __name__ == "__main__":
    be_a_rank(*sys.argv[1:])
