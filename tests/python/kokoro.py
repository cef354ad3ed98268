"""The Kokoro speech synthesiser, fetched once into `.tools/`, and inputs for it."""

from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from command import TOOLS

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
REVISION = "1939ad2a8e416c0acfeecc08a694d14ef25f2231"


def fetch() -> Path:
    name, cache = "onnx/model.onnx", TOOLS / "models"
    return Path(hf_hub_download(REPOSITORY, name, revision=REVISION, cache_dir=cache))


def inputs(seed: int) -> dict[str, NDArray[Any]]:
    """Four phonemes, in a random style of about the size of a real voice's."""
    return {
        "input_ids": np.array([[0, 50, 83, 54, 57, 0]], np.int64),
        "style": np.random.default_rng(seed).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
