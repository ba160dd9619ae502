"""Llama-like decoders and mixtures of experts, against transformers in fp32."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForSequenceClassification, DynamicCache

from ds_cpu._library import runnable_variants
from ds_infer import accelerate
from support.language_models import (
    FAMILIES,
    check_stepwise,
    decoder,
    error,
    padded_batch,
    words,
)

KERNELS = ["reference", *(f"cpu-{variant}" for variant in runnable_variants())]


@pytest.mark.parametrize("kernel", KERNELS, indirect=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_step_by_step(family, kernel):
    check_stepwise(accelerate(decoder(family)), decoder(family))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 6, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"num_attention_heads": 21, "num_key_value_heads": 1, "head_dim": 130}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "num_experts_per_tok": 7}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 3}),
        ("qwen3_5_text", {"linear_num_key_heads": 6, "linear_value_head_dim": 70}),
        ("gemma4_text", {"attention_k_eq_v": False, "enable_moe_block": False}),
        ("gemma4_text", {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
        ("gemma4_text", {"num_kv_shared_layers": 1, "use_bidirectional_attention": "vision"}),
        ("lfm2", {"layer_types": ["full_attention", "conv", "conv"], "conv_L_cache": 5}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
    ],
)
def test_other_settings(family, options):
    check_stepwise(accelerate(decoder(family, **options)), decoder(family, **options))


_ORIGINAL = {"original_max_position_embeddings": 16}
ROTARY_SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 2.0, **_ORIGINAL},
    "longrope": {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4], "long_factor": [2.0] * 5, **_ORIGINAL},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
    "proportional": {"partial_rotary_factor": 0.4},
}


def test_the_scalings_below_are_all_that_transformers_has():
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    assert set(ROTARY_SCALINGS) >= set(ROPE_INIT_FUNCTIONS)


@torch.no_grad()
@pytest.mark.parametrize("scaling", ROTARY_SCALINGS)
def test_rotary_scaling_up_to_and_past_the_original_length(scaling):
    rope = {"rope_type": scaling, "rope_theta": 100.0, **ROTARY_SCALINGS[scaling]}
    theirs = decoder(rope_parameters=rope, max_position_embeddings=32)
    ids, results = words(2, 40), []
    for model in (accelerate(copy.deepcopy(theirs)), theirs):
        cache = DynamicCache()
        pieces = ids.split([12, *[1] * 6, 13, *[1] * 9], dim=1)
        results.append(torch.cat([model(piece, cache=cache).logits for piece in pieces], dim=1))
    assert error(*results) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_and_then_tokens_until_the_cache_moves(family):
    ours, ids = accelerate(decoder(family)), words(2, 400)
    output = ours(ids[:, :290])
    steps = [ours(token, cache=output.cache).logits for token in ids[:, 290:].split(1, dim=1)]
    assert error(torch.cat([output.logits, *steps], dim=1), decoder(family)(ids).logits) < 1e-5
    for layer in output.cache.layers:  # a window bounds the memory too
        if getattr(layer, "keys", None) is not None:
            assert (layer.buffers[0].shape[2] <= 128) == layer.is_sliding


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bits_are_no_further_from_fp32_than_transformers_own(family, dtype):
    ids = words(4, 48)
    exact, theirs = decoder(family)(ids).logits, decoder(family).to(dtype)(ids).logits
    ours = accelerate(decoder(family), dtype=dtype)
    prompt = ours(ids[:, :40])
    steps = [ours(token, cache=prompt.cache).logits for token in ids[:, 40:].split(1, dim=1)]
    # By the median token, since on either side a near tie sends a few to another expert.
    errors = [
        (logits - exact).norm(dim=-1).median()
        for logits in (torch.cat([prompt.logits, *steps], 1), theirs)
    ]
    assert errors[0] <= errors[1]


@torch.no_grad()
@pytest.mark.parametrize(
    "cast",
    [
        lambda model: accelerate(model, dtype=torch.bfloat16),
        lambda model: accelerate(model.bfloat16()),
        lambda model: accelerate(model).bfloat16(),
    ],
)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_casting_keeps_distant_positions_exact(family, cast):
    ids, far = words(1, 24), torch.arange(24).unsqueeze(0) * 1000
    exact = decoder(family)(ids, position_ids=far, use_cache=True).logits
    assert error(cast(decoder(family))(ids, position_ids=far, use_cache=True).logits, exact) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_of_generating(family):
    ours, theirs = accelerate(decoder(family)), decoder(family)
    ids, mask = (tensor[:2] for tensor in padded_batch())
    batch, one = {"input_ids": ids, "attention_mask": mask}, {"input_ids": ids[:1]}
    helpers = [decoder(family), decoder(family)]
    for helper in helpers:  # right only now and then, so that the caches are cropped
        max(helper.model.layers[1].parameters(), key=torch.numel).data *= 0.3
        helper.generation_config.assistant_confidence_threshold = 0
    accelerate(helpers[0])
    for options in [
        batch,
        {**batch, "num_beams": 3, "num_return_sequences": 2},
        {**one, "do_sample": True, "top_p": 0.9, "num_return_sequences": 3},
        {**batch, "use_cache": False, "max_new_tokens": 3},
        {"input_ids": ids[:1].repeat(1, 2), "prompt_lookup_num_tokens": 3},
        {**one, "assistant_model": None},
    ]:
        results = []
        for model, helper in zip((ours, theirs), helpers, strict=True):
            torch.manual_seed(1)
            assisted = {"assistant_model": helper} if "assistant_model" in options else {}
            results.append(model.generate(**{"max_new_tokens": 10, **options, **assisted}).tolist())
        assert results[0] == results[1], options


def test_phi3_starts_its_cache_again_at_the_long_factors():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [3.0] * 3}
    theirs = decoder(
        "phi3", rope_parameters=rope, max_position_embeddings=64, hidden_size=60, **_ORIGINAL
    )
    ours, ids = accelerate(copy.deepcopy(theirs)), words(1, 12)
    assert torch.equal(*(model.generate(ids, max_new_tokens=10) for model in (ours, theirs)))


@torch.no_grad()
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
@pytest.mark.parametrize("from_config", [True, False])
def test_a_cache_with_windows_moves_between_plain_and_accelerated_models(family, from_config):
    ours, theirs, ids = accelerate(decoder(family)), decoder(family), words(2, 16)
    cache = DynamicCache(config=theirs.config if from_config else None)
    turns = zip([theirs, ours, ours, theirs, ours], ids.split([6, 1, 5, 1, 3], dim=1), strict=True)
    logits = [model(piece, cache=cache).logits for model, piece in turns]
    plain = theirs(ids, cache=DynamicCache(config=theirs.config if from_config else None))
    assert error(torch.cat(logits, dim=1), plain.logits) < 1e-5
    torch.testing.assert_close(list(cache), list(plain.cache))
    cache.reset()
    assert error(ours(ids[:1], cache=cache).logits, plain.logits[:1]) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral", "gemma4_text", "lfm3"])
def test_losses_hidden_states_and_positional_arguments(family):
    ours, theirs, ids = accelerate(decoder(family)), decoder(family), words(2, 7)
    found, expected = (m(ids, labels=ids, output_hidden_states=True) for m in (ours, theirs))
    torch.testing.assert_close(found.loss, expected.loss)
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
    arguments = ids, torch.ones_like(ids), torch.arange(7).expand(2, 7) * 2
    found, expected = ours.model(*arguments), theirs.model(*arguments)
    assert type(found) is type(expected) and error(found[0].detach(), expected[0].detach()) < 1e-5


@torch.no_grad()
def test_another_head():
    classifier, ids = AutoModelForSequenceClassification.from_config(decoder().config), words(2, 7)
    expected = classifier.eval()(ids).logits
    torch.testing.assert_close(accelerate(classifier)(ids).logits, expected)


def test_threads_that_decode_at_once(threads):
    ours, theirs = accelerate(decoder("qwen3_moe")), decoder("qwen3_moe")
    prompts = words(6, 5).split(1)
    torch.set_num_threads(2)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda ids: ours.generate(ids, max_new_tokens=20).tolist(), prompts))
    assert found == [theirs.generate(ids, max_new_tokens=20).tolist() for ids in prompts]


@torch.no_grad()
def test_results_do_not_depend_on_the_thread_count(threads):
    model, ids, results = accelerate(decoder("mixtral", sliding_window=None)), words(1, 600), []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        prompt = model(ids[:, :-1])
        results.append(torch.cat([prompt.logits, model(ids[:, -1:], cache=prompt.cache).logits], 1))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
