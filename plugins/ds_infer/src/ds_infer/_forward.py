"""What takes the place of the model's `forward` methods, and of `train`."""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MultimodalBaseModelOutputWithPast

from ds_accel import DsAccelError, ops
from ds_accel.methods import Method
from ds_infer import _cache, _inputs, _internals, _positions, _reading, _stock
from ds_infer._decoder import Linear
from ds_infer._runner import Runner
from ds_infer._share import Share
from ds_models import Family, stock
from ds_models.family import without_placeholders
from ds_models.formats.matrices import Quantized, product
from ds_models.formats.modules import QuantizedLinear
from ds_models.no_backward import without_backward
from ds_models.trial import require_own_result

_NO_TRAINING = "an accelerated model is for inference only; train the model before accelerate()"
_FEW_ROWS = 32
_NOT_TEXT = re.compile("pixel|image|video|spatial|input_features|token_type_ids")


class FusedForward(Method):
    _captures = False
    _ready: tuple[Family, Any, Runner] | None = None  # with the config that it was read from

    def __init__(self, base: Any, share: Share, captures: bool) -> None:
        super().__init__(base)
        self.share, self._captures = share, captures

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ready": None}  # a copy of the model has other tensors

    @staticmethod
    def check(base: Any, family: Family, share: Share) -> None:
        """Raises for a model whose results the kernels would not give, and changes nothing."""
        _reading.check(base, family, share)
        require_own_result(type(base), base.config, family, _OnTrial.install)

    def forget_weights(self) -> None:
        self._ready = None

    def prepare(self) -> tuple[Family, Runner]:
        """Reads the model again if anything in it has changed."""
        base, ready = self.module, self._ready
        if ready is None or ready[1] is not base.config or not ready[2].is_current():
            self._ready = ready = None
            _, family = _stock.decoder_of(base)
            self.check(base, family, self.share)
            with torch.inference_mode(False):
                runner = Runner(
                    *_reading.read(base, family, self.share), self.share, self._captures
                )
            self._ready = ready = family, base.config, runner
        return ready[0], ready[2]

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # raw pointers cannot be traced
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._forward(**stock.by_name(self.module, arguments, options))

    def _forward(
        self,
        input_ids: Tensor | None = None,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        per_layer_inputs: Tensor | None = None,
        logits_to_keep: Any = 0,
        **options: Any,
    ) -> Any:
        base, config, (family, runner) = self.module, self.module.config, self.prepare()
        cache = options.pop("past_key_values", None) if cache is None else cache
        if options.get("output_attentions") is None:
            options["output_attentions"] = config.output_attentions
        _inputs.refuse_unknown(options)
        keeps_history = _or_default(output_hidden_states, config.output_hidden_states)
        if not isinstance(keeps_history, bool):
            raise ValueError("output_hidden_states must be True or False")
        if cache is None and _or_default(use_cache, config.use_cache):
            cache = DynamicCache(config=config)

        with torch.no_grad():
            embedded, past = _inputs.embed(base, runner.decoder, input_ids, inputs_embeds), 0
            by_layer = _inputs.embed_by_layer(
                base, family, runner.decoder, input_ids, per_layer_inputs
            )
            if cache is not None:
                past = _cache.adopt(cache, runner.decoder, len(embedded))
            positions = _inputs.key_positions(attention_mask, embedded, past)
            # BLOOM has no use for position_ids, and transformers drops them.
            given = None if family.positions == "alibi" else position_ids
            position_ids = _inputs.position_ids(given, embedded, past)
            if given is not None and attention_mask is None and cache is None:
                _inputs.refuse_packing(position_ids)
            if family.positions == "learned":
                embedded = _positions.add_learned(
                    base, embedded, past, position_ids, token_type_ids
                )
            rotations = _positions.rotations(
                getattr(base, "rotary_emb", None), runner.decoder, position_ids
            )
            self.share.require_same_input(embedded, positions, position_ids.long())
            scales = family.query_scale(config, position_ids) if family.query_scale else None
            places = _positions.Positions(positions, rotations, scales)
            is_last_enough = isinstance(logits_to_keep, int) and logits_to_keep == 1
            inputs = _inputs.Embedded(embedded, by_layer)
            states = runner.run(inputs, places, cache, keeps_history, is_last_enough)

        if torch.is_grad_enabled():
            sources = chain([inputs_embeds], base.parameters())
            source = next((s for s in sources if s is not None and s.requires_grad), None)
            states = [without_backward(state, [source]) for state in states]
        output = stock.output_class(type(base), BaseModelOutputWithPast)(
            last_hidden_state=states[-1],
            cache=cache,
            hidden_states=tuple(states) if keeps_history else None,
        )
        return output if _or_default(return_dict, config.return_dict) else output.to_tuple()


