"""Random BLOOMs and GPT-2s in which every weight matters, and a comparison with transformers."""

import torch
from transformers import BloomConfig, BloomForCausalLM, GPT2Config, GPT2LMHeadModel

WORDS = 211
COMMON = {"vocab_size": WORDS, "eos_token_id": None, "bos_token_id": 1, "pad_token_id": 0}


def _shaken(kind, config):
    """transformers starts biases at 0 and norms at 1, which would hide their misuse."""
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, param in model.named_parameters():
        if param.ndim == 1:
            param.data.normal_(name.endswith("weight"), 0.2)
        else:
            param.data.normal_(0, config.hidden_size**-0.5)
    return model


def bloom(heads=6, width=8, layers=2, **options):
    shape = {"hidden_size": heads * width, "n_head": heads, "n_layer": layers}
    return _shaken(BloomForCausalLM, BloomConfig(**shape, **COMMON, **options))


def gpt2(heads=5, width=8, layers=2, **options):
    shape = {"n_embd": heads * width, "n_head": heads, "n_layer": layers, "n_positions": 256}
    return _shaken(GPT2LMHeadModel, GPT2Config(**shape, **COMMON, **options))


def words(*shape):
    return torch.randint(1, WORDS, shape, generator=torch.Generator().manual_seed(sum(shape)))


def padded_batch(length=9):
    """Rows that are whole, padded on the left, padded on the right, and nothing but padding."""
    mask = torch.ones(4, length, dtype=torch.long)
    mask[1, :4] = mask[2, -4:] = mask[3] = 0
    return words(4, length), mask


def error(ours, theirs):
    return float((ours.cpu().double() - theirs).norm() / theirs.double().norm())


@torch.no_grad()
def check_stepwise(ours, theirs, tolerance=1e-5):
    """A prompt, two more tokens and then single ones, against one pass of the plain model."""
    ids, mask = padded_batch()
    expected = theirs(ids, attention_mask=mask).logits
    cache, pieces = None, []
    for start, end in [(0, 5), (5, 7), (7, 8), (8, 9)]:
        output = ours(ids[:, start:end], attention_mask=mask[:, :end], cache=cache)
        cache = output.cache
        pieces.append(output.logits.cpu())
    logits, sees_a_token = torch.cat(pieces, dim=1), mask.cumsum(1) > 0
    assert logits.isfinite().all()
    assert error(logits[sees_a_token], expected[sees_a_token]) < tolerance
