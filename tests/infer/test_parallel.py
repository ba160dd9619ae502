import re
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ds_accel import DsAccelError
from ds_infer import accelerate
from support.language_models import bloom, check_stepwise, decoder, error, gpt2, words
from support.ranks import run_ranks


def block_bytes(model, pattern=r"\.h\."):
    matrices = [
        p for name, p in model.named_parameters() if re.search(pattern, name) and p.ndim > 1
    ]
    return sum(p.untyped_storage().nbytes() for p in matrices)


@torch.no_grad()
def check_quantized(rank):
    ids = words(2, 9)
    for build in (bloom, gpt2, *(partial(decoder, name) for name in ("phi3", "qwen3_moe"))):
        check_stepwise(accelerate(build(), True, quantize="int8"), build(), 0.06)
        # A shard's groups are not the whole matrix's, so only the size of the error is the same.
        split, whole = (
            error(accelerate(build(), is_split, quantize="int4")(ids).logits, build()(ids).logits)
            for is_split in (True, False)
        )
        assert split < 1.5 * whole
    with pytest.raises(ValueError, match="quantize=int4"):
        accelerate(decoder(), True, quantize="int4" if rank else "int8")


def sharded(rank):
    results, prompt = [], words(2, 5)
    for build in (lambda: bloom(heads=7), lambda: gpt2(heads=5, n_inner=161)):
        ours, theirs = accelerate(build(), tensor_parallel=True), build()
        check_stepwise(ours, theirs)
        check_stepwise(accelerate(build().bfloat16(), tensor_parallel=True), theirs, 0.02)
        for options in ({"num_beams": 2}, {"do_sample": True}):
            torch.manual_seed(0)
            expected = theirs.generate(prompt, max_new_tokens=8, **options)
            torch.manual_seed(rank)
            assert torch.equal(ours.generate(prompt, max_new_tokens=8, **options), expected)
        results.append(block_bytes(ours) / block_bytes(theirs))

    for family, options in [
        ("llama", {"num_key_value_heads": 1}),  # fewer key heads than ranks
        ("gemma3_text", {"num_attention_heads": 14}),  # on 3 ranks, a group of 7 is split unevenly
        ("phi3", {"num_attention_heads": 14, "num_key_value_heads": 7}),
        ("mixtral", {}),
        ("qwen3_moe", {}),
    ]:
        split, whole = accelerate(decoder(family, **options), True), decoder(family, **options)
        check_stepwise(split, whole)
        assert torch.equal(*(m.generate(prompt, max_new_tokens=4) for m in (split, whole)))
        results.append(block_bytes(split, "mlp.*(down|up)") / block_bytes(whole, "mlp.*(down|up)"))
    for family in ("qwen3_5_moe_text", "gemma4_text", "lfm3"):
        check_stepwise(accelerate(decoder(family), True), decoder(family))
    with pytest.raises(DsAccelError, match="different inputs"):
        split(prompt, position_ids=torch.arange(5).unsqueeze(0) + rank)

    check_quantized(rank)

    def one_rank_cancels(tokens, scores, **options):
        return torch.full((len(tokens),), rank == 1 and tokens.shape[1] >= 8)

    assert ours.generate(prompt, max_new_tokens=9, stopping_criteria=[one_rank_cancels]).shape == (
        2,
        8,
    )
    for ids in (prompt + rank, prompt[:, rank:]):
        with pytest.raises(DsAccelError, match="different inputs"):
            ours(ids)
    with pytest.raises(DsAccelError, match="only a part"):
        ours.save_pretrained("unwritten")
    with pytest.raises(DsAccelError, match="load whole weights before"):
        ours.load_state_dict({name: t * 0 for name, t in theirs.state_dict().items()})
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, ours.state_dict())
    for form in (lambda state: state, dict):  # safetensors, like this, keeps only the tensors
        with pytest.raises(DsAccelError, match=f"this is rank {rank}"):
            ours.load_state_dict(form(states[rank - 1]))
        ours.load_state_dict(form(states[rank]))
    ours.load_state_dict({k: v for k, v in states[rank].items() if not k.endswith("_rank")})
    check_stepwise(ours, theirs)
    unlike, looped = bloom(tie_word_embeddings=False), bloom()
    unlike.lm_head.weight.data += rank
    looped.transformer.h[1] = looped.transformer.h[0]
    for model, message in [
        (unlike, "different models"),
        (looped, "share parameters"),
        (bloom(heads=1), "cannot share 1 heads"),
    ]:
        size = block_bytes(model)
        with pytest.raises(ValueError, match=message):
            accelerate(model, tensor_parallel=True)
        assert block_bytes(model) == size

    pair = dist.new_group([0, dist.get_world_size() - 1])
    if dist.get_rank(pair) >= 0:
        check_stepwise(accelerate(bloom(), tensor_parallel=True, group=pair), bloom())
    return results


@pytest.mark.parametrize(("size", "backend"), [(2, "gloo"), (3, "ds_shm")])
def test_uneven_shards_give_the_whole_models_results_in_a_share_of_the_memory(size, backend):
    for shares in zip(*run_ranks(sharded, size, backend=backend), strict=True):
        assert sum(shares) == pytest.approx(1) and max(shares) < 1 / size + 0.05
