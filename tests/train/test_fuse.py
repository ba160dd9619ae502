"""fuse() against transformers in float64."""

import copy
import dataclasses
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ds_accel
import ds_train
from conftest import NATIVE_KERNELS
from ds_accel import _dispatch
from ds_train._fuse.install import fuse_if_possible
from support.fusing import (
    FUSABLE,
    FUSED_STEPS,
    assert_matches,
    packed,
    padded,
    pinned,
    plain,
    results,
    steps_of,
    twins,
    unpacked,
)
from support.language_models import TOWERS, WORDS, bloom, decoder, error, gpt2, with_a_tower, words
from support.plugins import forget_plugins


@pytest.fixture(autouse=True)
def _native():
    with pinned(NATIVE_KERNELS[0]):
        yield


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("family", FUSABLE)
def test_the_loss_and_every_gradient(family, is_tied):
    ours, exact = twins(family, tie_word_embeddings=is_tied)
    for batch in (plain(), plain(1, 3), padded(), packed()):
        assert steps_of(ours(**batch).loss) >= FUSED_STEPS
        expected = results(exact, unpacked() if "position_ids" in batch else batch)
        # transformers computes the delta rule in float32, whatever the model's dtype.
        assert_matches(results(ours, batch), expected, 1e-4 if "qwen3_5" in family else 5e-5)


@pytest.mark.parametrize("kernel", [*NATIVE_KERNELS[1:], "reference"])
def test_the_other_kernels(kernel):
    ours, exact = twins("gemma3_text")
    with pinned(kernel):
        assert_matches(results(ours, padded()), results(exact, padded()))


def test_a_vocabulary_of_several_slices_whose_logits_are_never_whole():
    ours, exact = twins(vocab_size=20011, tie_word_embeddings=True)
    ids, sizes = torch.randint(20011, (4, 130)), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watching():
        actual = results(ours, {"input_ids": ids, "labels": ids})
    assert_matches(actual, results(exact, {"input_ids": ids, "labels": ids}))
    assert max(sizes) <= ids.numel() * 20011 / 4


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_tied_embedding_makes_no_second_gradient(family):
    ours, exact = twins(family, tie_word_embeddings=True)
    batch = {"input_ids": torch.tensor([[3, 0, 3, 9, 3]]), "labels": words(1, 5)}
    makers = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            makers.extend([function.__name__] * (getattr(result, "shape", None) == (WORDS, 42)))
            return result

    with Watching():
        found = results(ours, batch)
    assert makers and not any(re.search("zeros|embedding|add|clone", name) for name in makers)
    assert_matches(found, results(exact, batch))
    for model in (ours, exact):  # and the logits that were kept serve one pass only
        output = model(**batch, output_hidden_states=True)
        for loss in (output.loss, output.hidden_states[1].sum(), output.loss):
            loss.backward(retain_graph=True)
    assert_matches(*({"tied": model.lm_head.weight.grad} for model in (ours, exact)))


@pytest.mark.parametrize("family", FUSABLE)
@pytest.mark.parametrize("under_autocast", [False, True])
def test_bf16_is_no_further_from_float64_than_stock_is(family, under_autocast):
    stock = decoder(family).train().bfloat16()
    exact, stock = copy.deepcopy(stock).double(), stock.float() if under_autocast else stock
    distances = {ds_train.fuse(copy.deepcopy(stock), fast_bf16=False): 0.0, stock: 0.0}
    for batch in (padded(), *(plain(3, length) for length in range(40, 90, 10))):
        expected = results(exact, batch)
        for model in distances:
            with torch.autocast("cpu", enabled=under_autocast):
                actual = results(model, batch)
            distances[model] += sum(error(actual[name], expected[name]) for name in expected)
    ours, theirs = distances.values()
    # Autocast rounds where we do, but keeps Ministral's queries wide until they are scaled.
    margin = under_autocast * (0.1 if family == "ministral3" else 0.02)
    # In these, most of the distance on both sides is from near ties between experts.
    assert ours <= theirs * (1.1 if family in ("qwen3_5_moe_text", "gemma4_text") else 1 + margin)


