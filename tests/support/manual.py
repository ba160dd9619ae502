"""The manual's pages and their fenced blocks, for every test that runs an example."""

import re
from typing import NamedTuple

from support.processes import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
_BLOCK_OR_HEADING = re.compile(r"^ *```(\w*)\n(.*?)^ *```$|^#+ ([^\n]+)", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    heading: str
    language: str
    text: str


def blocks(page, language=None):
    found, heading = [], ""
    for match in _BLOCK_OR_HEADING.finditer((ROOT / page).read_text()):
        heading = match[3] or heading
        if not match[3] and language in (None, match[1]):
            found.append(Block(heading, match[1], match[2]))
    return found


def example(page, heading):
    """The one Python block under a heading."""
    (text,) = (block.text for block in blocks(page, "python") if block.heading == heading)
    return text


def commands(block):
    """Those of a shell block, each on one line and without its comment."""
    lines = block.text.replace("\\\n", " ").splitlines()
    return [re.sub(r" +# .*", "", line) for line in lines if line.strip()]


def prose(page):
    """With its headings, but not its blocks."""
    return _BLOCK_OR_HEADING.sub(lambda m: m[0] if m[3] else "", (ROOT / page).read_text())
