"""Text models inside vision models, as most are published."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import ds_infer
import ds_models
import ds_train
from support.fusing import FUSED_STEPS, assert_matches, packed, plain, results, steps_of, unpacked
from support.language_models import TOWERS, check_stepwise, with_a_tower, words
from support.quantized import pinned, with_weights_of

WITH_REAL_IMAGES = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe")  # which their towers take


def with_an_image(kind):
    ids = words(1, 9).clamp(min=6)
    ids[0, 2:6] = 5
    given = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)}
    if kind.startswith("qwen"):
        given |= {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        return given | {"mm_token_type_ids": (ids == 5).int()}
    more = {"gemma3": {"token_type_ids": (ids == 5).long()}}
    return given | (more | {"mistral3": {"image_sizes": torch.tensor([[16, 16]])}}).get(kind, {})


def as_text(batch):
    return batch | {"input_ids": batch["input_ids"].clamp(min=6)}


@pytest.mark.parametrize("kind", TOWERS)
def test_training_on_text_and_on_images(kind):
    stock = with_a_tower(kind).train()
    ours, image = ds_train.fuse(copy.deepcopy(stock)), with_an_image(kind)
    batches = [as_text(plain()), image | {"labels": image["input_ids"]}]
    for batch in batches[: 1 + (kind in WITH_REAL_IMAGES)]:
        output = ours(**batch)
        assert steps_of(output.loss) >= FUSED_STEPS and type(output) is type(stock(**batch))
        found, expected = (results(model, batch) for model in (ours, stock))
        names = [name for name in expected if "vision_tower" not in name]
        assert_matches(*({name: each[name] for name in names} for each in (found, expected)), 2e-4)
    masked = packed() | {"attention_mask": torch.ones(1, 81, dtype=torch.long), "use_cache": None}
    for batch in (packed(), masked):
        assert_matches(results(ours, as_text(batch)), results(stock, as_text(unpacked())), 2e-4)


@pytest.mark.parametrize("kind", TOWERS)
def test_serving_text_and_refusing_images(kind, tmp_path):
    (theirs := with_a_tower(kind)).save_pretrained(tmp_path)
    ours, ids = ds_infer.accelerate(ds_models.load(tmp_path)), words(2, 6).clamp(min=6)
    check_stepwise(ours, theirs)
    assert torch.equal(*(model.generate(ids, max_new_tokens=8) for model in (ours, theirs)))
    for call in (ours, ours.generate)[: 1 + (kind in WITH_REAL_IMAGES)]:
        with pytest.raises(ValueError, match="no image"):
            call(**with_an_image(kind))
    small = ds_infer.accelerate(ds_models.load(tmp_path, quantize="int4"))
    with pinned("reference"):
        check_stepwise(small, with_weights_of(small, theirs))


def test_gemma_4_opens_with_the_unused_tensors_that_it_is_published_with(tmp_path):
    (theirs := with_a_tower("gemma4")).save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors["model.language_model.layers.2.self_attn.k_proj.weight"] = torch.ones(20, 42)
    save_file(tensors, path)
    torch.testing.assert_close(ds_models.load(tmp_path).state_dict(), theirs.state_dict())


def test_gemma_4_reads_the_placeholder_of_an_image_as_padding():
    theirs, ids = with_a_tower("gemma4"), words(1, 6).clamp(min=6)
    ids[0, -2] = theirs.config.image_token_id
    expected = theirs(ids).logits
    torch.testing.assert_close(ds_infer.accelerate(copy.deepcopy(theirs))(ids).logits, expected)
    engine = ds_infer.Engine(copy.deepcopy(theirs))
    (reply,) = engine.generate([ids[0].tolist()], max_new_tokens=1, temperature=0, logprobs=0)
    assert reply.logprobs[0].logprob == pytest.approx(
        expected[0, -1].log_softmax(0).max().item(), abs=1e-4
    )
