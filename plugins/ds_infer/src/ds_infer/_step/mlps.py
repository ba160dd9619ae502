"""The calls of the parts of a block that take each token by itself."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_infer._decoder import LayerInput, Linear, Mixture, Mlp, Router
from ds_infer._kernels import Call
from ds_infer._step.workspace import Workspace
from ds_models.formats.lora import Factors
from ds_models.formats.matrices import Quantized, expert_operands
from ds_models.ops.experts import by_expert


def feed_forward(work: Workspace, mlp: Mlp, out: Tensor) -> Iterator[Call]:
    inner_size = mlp.up_proj.outputs
    activated = work.buffer("activated", inner_size)
    if mlp.gate_proj is None:
        yield from work.multiply(work.normed, mlp.up_proj, activated)
        yield work.bind("bias_gelu", x=activated, bias=mlp.up_proj.bias)
    else:
        gate, up = work.buffer("gate", inner_size), work.buffer("up", inner_size)
        yield from work.multiply(work.normed, mlp.gate_proj, gate)
        yield from work.multiply(work.normed, mlp.up_proj, up)
        given = {
            "gate": gate,
            "gate_bias": mlp.gate_proj.bias,
            "up": up,
            "up_bias": mlp.up_proj.bias,
        }
        yield work.bind("gated_activation", **given, activation=mlp.activation, out=activated)
    yield from work.multiply(activated, mlp.down_proj, out)
    yield from work.join(out)


def mix(work: Workspace, mixture: Mixture) -> Iterator[Call]:
    shared = work.buffer("shared", work.decoder.hidden_size) if mixture.shared else work.change
    if mixture.shared is not None:
        yield from feed_forward(work, mixture.shared, shared)
        yield from work.normalize(mixture.shared_norm, shared, mixture.shared.down_proj.bias)
    if mixture.shared_gate is not None:
        gate = yield from work.project(work.normed, mixture.shared_gate, "gate")
        yield work.bind("sigmoid_gate", x=shared, gate=gate)
    routes = yield from _route(work, mixture.router)
    if mixture.input_norm is not None:
        yield work.rms_norm(mixture.input_norm, work.residual, work.normed)
    gate_up, down = mixture.gate_up, mixture.down
    op, weights = "gated_experts", {"gate_up": gate_up, "down": down}
    if isinstance(gate_up, Quantized) and isinstance(down, Quantized):
        op, weights = f"{op}[{down.format}]", expert_operands(gate_up, down)
    if any(mixture.adapters):
        yield partial(_mix_adapted, work, mixture, **routes)
    else:
        yield work.bind(
            op, x=work.normed, **weights, **routes, activation=mixture.activation, out=work.change
        )
    yield from work.join(work.change)
    yield from work.normalize(mixture.output_norm, work.change)
    if mixture.shared is not None:
        yield partial(work.change.add_, shared)


def _mix_adapted(work: Workspace, mixture: Mixture, chosen: Tensor, shares: Tensor) -> None:
    """An expert at a time, since no op takes experts with adapters."""

    def project(x: Tensor, weights: Any, adapter: Factors | None, expert: int) -> Tensor:
        own = adapter and Factors(adapter.a[expert], adapter.b[expert])
        out = x.new_empty(len(x), weights.outputs)
        for call in work.multiply(x, Linear(weights.expert(expert), None, own), out):
            call()
        return out

    def mlp(x: Tensor, expert: int) -> Tensor:
        halves = project(x, mixture.gate_up, mixture.adapters[0], expert).chunk(2, 1)
        gate, up = (half.contiguous() for half in halves)
        given = {"gate": gate, "up": up, "out": torch.empty_like(up)}
        work.bind("gated_activation", **given, activation=mixture.activation)()
        return project(given["out"], mixture.down, mixture.adapters[1], expert)

    work.change.copy_(by_expert(work.normed, chosen, shares, mlp))


def _route(work: Workspace, router: Router) -> Generator[Call, None, dict[str, Tensor]]:
    x, top_k = work.normed, router.top_k
    if router.norm is not None:
        x = work.buffer("routed", work.decoder.hidden_size)
        yield work.rms_norm(router.norm, work.residual, x)
    logits = yield from work.project(x, router.proj, "logits")
    if router.logit_scale != 1:
        yield partial(logits.mul_, router.logit_scale)
    chosen, shares = work.buffer("chosen", top_k, torch.int32), work.wide("shares", top_k)
    routes = {"chosen": chosen, "shares": shares}
    yield work.bind(
        "top_k_routing", logits=logits, top_k=top_k, renormalize=router.renormalize, **routes
    )
    if router.expert_scales is not None:
        scales = work.buffer("expert scales", top_k)
        yield partial(
            torch.index_select, router.expert_scales, 0, chosen.view(-1), out=scales.view(-1)
        )
        yield partial(shares.mul_, scales)
    return routes


def gate_layer_input(work: Workspace, part: LayerInput, embedded: Tensor) -> Iterator[Call]:
    gate, activated = (work.buffer(name, embedded.shape[1]) for name in ("gate", "activated"))
    yield from work.multiply(work.normed, part.gate_proj, gate)
    given = {"gate": gate, "gate_bias": part.gate_proj.bias, "up": embedded}
    yield work.bind("gated_activation", **given, activation=part.activation, out=activated)
    yield from work.multiply(activated, part.down_proj, work.change)
