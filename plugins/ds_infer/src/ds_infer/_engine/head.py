"""The language-model head, and what a family does to its logits."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ds_infer import _stock
from ds_infer._decoder import Linear
from ds_infer._kernels import Call
from ds_infer._share import Share
from ds_models import Family, stock
from ds_models.family import tables_of
from ds_models.formats.matrices import Quantized
from ds_models.formats.modules import QuantizedEmbedding, QuantizedLinear
from ds_models.trial import require_own_result


def check(model: Any, base: Any, family: Family) -> None:
    """Raises unless the modules around the blocks, which the engine skips too, are plain."""
    if type(model.lm_head) not in (nn.Linear, QuantizedLinear):
        raise TypeError(f"lm_head is a {type(model.lm_head).__name__}, which the engine would skip")
    tables = tables_of(base, family)
    for table in (*tables, getattr(base, "wpe", None)):
        if not (table is None or isinstance(table, QuantizedEmbedding) or stock.is_lookup(table)):
            raise TypeError(f"the engine would skip a customized {type(table).__name__}")
    ends = {
        "lm_head": model.lm_head,
        "the embedding": tables[0],
        "the layers' embedding": tables[-1],
    }
    outer = {"the model": model, "its base": model.base_model, "its decoder": base}
    rotary = {"rotary_emb": base.rotary_emb} if hasattr(base, "rotary_emb") else {}
    for name, module in (ends | outer | rotary).items():
        _stock.check_hooks(name, module)
    if model.base_model is base:
        require_own_result(type(model), model.config, family, _on_trial(family))
    elif not stock.is_stock(type(model).forward, family.home):
        raise ValueError(f"{type(model).__name__}.forward is replaced, which the engine would skip")


def words(model: Any) -> int:
    return Linear(_weight(model), None).outputs


def share_of(model: Any, share: Share) -> tuple[Tensor | Quantized, slice]:
    """Every rank has all of the weight, as it is tied to the embedding, and reads only a part."""
    own = share.own_words(words(model))
    return _weight(model)[own], own


def finishing(model: Any, family: Family, logits: Tensor) -> Iterator[Call]:
    if (bias := model.lm_head.bias) is not None:
        yield partial(logits.add_, bias.data)
    if (scale := family.logit_scale(model.config)) != 1:
        yield partial(logits.mul_, scale)
    if softcap := family.logit_softcap(model.config):
        yield from (partial(logits.div_, softcap), logits.tanh_, partial(logits.mul_, softcap))


def _weight(model: Any) -> Tensor | Quantized:
    head = model.lm_head
    if isinstance(head, QuantizedLinear):
        return head.matrices("weight")[0]
    head.weight.data = weight = head.weight.data.contiguous()
    return weight  # type: ignore[no-any-return]


@functools.cache
def _on_trial(family: Family) -> Any:
    def install(model: Any) -> None:
        def forward(labels: Tensor, **inputs: Any) -> Any:
            logits = model.base_model(**inputs).last_hidden_state.detach() @ _weight(model).mT  # type: ignore[union-attr]
            for call in finishing(model, family, logits):
                call()
            return SimpleNamespace(logits=logits)

        vars(model)["forward"] = forward

    return install