class _OnTrial(FusedForward):
    @staticmethod
    def install(base: Any) -> None:
        vars(base)["forward"] = _OnTrial(base, Share(), captures=False)

    @staticmethod
    def check(base: Any, family: Family, share: Share) -> None:
        pass


class TextOnly(Method):
    """Takes the place of a vision model's `forward`, which may build masks for images."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        wrapper = self.module
        given = stock.by_name(wrapper, arguments, options)
        given.pop("labels", None), given.pop("vision_feature_layer", None)
        others = [*(given.pop("mm_encoder_outputs", None) or {}).values()]
        for name in filter(_NOT_TEXT.search, list(given)):
            value = given.pop(name)
            is_text = name.endswith("type_ids") and (value is None or not value.any())
            others += [value] * (not is_text)
        if any(part is not None for part in others):
            raise ValueError("an accelerated model takes text alone, and no image, video or sound")
        if (ids := given.get("input_ids")) is not None:
            family = _stock.decoder_of(wrapper)[1]
            given["input_ids"] = without_placeholders(ids, wrapper.config, family)
        wants_dict = _or_default(given.pop("return_dict", None), wrapper.config.return_dict)
        kind = stock.output_class(type(wrapper), BaseModelOutputWithPast)
        if kind is BaseModelOutputWithPast:  # as Qwen3.5's says, whose head then reads more
            kind = MultimodalBaseModelOutputWithPast
        output = kind(**wrapper.language_model(**given, return_dict=True))
        return output if wants_dict else output.to_tuple()


class FusedHead(Method):
    """The language-model head. Every rank has all of it, as it is tied to the embedding."""

    def __init__(self, head: nn.Module, share: Share) -> None:
        super().__init__(head)
        self._share = share

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden: Tensor) -> Tensor:
        head, share = self.module, self._share
        is_quantized = isinstance(head, QuantizedLinear)
        weight, bias = head.matrices("weight")[0] if is_quantized else head.weight, head.bias
        words = Linear(weight, bias).outputs
        with torch.no_grad():
            if share.size == 1 or hidden.shape[:-1].numel() > _FEW_ROWS:
                logits = _logits(hidden, weight)
            else:  # bound by reading the weight, so each rank reads a part
                own = share.own_words(words)
                logits = hidden.new_zeros(*hidden.shape[:-1], words)
                logits[..., own] = _logits(hidden, weight[own])
                share.join(logits)
            if bias is not None:
                logits += bias
        return without_backward(logits, [hidden, None if is_quantized else weight, bias])


def _logits(hidden: Tensor, weight: Tensor | Quantized) -> Tensor:
    multiply: Any = product if isinstance(weight, Quantized) else ops.linear
    logits: Tensor = multiply(hidden, weight)
    return logits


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
        base = getattr(type(self.module), _internals.APPLY)(self.module, *arguments, **options)
        _positions.restore_frequencies(base)
        return base


def _or_default(value: Any, default: Any) -> Any:
    return default if value is None else value
