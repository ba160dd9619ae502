"""The fused forward of a causal language model, for calls that train on labels."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from ds_accel import FallbackWarning
from ds_models import Family, families
from ds_models.stock import by_name, output_class
from ds_train._fuse.embedding import tied, tying
from ds_train._fuse.linear_cross_entropy import LinearCrossEntropy
from ds_train._fuse.logits import LazyLogits
from ds_train._fuse.packing import refuse_packing_without_positions
from ds_train._fuse.stock import FusedMethod, is_bare_linear, is_bare_quantized, product_dtype


class FusedLanguageModel(FusedMethod):
    def learn(self, kind: Any) -> None:
        # A vision model's own code may define no family, and leaves its logits as they are.
        self.family = families.of_class(kind) or Family("", "")
        self.learned = output_class(kind, CausalLMOutputWithPast)

    @property
    def balance(self) -> Any:
        """The loss that evens out the experts' loads, if the family has one."""
        return getattr(sys.modules.get(self.family.home), "load_balancing_loss_func", None)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(module, args, kwargs)
        refuse_packing_without_positions(module.base_model, given)  # which the head may drop
        labels, kept = given.pop("labels", None), given.pop("logits_to_keep", 0)
        if labels is None or not torch.is_grad_enabled():
            return None
        if isinstance(kept, Tensor) or kept or not _has_plain_head(module):
            return None
        wants_dict = given.pop("return_dict", None)
        with tying():
            outputs = module.base_model(**given, return_dict=True)
            weight = tied(module.lm_head.weight)
        head, hidden = module.lm_head, outputs.last_hidden_state
        softcap = float(self.family.logit_softcap(module.config) or 0.0)
        if (scale := self.family.logit_scale(module.config)) != 1:
            hidden = hidden * scale
        hidden = hidden.to(
            weight.device, product_dtype(hidden if is_bare_quantized(head) else weight)
        )
        results = {key: value for key, value in outputs.items() if key != "last_hidden_state"}
        loss = _loss(hidden, weight, labels, softcap, given)
        if (routed := results.get("router_logits")) and self.balance:
            settings = module if hasattr(module, "num_experts") else module.config.get_text_config()
            counts = settings.num_experts, settings.num_experts_per_tok
            results["aux_loss"] = self.balance(routed, *counts, given.get("attention_mask"))
            loss = loss + settings.router_aux_loss_coef * results["aux_loss"].to(loss.device)
        result = self.learned(loss=loss, logits=LazyLogits(hidden, head, softcap), **results)
        wants_dict = module.config.return_dict if wants_dict is None else wants_dict
        return result if wants_dict else result.to_tuple()


def _has_plain_head(module: Any) -> bool:
    if module.loss_function is not ForCausalLMLoss:
        cause = "the model has its own loss_function"
    elif not (is_bare_linear(module.lm_head) or is_bare_quantized(module.lm_head)):
        cause = "lm_head is not a plain linear layer of 32- or 16-bit floats, or has a hook"
    else:
        return True
    if not torch.compiler.is_compiling():
        message = f"the loss is not fused, so all the logits are held: {cause}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return False


def _loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, softcap: float, given: dict[str, Any]
) -> Tensor:
    ignored, targets = given.get("ignore_index", -100), given.get("shift_labels")
    if targets is None:
        targets = pad(labels[..., 1:], (0, 1), value=ignored)
    if targets.numel() != hidden.shape[:-1].numel():
        raise ValueError(
            f"the labels have shape {tuple(targets.shape)}, "
            f"but the input has {tuple(hidden.shape[:-1])}"
        )
    if targets.is_floating_point():
        raise TypeError(f"the labels must be integers, not {targets.dtype}")
    targets = targets.reshape(-1).to(hidden.device, torch.int64)
    losses: Tensor = LinearCrossEntropy.apply(  # type: ignore[no-untyped-call]
        hidden.flatten(0, -2), weight, targets, ignored, softcap
    )
    count = given.get("num_items_in_batch")
    count = (targets != ignored).sum() if count is None else count
    return losses.sum() / (count.to(hidden.device) if isinstance(count, Tensor) else count)
