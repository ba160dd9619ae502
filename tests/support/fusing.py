"""Comparing a fused model's loss and gradients with transformers' own, in float64."""

import contextlib
import copy

import torch
from torch.nn.utils.rnn import pad_sequence

import ds_train
from ds_accel import ops
from support.language_models import FAMILIES, decoder, error, words

FUSABLE = tuple(FAMILIES)
TRAINING_OPS = (
    *("add_rms_norm", "rms_norm_backward", "rotate_heads", "gated_activation", "gated_backward"),
    *("cross_entropy_forward", "cross_entropy_backward"),
    *("causal_conv", "causal_conv_backward", "gated_delta_rule", "gated_delta_rule_backward"),
)
VARLEN_OPS = ("varlen_attention_forward", "varlen_attention_backward")
ATTENTION_OPS = ("attention_forward", "attention_backward", *VARLEN_OPS)


@contextlib.contextmanager
def pinned(kernel, names=(*TRAINING_OPS, *ATTENTION_OPS), **options):
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(ops.pin(name, kernel, **options))
        yield


def twins(family="llama", dtype=torch.float32, **options):
    """A fused model, and a stock one in float64 with the same weights."""
    model = decoder(family, **options).train().to(dtype)
    exact = copy.deepcopy(model).double()
    return ds_train.fuse(model), exact


def plain(rows=3, length=71):
    ids = words(rows, length)
    return {"input_ids": ids, "labels": ids}


def padded():
    """Rows that are whole, padded on the left, padded on the right, and nothing but padding."""
    ids, mask = words(4, 71), torch.ones(4, 71, dtype=torch.long)
    mask[1, :66] = mask[2, -9:] = mask[3] = 0
    is_counted = (mask * mask.roll(1, 1)).bool()  # padding predicts nothing
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(is_counted, -100)}


def packed():
    positions = torch.cat([torch.arange(length) for length in (67, 1, 13)])[None]
    ids = words(*positions.shape)
    labels = ids.where(positions > 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def unpacked():
    """The same sequences, each in a row. transformers would mix them in a recurrent layer."""
    rows = (packed()[name][0].split([67, 1, 13]) for name in ("input_ids", "labels"))
    ids, labels = (pad_sequence(row, True, fill) for row, fill in zip(rows, (0, -100), strict=True))
    return {"input_ids": ids, "labels": labels}


def results(model, batch):
    """The loss, and the gradient of each parameter that has one."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **grads}


def together(found):
    """The gradients among these results, as one vector."""
    return torch.cat([found[name].flatten() for name in sorted(found) if name != "loss"])


def assert_matches(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], value) for name, value in expected.items()}
    wrong = {name: size for name, size in errors.items() if not size < tolerance}
    assert not wrong, wrong


def steps_of(loss):
    """The names of the nodes in its graph."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.name().removesuffix("Backward") for node in seen}


FUSED_STEPS = {"RmsNorm", "Rotation", "Gate", "Attention", "LinearCrossEntropy"}
