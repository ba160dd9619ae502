import pytest
import torch
import torch.distributed as dist

from ds_accel import DsAccelError
from ds_infer import accelerate
from support.language_models import bloom, check_stepwise, gpt2, words
from support.ranks import run_ranks


def block_bytes(model):
    return sum(
        p.untyped_storage().nbytes() for p in model.transformer.h.parameters() if p.ndim == 2
    )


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
