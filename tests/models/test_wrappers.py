"""Text models inside vision models, as Gemma 3 and Ministral 3 are published."""

import copy

import pytest
import torch

import ds_infer
import ds_models
import ds_train
from support.fusing import FUSED_STEPS, assert_matches, packed, plain, results, steps_of
from support.language_models import check_stepwise, with_a_tower, words
from support.quantized import with_weights_of

KINDS = ["gemma3", "mistral3"]


def with_an_image(kind):
    ids = words(1, 9).clamp(min=6)
    ids[0, 2:6] = 5
    more = (
        {"token_type_ids": (ids == 5).long()}
        if kind == "gemma3"
        else {"image_sizes": torch.tensor([[16, 16]])}
    )
    return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16), **more}


@pytest.mark.parametrize("kind", KINDS)
def test_training_on_text_and_on_images(kind):
    stock = with_a_tower(kind).train()
    ours, image = ds_train.fuse(copy.deepcopy(stock)), with_an_image(kind)
    for batch in (plain(), packed(), image | {"labels": image["input_ids"]}):
        assert steps_of(ours(**batch).loss) >= FUSED_STEPS and type(ours(**batch)) is type(
            stock(**batch)
        )
        found, expected = (results(model, batch) for model in (ours, stock))
        names = [name for name in expected if "vision_tower" not in name]
        assert_matches(*({name: each[name] for name in names} for each in (found, expected)), 2e-4)
    masked = packed() | {"attention_mask": torch.ones(1, 81, dtype=torch.long), "use_cache": None}
    assert_matches(results(ours, masked), results(stock, packed()), 2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_serving_text_and_refusing_images(kind, tmp_path):
    (theirs := with_a_tower(kind)).save_pretrained(tmp_path)
    ours, ids = ds_infer.accelerate(ds_models.load(tmp_path)), words(2, 6)
    check_stepwise(ours, theirs)
    assert torch.equal(*(model.generate(ids, max_new_tokens=8) for model in (ours, theirs)))
    for call in (ours, ours.generate):
        with pytest.raises(ValueError, match="no image"):
            call(**with_an_image(kind))
    small = ds_infer.accelerate(ds_models.load(tmp_path, quantize="int4"))
    check_stepwise(small, with_weights_of(small, theirs), 0.05)
