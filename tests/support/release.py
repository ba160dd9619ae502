"""What release 0.1.0 computed, as tests/fixtures/release-0.1.0 records it.

Run under that release, `python -m support.release FOLDER` writes the fixtures again.
"""

import contextlib
import json
import pickle
import sys
import zlib
from pathlib import Path

import torch

import ds_train
from ds_accel import ops
from ds_accel.optim import FusedAdam, FusedAdamW

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def values(*shape, seed, dtype=torch.float32):
    """The same bits under every torch, which random numbers are not."""
    counts = torch.arange(torch.Size(shape).numel()) + 977 * seed
    return ((counts * counts * 7919 % 65521 - 32760) / 16384).view(shape).to(dtype)


def checksum(tensors):
    data = (t.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for t in tensors)
    return zlib.crc32(b"".join(data))


def new_optimizer(kind, dtype, **options):
    shapes = [(5,), (3, 11), (0,), (130,)]
    params = [values(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)]
    params[1] = params[1].t()
    params.append(values(14, seed=9)[::2])
    groups = [{"params": params[:2]}, {"params": params[2:], "amsgrad": True, "lr": 0.02}]
    return kind(groups, lr=0.01, weight_decay=0.1, **options)


def advance(optimizer, steps):
    """Parameters take turns at having no gradient. Returns the checksum of all that is kept."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        for index, param in enumerate(params):
            grad = values(*param.shape, seed=10 * step + index, dtype=param.dtype)
            param.grad = None if index == step % 7 else grad
        optimizer.step()
    state = [value for param in params for _, value in sorted(optimizer.state[param].items())]
    return checksum([*params, *state])


def optimizers():
    return {
        "FusedAdam": new_optimizer(FusedAdam, torch.float32),
        "FusedAdamW": new_optimizer(FusedAdamW, torch.bfloat16, max_grad_norm=1.0),
        "CPUAdam": new_optimizer(ds_train.CPUAdam, torch.float16, bucket_size=7, maximize=True),
    }


def op_results(dtype):
    def floats(*shape, seed):
        return values(*shape, seed=seed, dtype=dtype)

    x, residual = floats(2, 3, 70, seed=1), values(2, 3, 70, seed=2)
    weight, bias, shift = floats(3, 70, seed=3)
    error = values(420, seed=8)
    bits, scale = ops.compress_signs(x.flatten(), error)
    columns = [floats(70, seed=9), floats(70, seed=10), values(70, seed=11), residual[0, 0].abs()]
    ops.bare_adam(ops.BareAdamTensors(*([t] for t in columns)), ops.AdamConfig(lr=0.1), 3)
    return {
        "layer_norm": [ops.layer_norm(residual, weight, bias)],
        "add_layer_norm": ops.add_layer_norm(x, shift, residual, weight, bias),
        "bias_gelu": [ops.bias_gelu(x, bias)],
        "linear": [ops.linear(x, floats(25, 70, seed=12))],
        "packbits": [ops.packbits(x)],
        "unpackbits": [ops.unpackbits(bits, 419, dtype)],
        "compress_signs": [bits, scale, error],
        "average_signs": [ops.average_signs(bits[None], scale[None], torch.empty_like(bias))],
        "bare_adam": columns,
    }


@contextlib.contextmanager
def on_baseline_kernels():
    """They run on every processor."""
    with contextlib.ExitStack() as stack:
        for op in ["adam", *op_results(torch.float32)]:
            stack.enter_context(ops.pin(op, "cpu-baseline"))
        yield


def op_checksums():
    return {
        f"{op} {dtype}": checksum(tensors)
        for dtype in DTYPES
        for op, tensors in op_results(dtype).items()
    }


def record(folder):
    with on_baseline_kernels():
        started = optimizers()
        for optimizer in started.values():
            advance(optimizer, range(4))
        settings = ops.AdamConfig(lr=0.5), ops.AdamScalars(*range(10)), ops.PlannedAdam()
        (folder / "optimizers.pickle").write_bytes(pickle.dumps((started, settings)))
        facts = {
            "ops": op_checksums(),
            "optimizers": {name: advance(each, range(4, 9)) for name, each in started.items()},
        }
    for name, fact in facts.items():
        entries = fact.items() if isinstance(fact, dict) else fact
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in entries))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
