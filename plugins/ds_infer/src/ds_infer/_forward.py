"""What takes the place of the model's `forward` methods, and of `train`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ds_accel import DsAccelError, ops
from ds_infer import _cache, _inputs, _internals
from ds_infer._blocks import Pass
from ds_infer._families import Family
from ds_infer._method import Method
from ds_infer._parallel import Share
from ds_infer._weights import Weights

_NO_TRAINING = "an accelerated model is for inference only; train the model before accelerate()"
_FEW_ROWS = 32


class FusedForward(Method):
    def __init__(self, base: Any, family: Family, share: Share) -> None:
        super().__init__(base)
        self._family, self.share = family, share
        self._weights: Weights | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": None}  # a copy of the model has other tensors

    def forget_weights(self) -> None:
        self._weights = None

    def weights(self) -> Weights:
        if self._weights is None or not self._weights.are_current():
            self._weights = None
            with torch.inference_mode(False):
                self._weights = Weights(
                    self.module, self._family, self.share.heads, self.share.inner
                )
        return self._weights

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # raw pointers cannot be traced
    def __call__(
        self,
        input_ids: Tensor | None = None,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        *,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        base, config, weights = self.module, self.module.config, self.weights()
        cache = options.pop("past_key_values", None) if cache is None else cache
        if options.get("output_attentions") is None:
            options["output_attentions"] = config.output_attentions
        _inputs.refuse_unknown({"is_causal": getattr(config, "is_causal", None), **options})
        keeps_history = _or_default(output_hidden_states, config.output_hidden_states)
        if not isinstance(keeps_history, bool):
            raise ValueError("output_hidden_states must be True or False")
        if cache is None and _or_default(use_cache, config.use_cache):
            cache = DynamicCache(config=config)

        with torch.no_grad():
            embedded, layers = _inputs.embed(base, input_ids, inputs_embeds), None
            if cache is not None:
                heads = self.share.heads.stop - self.share.heads.start
                shape = len(embedded), heads, config.hidden_size // config.num_attention_heads
                layers = _cache.adopt(cache, len(weights.blocks), shape, weights.outer_norms[0][0])
            past = layers[0].get_seq_length() if layers else 0
            positions = _inputs.key_positions(attention_mask, embedded, past)
            if not self._family.is_bloom:  # BLOOM has no use for these, and transformers drops them
                if attention_mask is None and cache is None:
                    _inputs.refuse_packing(position_ids)
                embedded = _inputs.add_gpt2_embeddings(
                    base, embedded, past, position_ids, token_type_ids
                )
            self.share.require_same_input(embedded, positions)
            history: list[Any] | None = [] if keeps_history else None
            run = Pass(self._family, config, weights, self.share, positions, embedded.shape[1]).run
            hidden = run(embedded, layers, history)

        if torch.is_grad_enabled():
            sources = [inputs_embeds, *base.parameters()]
            hidden = _without_backward(hidden, sources)
            history = history and [_without_backward(state, sources) for state in history]
        output = BaseModelOutputWithPastAndCrossAttentions(
            last_hidden_state=hidden,
            cache=cache,
            hidden_states=None if history is None else (*history, hidden),
        )
        return output if _or_default(return_dict, config.return_dict) else output.to_tuple()


class FusedHead(Method):
    """The language-model head. Every rank has all of it, as it is tied to the embedding."""

    def __init__(self, head: nn.Linear, share: Share) -> None:
        super().__init__(head)
        self._share = share

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden: Tensor) -> Tensor:
        weight, share = self.module.weight, self._share
        with torch.no_grad():
            if share.size == 1 or hidden.shape[:-1].numel() > _FEW_ROWS:
                logits = ops.linear(hidden, weight)
            else:  # bound by reading the weight, so each rank reads a part
                words = share.part(len(weight))
                logits = hidden.new_zeros(*hidden.shape[:-1], len(weight))
                logits[..., words] = ops.linear(hidden, weight[words])
                share.join(logits)
        return _without_backward(logits, [hidden, weight])


class EvalOnly(Method):
    """Takes the place of `train`."""

    def __call__(self, mode: bool = True) -> Any:
        if mode:
            raise DsAccelError(_NO_TRAINING)
        return type(self.module).train(self.module, mode)


class ForgetsWeights(Method):
    """Takes the place of `_apply`, so that `to()` frees the old tensors at once."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.module.forward.forget_weights()
        return getattr(type(self.module), _internals.APPLY)(self.module, *arguments, **options)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]  # boxed, or autograd would take it for an input and make it read-only

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> None:
        raise DsAccelError(_NO_TRAINING)


def _without_backward(result: Tensor, sources: Iterable[Tensor | None]) -> Tensor:
    """Where the plain model would give gradients, asking for them raises."""
    source = next((s for s in sources if s is not None and s.requires_grad), None)
    if source is None or not torch.is_grad_enabled():
        return result
    guarded: Tensor = _NoBackward.apply(source, [result])  # type: ignore[no-untyped-call]
    return guarded


def _or_default(value: Any, default: Any) -> Any:
    return default if value is None else value
