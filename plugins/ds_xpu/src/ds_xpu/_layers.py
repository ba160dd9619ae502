"""The ops of a layer that take several launches, or constants that follow from their sizes.

Nothing here depends on the values in a tensor, so a captured graph serves later steps too.
"""

from __future__ import annotations

import torch

from ds_xpu._launcher import LANES, SUB_GROUPS, Given, cdiv, launch, scratch

_NORM_SHARES, _NORM_ROWS = 1024, 4  # work-groups at most, and the fewest rows for each
_ENOUGH_SUB_GROUPS = 2048  # to fill a large GPU
_KEYS_PER_SPLIT, _MOST_SPLITS = 128, 64
_REGISTERS = 16  # that a lane has for queries, and again for their results
_DELTA = {"COLUMNS": 4, "CHUNK": 32}


def rms_norm_backward(a: Given) -> None:
    shares = min(_NORM_SHARES, cdiv(a["rows"], _NORM_ROWS))
    is_trained = a["grad_weight"] is not None
    partials = a["weight"].new_zeros(shares, a["hidden_size"]) if is_trained else None
    launch("rms_norm_backward", a, shares=shares, partials=partials)
    if partials is not None:
        a["grad_weight"].add_(partials.sum(0))


def _attention_tile(a: Given, queries: int) -> Given:
    """A sub-group reads a key once for as many rows as its registers hold."""
    depth = max(4, cdiv(a["head_dim"], LANES))  # so that all small heads share a kernel
    most = min(4, _REGISTERS // depth, queries * a["heads"] // a["kv_heads"])
    return a | {"DEPTH": depth, "ROWS": 4 if most >= 4 else 2 if most >= 2 else 1}


def paged_attention(a: Given) -> None:
    a = _attention_tile(a, cdiv(a["tokens"], a["sequences"]))
    rows, capacity = a["tokens"] * a["heads"], a["table_width"] * a["block_size"]
    window = min(a["window"] or capacity, capacity)
    tiles = rows // a["kv_heads"] // a["ROWS"] + a["sequences"]
    useful = min(_ENOUGH_SUB_GROUPS // (tiles * a["kv_heads"]), cdiv(window, _KEYS_PER_SPLIT))
    splits = max(1, min(useful, _MOST_SPLITS))
    a |= {"window": window, "tiles": tiles, "splits": splits}
    for name, size in (("partials", a["head_dim"]), ("tops", 1), ("totals", 1)):
        a[name] = scratch(a, rows, splits, size) if splits > 1 else None
    launch("paged_attention", a)
    if splits > 1:
        launch("merge_splits", a)


def varlen_attention_forward(a: Given) -> None:
    launch("varlen_attention_forward", _attention_tile(a, _REGISTERS))


def varlen_attention_backward(a: Given) -> None:
    a = _attention_tile(a, _REGISTERS) | {"alongs": torch.empty_like(a["log_sums"])}
    launch("differentiate_queries", a)
    launch("differentiate_keys", a)


def causal_conv(a: Given) -> None:
    launch("causal_conv", a, WIDTH=a["width"])


def causal_conv_backward(a: Given) -> None:
    sequences = a["bounds"] - 1
    partials = scratch(a, sequences, a["width"] + 1, a["channels"])
    launch("causal_conv_backward", a, WIDTH=a["width"], sequences=sequences, partials=partials)
    totals = partials.sum(0)
    a["grad_weight"].copy_(totals[:-1].T)
    a["grad_bias"].copy_(totals[-1])


def _with_gates(a: Given) -> Given:
    a = a | {"gates": scratch(a, a["tokens"], a["heads"], 4)}
    launch("delta_gates", a)
    tiles = cdiv(a["value_dim"], SUB_GROUPS * _DELTA["COLUMNS"])
    sizes = {"tiles": tiles, "DEPTH": cdiv(a["key_dim"], LANES), "scale": a["key_dim"] ** -0.5}
    return a | _DELTA | sizes


def gated_delta_rule(a: Given) -> None:
    launch("gated_delta_rule", _with_gates(a), misses=None)


def gated_delta_rule_backward(a: Given) -> None:
    a = _with_gates(a) | {"sequences": a["bounds"] - 1}
    tokens, heads, slots = a["tokens"], a["heads"], a["tokens"] // a["CHUNK"] + a["sequences"]
    a["states"] = scratch(a, slots, heads, a["key_dim"], a["value_dim"])
    a["misses"] = scratch(a, tokens, heads, a["value_dim"])
    a["parts"] = scratch(a, tokens, heads, a["tiles"], 2 * a["DEPTH"] * LANES + 2)
    launch("gated_delta_rule", a, slots=slots, sources=None, targets=None, out=None)
    launch("gated_delta_rule_backward", a)
    launch("delta_norm_backward", a)
    torch.sum(a["parts"][..., -2], 2, out=a["grad_log_decay"])
    torch.sum(a["parts"][..., -1], 2, out=a["grad_beta"])
