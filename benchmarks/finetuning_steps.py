"""The step of each contender in finetuning.py."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama  # noqa: F401  # not to count as model memory

import ds_accel
import ds_models
from ds_accel.optim import FusedAdamW
from ds_train import LeanAdamW, fuse, prepare
from ds_train._fuse.linear_cross_entropy import LinearCrossEntropy

Step = Callable[[], None]
LR = 1e-5


def build(name: str, options: argparse.Namespace) -> Step:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(int(os.environ["RANK"]))
    accelerator = ds_accel.get_accelerator()
    accelerator.set_device(int(os.environ["LOCAL_RANK"]) % accelerator.device_count())
    is_narrow = name in (
        "compiled",
        "bf16",
        "peft",
        "ds-accel",
        "ds-accel-matmul",
        "ds-accel-adamw",
    )
    format = name.removeprefix("ds-accel-") if name.startswith("ds-accel-int") else None
    if name in ("products", "qlora") or format:  # in the faster dtype
        is_narrow = torch.bfloat16 in accelerator.native_dtypes()
    dtype, device = torch.bfloat16 if is_narrow else torch.float32, accelerator.device()
    if format:
        model = ds_models.load(options.model, dtype, format)
    else:
        more = {"quantization_config": nf4(dtype)} if name == "qlora" else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=dtype, **more
        )
    model.to(device).train()
    ids = torch.randint(model.config.vocab_size, (options.batch, options.length), device=device)
    if options.loss_alone:
        return loss_alone(name, model.lm_head.weight, ids.flatten(), options.chunked)
    if options.lora:
        config = peft.LoraConfig(r=options.lora, target_modules="all-linear")
        is_stock = name in ("peft", "qlora")  # peft's default is an fp32 adapter
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=is_stock)
    if name == "products":
        return products(model, ids.numel())
    if name.startswith("ds-accel"):
        fuse(model, matmul="int8" if name == "ds-accel-matmul" else None)
    if options.no_optimizer:
        return passes(model, ids)
    if name.startswith("ds-accel"):
        kind = LeanAdamW if name in ("ds-accel", "ds-accel-matmul") else FusedAdamW
        return ours(model, ids, kind, options.stage)
    return stock(name, model, ids, options.ranks)


def nf4(dtype: torch.dtype) -> transformers.BitsAndBytesConfig:
    """As in the QLoRA paper."""
    settings = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
    named = {f"bnb_4bit_{name}": value for name, value in settings.items()}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **named)


def passes(model: nn.Module, ids: torch.Tensor) -> Step:
    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def ours(model: nn.Module, ids: torch.Tensor, kind: type, stage: int) -> Step:
    model, optimizer = prepare(model, stage, optimizer=kind, lr=LR, max_grad_norm=1.0)

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def stock(name: str, model: nn.Module, ids: torch.Tensor, ranks: int) -> Step:
    for module in model.modules():
        if name == "compiled" and type(module).__name__.endswith("DecoderLayer"):
            module.compile()
    if ranks > 1:
        dist.init_process_group("gloo" if ids.is_cpu else None)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=LR, fused=True)

    def step() -> None:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=name == "autocast"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def products(model: nn.Module, tokens: int) -> Step:
    """Each linear layer's forward product and those of its gradients, into buffers made once."""
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    buffers = {
        (outputs, inputs): [
            weights[0].new_empty(shape).normal_()
            for shape in [(tokens, inputs), (tokens, outputs)] * 2 + [(outputs, inputs)]
        ]
        for outputs, inputs in {weight.shape for weight in weights}
    }

    @torch.no_grad()
    def step() -> None:
        for weight in weights:
            x, grad, grad_x, out, grad_weight = buffers[weight.shape]
            torch.mm(x, weight.T, out=out)
            torch.mm(grad, weight, out=grad_x)
            if weight.requires_grad:
                torch.mm(grad.T, x, out=grad_weight)

    return step


def loss_alone(name: str, weight: nn.Parameter, labels: torch.Tensor, is_chunked: bool) -> Step:
    hidden = weight.new_empty(len(labels), weight.shape[1]).normal_().requires_grad_()
    if name.startswith("ds-accel"):
        ds_accel.get_accelerator().fast_bf16()
        ds_accel.get_accelerator().cache_memory()

    def step() -> None:
        if name.startswith("ds-accel"):
            loss = LinearCrossEntropy.apply(hidden, weight, labels, -100, 0.0).mean()
        else:
            chunked = nn.LinearCrossEntropyOptions() if is_chunked else None
            with torch.autocast(weight.device.type, torch.bfloat16, enabled=name == "autocast"):
                loss = functional.linear_cross_entropy(hidden, weight, labels, options=chunked)
        loss.backward()
        hidden.grad = weight.grad = None

    return step