@pytest.mark.parametrize("family", FUSABLE)
def test_all_labels_ignored(family):
    ours, exact = twins(family)
    batch = {**plain(), "labels": torch.full((3, 71), -100)}
    for extra in ({}, {"num_items_in_batch": 5}):
        actual, expected = (results(model, batch | extra) for model in (ours, exact))
        torch.testing.assert_close(actual, expected, equal_nan=True, check_dtype=False)
        assert not any(grad.any() for name, grad in actual.items() if name != "loss")


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": torch.tensor(1000)},
        {"shift_labels": words(3, 71).flip(1)},
        {"ignore_index": 7},
        {"logits_to_keep": 71},
        {"is_causal": False},
        {"attention_mask": torch.randn(3, 1, 71, 71)},
        {"attention_mask": torch.ones(1, 1, 71, 71, dtype=torch.bool)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_arguments_that_change_the_loss(extra):
    ours, exact = twins()
    wide = {k: v.double() for k, v in extra.items() if torch.is_tensor(v) and v.is_floating_point()}
    assert_matches(results(ours, plain() | extra), results(exact, plain() | extra | wide))


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_act": "relu"},
        {"hidden_act": "gelu"},
        {"hidden_act": "gelu_new"},
        {"_attn_implementation": "eager"},
        {"attention_bias": False, "mlp_bias": False, "num_key_value_heads": 6},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
    ],
    ids=str,
)
def test_configurations(options):
    ours, exact = twins(**options)
    assert_matches(results(ours, plain()), results(exact, plain()))


def test_attention_dropout_draws_what_stock_draws():
    stock = decoder(attention_dropout=0.3).train()
    ours, outcomes = ds_train.fuse(copy.deepcopy(stock)), []
    for model in (ours, stock):
        torch.manual_seed(1)
        outcomes.append(results(model, plain()))
    assert_matches(*outcomes)


def test_float64_keeps_transformers_code():
    stock = decoder().double()
    with pytest.warns(Warning, match="the loss is not fused"):
        actual = results(ds_train.fuse(copy.deepcopy(stock)), plain())
    assert_matches(actual, results(stock, plain()), tolerance=1e-12)


def test_the_model_keeps_its_classes_parameters_and_state():
    model = decoder("phi3")
    before = [(name, type(module)) for name, module in model.named_modules()]
    params, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert ds_train.fuse(ds_train.fuse(model)) is model
    assert [(name, type(module)) for name, module in model.named_modules()] == before
    assert list(map(id, model.parameters())) == list(map(id, params))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_bad_input():
    with pytest.raises(TypeError, match=r"StableLmForCausalLM has no layers .* llama, "):
        ds_train.fuse(decoder("stablelm"))
    with pytest.raises(TypeError, match="not str"):
        ds_train.fuse("a model's name")
    model, ids = twins()[0], words(2, 5)
    for label in (WORDS, -1):
        with pytest.raises(IndexError, match=f"the label {label} is neither"):
            model(ids, labels=torch.full_like(ids, label))
    with pytest.raises(ValueError, match=r"labels have shape \(2, 4\)"):
        model(ids, labels=ids[:, 1:])
    with pytest.raises(TypeError, match="must be integers"):
        model(ids, labels=ids.float())


def test_a_second_derivative_is_refused():
    model = twins()[0]
    loss = model(**plain(1, 5)).loss
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, list(model.parameters()), create_graph=True)


@pytest.mark.parametrize("family", FUSABLE)
def test_packed_sequences_stay_apart_with_default_arguments(family):
    ours, exact = twins(family)
    expected, batch = results(exact, unpacked()), packed()
    del batch["use_cache"]
    ones = torch.ones_like(batch["input_ids"])
    ends = {"input_ids": 0, "position_ids": 0, "labels": -100, "attention_mask": 0}
    masked = batch | {"attention_mask": ones}
    longer = {k: torch.nn.functional.pad(v, (0, 5), value=ends[k]) for k, v in masked.items()}
    for given in (batch, masked, longer):
        assert_matches(results(ours, given), expected, 5e-5)
    with torch.no_grad():
        assert ours(**batch).loss.item() == pytest.approx(expected["loss"].item(), rel=1e-5)
    with pytest.raises(ValueError, match="cannot share a cache"):
        ours(**batch, use_cache=True)


