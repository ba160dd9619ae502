"""The chat templates that TRL ships, each with a tokenizer that knows its control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
BAR = "\N{FULLWIDTH VERTICAL LINE}"
_CONTROL = re.compile(
    rf"<[|{BAR}][^\s<>'\"]+>|<[a-z_]+\|>|</?think>|<\w+_of_\w+>|</?assistant>|\[/?[A-Z_]{{4,}}\]"
)
# The end tokens that these models' generation settings list, beside the tokenizer's own
_STOPS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "phi": ["<|end|>"],
}


def tokenizer_for(template, specials=(), plain=(), merges=()):
    """One token for each byte and each merge. `plain` are added tokens that are not special."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<BOS>", "<EOS>", *specials])
    core.add_tokens(list(plain))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<BOS>", eos_token="<EOS>", chat_template=template
    )


def shipped(name):
    """The tokenizer, and the ids of the model's end tokens."""
    source = (FOLDER / f"{name}.jinja").read_text()
    stops = next((found for start, found in _STOPS.items() if name.startswith(start)), [])
    tokenizer = tokenizer_for(source, sorted({*_CONTROL.findall(source), *stops}))
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)
