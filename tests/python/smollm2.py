"""SmolLM2-135M-Instruct's checkpoint, fetched once into `.tools/`, and tokens for it."""

import functools
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from command import TOOLS
from minilm import PASSAGE

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


@functools.cache
def checkpoint() -> Path:
    files = ["*.json", "model.safetensors", "merges.txt"]
    cache = TOOLS / "models"
    return Path(
        snapshot_download(REPOSITORY, revision=REVISION, allow_patterns=files, cache_dir=cache)
    )


@functools.cache
def tokens(count: int) -> list[int]:
    """The first tokens of a passage that is repeated without end."""
    tokenizer = Tokenizer.from_file(checkpoint() / "tokenizer.json").compile()
    return [int(token) for token in np.resize(tokenizer.encode(PASSAGE).ids, count)]