class Squares(TorchDispatchMode):
    """Counts the tensors that have a value for each pair of tokens."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.count += getattr(result, "shape", ())[-2:] == (81, 81)
        return result


def squares_in(model, batch):
    with Squares() as squares:
        found = results(model, batch)
    return squares.count, found


@pytest.mark.parametrize("kind", [*FUSABLE, "gpt2", *(f"{kind} with a tower" for kind in TOWERS)])
def test_packed_sequences_need_no_mask(kind):
    name, *has_tower = kind.split()
    model = gpt2() if name == "gpt2" else (with_a_tower if has_tower else decoder)(name)
    batch = packed()
    batch["input_ids"].clamp_(min=6)
    assert squares_in(model, batch)[0] and not squares_in(ds_train.fuse(model), batch)[0]


def test_two_rows_that_are_packed_differently():
    ours, exact = twins("gemma3_text")
    rows = [torch.cat([torch.arange(n) for n in lengths]) for lengths in ([81], [3, 70, 8])]
    batch = plain(2, 81) | {"position_ids": torch.stack(rows), "use_cache": False}
    count, found = squares_in(ours, batch)
    assert not count
    assert_matches(found, results(exact, batch), 5e-5)


@pytest.mark.parametrize(
    "options",
    [{"attention_dropout": 1e-12}, {"use_bidirectional_attention": True}, {"is_causal": False}],
)
def test_packed_sequences_get_a_mask_where_the_first_keys_would_not_do(options):
    ours, exact = twins("gemma3_text", **options)
    count, found = squares_in(ours, packed())
    assert count
    assert_matches(found, results(exact, packed()), 5e-5)


@pytest.mark.parametrize("change", ["eager", "hook", "forward"])
def test_attention_that_is_not_ours_gets_the_mask_that_it_expects(change):
    ours, exact = twins("mistral")
    attention, seen = ours.model.layers[1].self_attn, []
    if change == "eager":
        ours.set_attn_implementation("eager")
    elif change == "hook":
        attention.register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    else:
        del attention.forward
    assert_matches(results(ours, packed()), results(exact, unpacked()), 5e-5)
    assert all(options["attention_mask"].shape == (1, 1, 81, 81) for options in seen)


@pytest.mark.parametrize("build", [gpt2, bloom])
def test_the_older_families(build):
    ours, exact = ds_train.fuse(build()), build().double()
    assert "LinearCrossEntropy" in steps_of(ours(**plain()).loss)
    batch = packed() if build is gpt2 else plain()
    # A key's bias has no gradient but rounding, and these families stack it with the others.
    assert_matches(results(ours, batch), results(exact, batch), 1e-4)
    if build is bloom:
        with pytest.raises(ValueError, match="cannot keep packed sequences apart"):
            ours(**packed())


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe_text"])
def test_experts_with_their_balancing_loss_and_few_tokens(family):
    ours, exact = twins(family, output_router_logits=True, router_aux_loss_coef=0.5)
    for batch in (padded(), plain(1, 2)):
        assert_matches(results(ours, batch), results(exact, batch), 5e-5)
        torch.testing.assert_close(
            ours(**batch).aux_loss, exact(**batch).aux_loss, check_dtype=False
        )
    assert "Gate" in steps_of(ours.model.layers[1].mlp(torch.randn(1, 3, 42)))


def test_only_the_parts_with_kernels_for_the_dtype_in_use_are_fused(monkeypatch):
    offers = _dispatch._offers_for

    def only_bf16_attention(op):
        def accepts(request):
            return None if "attention" in op and request.dtypes == (torch.bfloat16,) else "no"

        return [dataclasses.replace(offer, accepts=accepts) for offer in offers(op)]

    monkeypatch.setattr(_dispatch, "_offers_for", only_bf16_attention)
    monkeypatch.setattr(_dispatch, "_pins", {})
    forget_plugins()
    try:
        assert not fuse_if_possible(decoder(), torch.device("cpu"), torch.float32)
        assert fuse_if_possible(model := decoder().bfloat16(), torch.device("cpu"), torch.bfloat16)
        assert steps_of(model(**plain()).loss) & FUSED_STEPS == {"Attention"}
    finally:
        forget_plugins()


def test_a_setting_of_the_process_changes_only_once_the_model_needs_it(monkeypatch):
    accelerator, switched = ds_accel.get_accelerator(), []
    for name in ("cache_memory", "fast_bf16"):
        monkeypatch.setattr(accelerator, name, lambda name=name: switched.append(name))
    model = ds_train.fuse(decoder())
    model.generate(words(1, 2), max_new_tokens=2)
    assert not switched
    for uses_bf16 in (False, False, True):
        with torch.autocast("cpu", enabled=uses_bf16):
            model(**plain(1, 3))
        assert switched == ["cache_memory", "fast_bf16"][: 1 + uses_bf16]
