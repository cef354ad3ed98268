"""The all-MiniLM-L6-v2 sentence encoder, fetched once into `.tools/`, and inputs for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

from command import TOOLS

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"

SENTENCES = (
    "The ferry leaves at dawn, weather permitting.",
    "Yes.",
    "A plugin is one shared library that fills in a table of functions for its host to call.",
    "¿Dónde está la estación? Naïve café owners in Zürich charge €4.50 for an espresso.",
    "She planted tomatoes, basil and two kinds of beans along the south wall of the garden, "
    "and by the end of July the vines had climbed over the top and into the neighbour's yard.",
    "How do I reset my password?",
    "Quarterly revenue rose 12% to $3.4 billion, beating analysts' expectations.",
    "東京 is the capital of Japan 🙂",
)

# Long enough to fill the model's 512 positions.
PASSAGE = " ".join(SENTENCES * 5)


@dataclass(frozen=True)
class MiniLM:
    model: Path
    quantized: Path
    tokenizer: Path

    def inputs(
        self, texts: Sequence[str], length: int | None = None
    ) -> dict[str, NDArray[np.int64]]:
        """Tokenises texts, padded or cut to `length`, or else padded to the longest."""
        tokenizer = Tokenizer.from_file(self.tokenizer).compile()
        encoded = tokenizer.encode_batch(
            texts, padding=Padding(length=length), truncation=Truncation(length or 512)
        )
        return {
            "input_ids": np.array([text.ids for text in encoded], np.int64),
            "attention_mask": np.array([text.attention_mask for text in encoded], np.int64),
            "token_type_ids": np.array([text.type_ids for text in encoded], np.int64),
        }


def fetch() -> MiniLM:
    """Downloads the model, its int8 version and its tokenizer, unless they are already here."""
    model, quantized, tokenizer = (
        Path(hf_hub_download(REPOSITORY, name, revision=REVISION, cache_dir=TOOLS / "models"))
        for name in ("onnx/model.onnx", "onnx/model_quantized.onnx", "tokenizer.json")
    )
    return MiniLM(model, quantized, tokenizer)
