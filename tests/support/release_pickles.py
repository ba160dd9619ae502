"""Models and optimizers as release 0.2.0 pickled them, each with what it computed next.

Run under that release, `python -m support.release_pickles FOLDER` writes the fixtures again.
"""

import copy
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import ds_infer
import ds_train
from ds_accel import distributed
from ds_accel.optim import FusedAdamW

TOKENS = torch.tensor([[1, 5, 2, 7, 3]])


def small(family="llama", seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    config = AutoConfig.for_model(family, **sizes, num_local_experts=2, initializer_range=0.5)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def go_on(model, optimizer):
    if hasattr(model, "generate"):
        return model(TOKENS).logits.detach()
    for step in range(3):
        inputs = torch.arange(8.0).view(2, 4).add(step).sin()
        (result := model(inputs)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return result.detach().float()


def alone(kind, **options):
    return (model := nn.Linear(4, 3)), kind(
        model.parameters(), lr=0.1, max_grad_norm=0.5, **options
    )


def prepared(**options):
    return ds_train.prepare(nn.Linear(4, 3), lr=0.1, max_grad_norm=0.5, **options)


SUBJECTS = {
    "FusedAdamW": partial(alone, FusedAdamW),
    "CPUAdam": partial(alone, ds_train.CPUAdam),
    "LeanAdamW": partial(alone, ds_train.LeanAdamW),
    "CPULeanAdamW": partial(alone, ds_train.CPULeanAdamW),
    "prepared": partial(prepared, dtype=torch.bfloat16),
    "prepared with SGD": partial(prepared, optimizer=torch.optim.SGD, momentum=0.9),
    "fused": lambda: (ds_train.fuse(small("gemma3_text")), None),
    "accelerated": lambda: (ds_infer.accelerate(small()), None),
    "quantized": lambda: (ds_infer.accelerate(small("mixtral"), quantize="int4"), None),
}


def record(folder):
    distributed.init_process_group()
    for name, build in SUBJECTS.items():
        go_on(*(subject := build()))
        torch.save((subject, go_on(*copy.deepcopy(subject))), folder / f"{name}.pt")
    for format in ("int8", "int4"):
        model = ds_infer.accelerate(small("mixtral"), quantize=format)
        torch.save((model.state_dict(), go_on(model, None)), folder / f"{format} state.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
